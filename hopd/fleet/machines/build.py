"""Builds the parts that run machines. This is the one place where the fleet chooses between a host and a cluster."""

from dataclasses import dataclass
from functools import partial

from hopd.catalog.builds import Catalog
from hopd.drivers import Cluster, Driver
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.machines.capacity import Capacity, ClusterCapacity, HostCapacity
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import ClusterPlacement, HostPlacement, Placement
from hopd.fleet.machines.specs import box_spec


@dataclass(frozen=True, kw_only=True)
class MachineParts:
    capacity: Capacity
    placement: Placement
    manager: Machines


def build_machines(
    *, base: BaseParts, accounts: AccountParts, catalog: Catalog, driver: Driver, authorities: str
) -> MachineParts:
    spec = partial(box_spec, catalog, base.layout)
    capacity: Capacity
    placement: Placement
    if isinstance(driver, Cluster):
        capacity = ClusterCapacity(_settings=base.settings, _quotas=accounts.quotas)
        placement = ClusterPlacement(
            _cluster=driver, _capacity=capacity, _store=base.store, _events=base.events, _spec=spec
        )
    else:
        capacity = HostCapacity(_settings=base.settings, _quotas=accounts.quotas)
        placement = HostPlacement(_capacity=capacity, _spec=spec)
    manager = Machines(
        _settings=base.settings,
        _store=base.store,
        _catalog=catalog,
        _driver=driver,
        _capacity=capacity,
        _placement=placement,
        _quotas=accounts.quotas,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
        _authorities=authorities,
    )
    return MachineParts(capacity=capacity, placement=placement, manager=manager)
