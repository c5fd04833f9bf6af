"""Builds the parts that hand out, schedule, continue, stop and remove tasks."""

from dataclasses import dataclass

from hopd.catalog.builds import Catalog
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.errands.build import ErrandParts
from hopd.fleet.forges.build import ForgeParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts
from hopd.fleet.projects.build import ProjectParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.saves.build import SaveParts
from hopd.fleet.sessions.build import SessionParts
from hopd.fleet.tasks.building_on import BuildingOn
from hopd.fleet.tasks.control import Work
from hopd.fleet.tasks.delegations import Delegations
from hopd.fleet.tasks.enclosures import Enclosures
from hopd.fleet.tasks.joining import Joining
from hopd.fleet.tasks.merging import Merging
from hopd.fleet.tasks.plans import Plans
from hopd.fleet.tasks.project_retries import ProjectRetries
from hopd.fleet.tasks.project_service import ProjectService
from hopd.fleet.tasks.rebuilds import Rebuilds
from hopd.fleet.tasks.reopening import Reopening
from hopd.fleet.tasks.schedules import ScheduleRunner, Schedules
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.fleet.tasks.task_removal import TaskRemoval


@dataclass(frozen=True, kw_only=True)
class TaskParts:
    stopper: WorkStopper
    delegations: Delegations
    removal: TaskRemoval
    work: Work
    reopening: Reopening
    building_on: BuildingOn
    merging: Merging
    schedule_runner: ScheduleRunner
    schedules: Schedules
    projects: ProjectService


def build_tasks(
    *,
    base: BaseParts,
    accounts: AccountParts,
    forges: ForgeParts,
    inbox: InboxParts,
    machines: MachineParts,
    boxes: BoxParts,
    saves: SaveParts,
    runs: RunParts,
    sessions: SessionParts,
    errands: ErrandParts,
    projects: ProjectParts,
    catalog: Catalog,
) -> TaskParts:
    stopper = WorkStopper(
        _store=base.store, _runs=runs.service, _queue=errands.queue, _events=base.events, _background=base.background
    )
    building_on = BuildingOn(_store=base.store, _starts=errands.starts, _typed=accounts.typed)
    delegations = Delegations(
        _building_on=building_on,
        _enclosures=Enclosures(_store=base.store, _mail=runs.mail, _seeds=saves.seeds),
        _joining=Joining(_store=base.store, _clients=forges.clients),
        _store=base.store,
        _capacity=machines.capacity,
        _quotas=accounts.quotas,
        _creator=boxes.creator,
        _snapshot_files=boxes.snapshot_files,
        _launcher=runs.launcher,
        _workdirs=runs.workdirs,
        _secrets=accounts.secrets,
        _typed=accounts.typed,
        _locks=base.locks,
    )
    rebuilds = Rebuilds(
        _store=base.store,
        _catalog=catalog,
        _images=boxes.image_index,
        _machines=machines.manager,
        _quotas=accounts.quotas,
        _snapshot_files=boxes.snapshot_files,
        _starts=errands.starts,
    )
    project_retries = ProjectRetries(
        _definitions=projects.definitions, _creator=boxes.creator, _launcher=runs.launcher, _typed=accounts.typed
    )
    reopening = Reopening(
        _project_retries=project_retries,
        _forges=forges.clients,
        _store=base.store,
        _machines=machines.manager,
        _lifecycle=boxes.lifecycle,
        _activity=boxes.activity,
        _rebuilds=rebuilds,
        _kept_disks=saves.kept_disks,
        _saves=saves.save_files,
        _seeds=saves.seeds,
        _typed=accounts.typed,
        _clock=base.clock,
    )
    work = Work(
        _store=base.store,
        _lifecycle=boxes.lifecycle,
        _launcher=runs.launcher,
        _runs=runs.service,
        _sessions=sessions.sessions,
        _stopper=stopper,
        _workdirs=runs.workdirs,
        _reopening=reopening,
        _plans=Plans(_store=base.store, _reopening=reopening, _saves=saves.save_files),
        _mail=runs.mail,
        _events=base.events,
        _background=base.background,
    )
    schedule_runner = ScheduleRunner(
        _store=base.store,
        _delegations=delegations,
        _projects=projects.definitions,
        _capacity=machines.capacity,
        _secrets=accounts.secrets,
        _sealer=accounts.sealer,
        _notifier=inbox.notifier,
        _locks=base.locks,
        _events=base.events,
        _clock=base.clock,
    )
    schedules = Schedules(
        _store=base.store,
        _delegations=delegations,
        _projects=projects.definitions,
        _runner=schedule_runner,
        _secrets=accounts.secrets,
        _sealer=accounts.sealer,
        _clock=base.clock,
    )
    project_service = ProjectService(
        _store=base.store,
        _projects=projects,
        _delegations=delegations,
        _creator=boxes.creator,
        _lifecycle=boxes.lifecycle,
        _snapshot_files=boxes.snapshot_files,
        _transcripts=runs.transcripts,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    return TaskParts(
        stopper=stopper,
        delegations=delegations,
        removal=TaskRemoval(
            _store=base.store, _machines=machines.manager, _lifecycle=boxes.lifecycle, _clock=base.clock
        ),
        work=work,
        building_on=building_on,
        reopening=reopening,
        merging=Merging(_store=base.store, _delegations=delegations, _building_on=building_on),
        schedule_runner=schedule_runner,
        schedules=schedules,
        projects=project_service,
    )
