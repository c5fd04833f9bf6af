"""Builds the loops that act on boxes unasked."""

from dataclasses import dataclass

from box_guest.protocol.durations import parse_duration
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.guards.auto_suspend import AutoSuspend
from hopd.fleet.guards.disk_guard import DiskGuard
from hopd.fleet.guards.memory_guard import MemoryGuard
from hopd.fleet.guards.scheduler import Scheduler
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts


@dataclass(frozen=True, kw_only=True)
class GuardParts:
    disk_guard: DiskGuard
    memory_guard: MemoryGuard
    auto_suspend: AutoSuspend
    scheduler: Scheduler


def build_guards(
    *, base: BaseParts, accounts: AccountParts, inbox: InboxParts, machines: MachineParts, boxes: BoxParts
) -> GuardParts:
    disk_guard = DiskGuard(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _lifecycle=boxes.lifecycle,
        _quotas=accounts.quotas,
        _notifier=inbox.notifier,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    memory_guard = MemoryGuard(
        _machines=machines.manager,
        _capacity=machines.capacity,
        _placement=machines.placement,
        _lifecycle=boxes.lifecycle,
    )
    auto_suspend = AutoSuspend(
        _store=base.store,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _lifecycle=boxes.lifecycle,
        _activity=boxes.activity,
        _locks=base.locks,
        _background=base.background,
        _idle_after=parse_duration(base.settings.idle_suspend),
    )
    scheduler = Scheduler(
        _store=base.store,
        _capacity=machines.capacity,
        _lifecycle=boxes.lifecycle,
        _trash=boxes.trash,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
    )
    return GuardParts(disk_guard=disk_guard, memory_guard=memory_guard, auto_suspend=auto_suspend, scheduler=scheduler)
