"""Builds the parts that correct a run."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.saves.build import SaveParts
from hopd.fleet.steering.comments import Comments
from hopd.fleet.steering.messages import LateMessages, Steering
from hopd.fleet.steering.rewinding import Rewinding
from hopd.fleet.steering.steps import Steps
from hopd.fleet.tasks.build import TaskParts


@dataclass(frozen=True, kw_only=True)
class SteeringParts:
    service: Steering
    comments: Comments
    late_messages: LateMessages
    steps: Steps
    rewinding: Rewinding


def build_steering(
    *, base: BaseParts, accounts: AccountParts, boxes: BoxParts, saves: SaveParts, runs: RunParts, tasks: TaskParts
) -> SteeringParts:
    steps = Steps(
        _store=base.store,
        _lifecycle=boxes.lifecycle,
        _workdirs=runs.workdirs,
        _saves=saves.save_files,
        _seeds=saves.seeds,
        _secrets=accounts.secrets,
    )
    rewinding = Rewinding(
        _store=base.store,
        _steps=steps,
        _saves=saves.save_files,
        _seeds=saves.seeds,
        _mail=runs.mail,
        _launcher=runs.launcher,
        _reopening=tasks.reopening,
        _delegations=tasks.delegations,
        _building_on=tasks.building_on,
        _typed=accounts.typed,
        _background=base.background,
    )
    service = Steering(
        _store=base.store, _mail=runs.mail, _work=tasks.work, _events=base.events, _background=base.background
    )
    return SteeringParts(
        service=service,
        comments=Comments(_store=base.store, _work=tasks.work, _steering=service, _secrets=accounts.secrets),
        late_messages=LateMessages(_store=base.store, _work=tasks.work, _events=base.events, _clock=base.clock),
        steps=steps,
        rewinding=rewinding,
    )
