"""Builds the parts that hold conversations."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.sessions.service import Sessions, SessionService
from hopd.fleet.sessions.session_log import SessionLog
from hopd.fleet.sessions.turn_runner import TurnRunner


@dataclass(frozen=True, kw_only=True)
class SessionParts:
    log: SessionLog
    turns: TurnRunner
    sessions: Sessions
    service: SessionService


def build_sessions(
    *,
    base: BaseParts,
    accounts: AccountParts,
    inbox: InboxParts,
    machines: MachineParts,
    boxes: BoxParts,
    runs: RunParts,
) -> SessionParts:
    session_log = SessionLog(_store=base.store, _layout=base.layout)
    turns = TurnRunner(
        _store=base.store,
        _capacity=machines.capacity,
        _lifecycle=boxes.lifecycle,
        _runs=runs.service,
        _workdirs=runs.workdirs,
        _log=session_log,
        _notifier=inbox.notifier,
        _typed=accounts.typed,
        _locks=base.locks,
        _events=base.events,
        _background=base.background,
    )
    sessions = Sessions(
        _store=base.store,
        _lifecycle=boxes.lifecycle,
        _launcher=runs.launcher,
        _workdirs=runs.workdirs,
        _log=session_log,
        _turns=turns,
        _typed=accounts.typed,
        _events=base.events,
        _clock=base.clock,
    )
    service = SessionService(_store=base.store, _sessions=sessions)
    return SessionParts(log=session_log, turns=turns, sessions=sessions, service=service)
