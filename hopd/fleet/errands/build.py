"""Builds the parts that carry a task through its phases."""

from dataclasses import dataclass
from pathlib import Path

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.base.turns import Slots
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.errands.bringing_in import BringingIn
from hopd.fleet.errands.checking import Checking
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.combining import Combining
from hopd.fleet.errands.delegation_queue import DelegationQueue
from hopd.fleet.errands.delegation_runner import DelegationRunner
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.errands.preparation import Preparation
from hopd.fleet.errands.project_rounds import ProjectRounds
from hopd.fleet.errands.proposing import Proposing
from hopd.fleet.errands.publishing import Publishing
from hopd.fleet.errands.reviewing import Reviewing
from hopd.fleet.errands.saving import Saving
from hopd.fleet.errands.starts import Starts
from hopd.fleet.forges.build import ForgeParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts
from hopd.fleet.projects.build import ProjectParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.saves.build import SaveParts
from hopd.store.records import Box
from hopd.store.task_records import Errand


@dataclass(frozen=True, kw_only=True)
class ErrandParts:
    starts: Starts
    clean_machines: CleanMachines
    queue: DelegationQueue


def build_errands(
    *,
    base: BaseParts,
    accounts: AccountParts,
    forges: ForgeParts,
    inbox: InboxParts,
    machines: MachineParts,
    boxes: BoxParts,
    saves: SaveParts,
    runs: RunParts,
    projects: ProjectParts,
) -> ErrandParts:
    boot_slots = Slots(machines.placement.boots_at_once())
    starts = Starts(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _placement=machines.placement,
        _files=boxes.snapshot_files,
        _prepared=projects.prepared,
        _clock=base.clock,
    )
    rounds = ProjectRounds(
        _store=base.store,
        _machines=machines.manager,
        _lifecycle=boxes.lifecycle,
        _files=boxes.snapshot_files,
        _workdirs=runs.workdirs,
        _secrets=accounts.secrets,
        _prepared=projects.prepared,
        _rounds=projects.rounds,
    )
    bringing_in = BringingIn(
        _store=base.store, _workdirs=runs.workdirs, _saves=saves.save_files, _secrets=accounts.secrets
    )
    combining = Combining(
        _store=base.store,
        _workdirs=runs.workdirs,
        _saves=saves.save_files,
        _secrets=accounts.secrets,
        _typed=accounts.typed,
        _bringing_in=bringing_in,
    )
    preparation = Preparation(
        _store=base.store,
        _workdirs=runs.workdirs,
        _saves=saves.save_files,
        _seeds=saves.seeds,
        _homes=boxes.home_installer,
        _secrets=accounts.secrets,
        _starts=starts,
        _rounds=rounds,
        _bringing_in=bringing_in,
        _forges=forges.clients,
    )
    saving = Saving(
        _store=base.store,
        _workdirs=runs.workdirs,
        _files=saves.save_files,
        _seeds=saves.seeds,
        _secrets=accounts.secrets,
        _clock=base.clock,
    )
    clean_machines = CleanMachines(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _placement=machines.placement,
        _lifecycle=boxes.lifecycle,
        _pool=boxes.pool,
        _activity=boxes.activity,
        _starts=starts,
        _preparation=preparation,
        _boot_slots=boot_slots,
        _clock=base.clock,
    )
    handover = Handover(_lifecycle=boxes.lifecycle, _workdirs=runs.workdirs, _saves=saves.save_files)
    reviewing = Reviewing(
        _store=base.store, _launcher=runs.launcher, _clean=clean_machines, _handover=handover, _secrets=accounts.secrets
    )
    checking = Checking(
        _store=base.store,
        _clean=clean_machines,
        _handover=handover,
        _workdirs=runs.workdirs,
        _saves=saves.save_files,
        _locks=base.locks,
        _clock=base.clock,
    )
    proposing = Proposing(
        _store=base.store,
        _clients=forges.clients,
        _secrets=accounts.secrets,
        _saves=saves.save_files,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _lifecycle=boxes.lifecycle,
        _activity=boxes.activity,
        _clean=clean_machines,
        _events=base.events,
    )
    publishing = Publishing(
        _store=base.store,
        _proposing=proposing,
        _machines=machines.manager,
        _clean=clean_machines,
        _checking=checking,
        _handover=handover,
        _workdirs=runs.workdirs,
        _saves=saves.save_files,
    )

    def new_runner(box: Box, errand: Errand, source: Path | None) -> DelegationRunner:
        under_way = ErrandUnderWay(
            _store=base.store,
            _lifecycle=boxes.lifecycle,
            _runs=runs.service,
            _stalls=runs.stalls,
            _typed=accounts.typed,
            _clock=base.clock,
            box=box,
            record=errand,
        )
        return DelegationRunner(
            _store=base.store,
            _machines=machines.manager,
            _capacity=machines.capacity,
            _lifecycle=boxes.lifecycle,
            _activity=boxes.activity,
            _preparation=preparation,
            _saving=saving,
            _checking=checking,
            _reviewing=reviewing,
            _publishing=publishing,
            _proposing=proposing,
            _bringing_in=bringing_in,
            _combining=combining,
            _clean=clean_machines,
            _starts=starts,
            _kept_disks=saves.kept_disks,
            _workdirs=runs.workdirs,
            _transcripts=runs.transcripts,
            _asks=inbox.asks,
            _notifier=inbox.notifier,
            _typed=accounts.typed,
            _events=base.events,
            _clock=base.clock,
            _boot_slots=boot_slots,
            _errand=under_way,
            _source=source,
        )

    queue = DelegationQueue(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _quotas=accounts.quotas,
        _lifecycle=boxes.lifecycle,
        _placement=machines.placement,
        _pool=boxes.pool,
        _projects=projects.starts,
        _new_runner=new_runner,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    return ErrandParts(starts=starts, clean_machines=clean_machines, queue=queue)
