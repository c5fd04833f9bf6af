"""Builds the parts that every package of the fleet uses."""

from dataclasses import dataclass

from hopd.core.concurrency import Background
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events
from hopd.fleet.base.locks import Locks
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store


@dataclass(frozen=True, kw_only=True)
class BaseParts:
    settings: Settings
    store: Store
    layout: Layout
    events: Events
    locks: Locks
    background: Background
    clock: Clock


def build_base(*, settings: Settings, store: Store, background: Background, clock: Clock) -> BaseParts:
    return BaseParts(
        settings=settings,
        store=store,
        layout=Layout(settings.state_dir),
        events=Events(),
        locks=Locks(background=background),
        background=background,
        clock=clock,
    )
