"""Builds the parts that make, copy, suspend and remove boxes."""

from collections import defaultdict
from dataclasses import dataclass

from box_guest.protocol.durations import parse_duration
from hopd.catalog.builds import Catalog
from hopd.drivers import Capabilities
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.activity import Activities, Activity
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.egress_policy import EgressPolicies
from hopd.fleet.boxes.homes import HomeInstaller, Homes
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.nodes import Nodes
from hopd.fleet.boxes.pool import Pool
from hopd.fleet.boxes.ports import AppUrls, Ports
from hopd.fleet.boxes.sandboxes import Sandboxes
from hopd.fleet.boxes.service import BoxService
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.boxes.snapshots import Snapshots
from hopd.fleet.boxes.trash import Trash
from hopd.fleet.boxes.trash_service import TrashService
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.machines.build import MachineParts


@dataclass(frozen=True, kw_only=True)
class BoxParts:
    activity: Activities
    lifecycle: BoxLifecycle
    image_index: ImageIndex
    pool: Pool
    urls: AppUrls
    ports: Ports
    home_installer: HomeInstaller
    homes: Homes
    creator: BoxCreator
    trash: Trash
    trash_service: TrashService
    snapshot_files: SnapshotFiles
    snapshots: Snapshots
    egress: EgressPolicies
    nodes: Nodes
    service: BoxService
    sandboxes: Sandboxes


def build_boxes(
    *,
    base: BaseParts,
    accounts: AccountParts,
    inbox: InboxParts,
    machines: MachineParts,
    catalog: Catalog,
    capabilities: Capabilities,
    driver_fingerprint: str,
    public_url: str,
) -> BoxParts:
    activity: Activities = defaultdict(Activity)
    lifecycle = BoxLifecycle(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _placement=machines.placement,
        _activity=activity,
        _locks=base.locks,
        _background=base.background,
    )
    nodes = Nodes(
        _store=base.store,
        _machines=machines.manager,
        _placement=machines.placement,
        _lifecycle=lifecycle,
        _events=base.events,
        _background=base.background,
    )

    # The parts that make a new box.
    image_index = ImageIndex(_store=base.store, _layout=base.layout, _catalog=catalog, _driver=capabilities)
    pool = Pool(
        _settings=base.settings,
        _store=base.store,
        _layout=base.layout,
        _images=image_index,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _quotas=accounts.quotas,
        _lifecycle=lifecycle,
        _placement=machines.placement,
        _locks=base.locks,
        _background=base.background,
        _clock=base.clock,
        _fingerprint=driver_fingerprint,
    )
    urls = AppUrls(_public_url=public_url, _domain=base.settings.app_domain)
    ports = Ports(
        _store=base.store,
        _lifecycle=lifecycle,
        _urls=urls,
        _events=base.events,
        _machines=machines.manager,
    )
    home_installer = HomeInstaller(
        _store=base.store, _machines=machines.manager, _secrets=accounts.secrets, _sealer=accounts.sealer
    )
    creator = BoxCreator(
        _settings=base.settings,
        _store=base.store,
        _layout=base.layout,
        _images=image_index,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _quotas=accounts.quotas,
        _lifecycle=lifecycle,
        _pool=pool,
        _ports=ports,
        _homes=home_installer,
        _secrets=accounts.secrets,
        _activity=activity,
        _locks=base.locks,
        _clock=base.clock,
    )

    # The parts that act on a box that exists.
    trash = Trash(
        _store=base.store,
        _machines=machines.manager,
        _lifecycle=lifecycle,
        _quotas=accounts.quotas,
        _locks=base.locks,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
        kept_for=parse_duration(base.settings.trash_for),
    )
    snapshot_files = SnapshotFiles(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _capacity=machines.capacity,
        _quotas=accounts.quotas,
        _lifecycle=lifecycle,
        _placement=machines.placement,
        _clock=base.clock,
    )
    snapshots = Snapshots(
        _store=base.store,
        _layout=base.layout,
        _machines=machines.manager,
        _lifecycle=lifecycle,
        _creator=creator,
        _files=snapshot_files,
        _locks=base.locks,
        _background=base.background,
    )
    egress = EgressPolicies(_store=base.store, _asks=inbox.asks)
    service = BoxService(
        _store=base.store,
        _machines=machines.manager,
        _lifecycle=lifecycle,
        _creator=creator,
        _nodes=nodes,
        _secrets=accounts.secrets,
        _clock=base.clock,
    )
    sandboxes = Sandboxes(
        _store=base.store,
        _machines=machines.manager,
        _lifecycle=lifecycle,
        _creator=creator,
        _snapshots=snapshots,
        _images=image_index,
        _egress=egress,
        _keys=accounts.sandbox_keys,
        _secrets=accounts.secrets,
        _locks=base.locks,
        _clock=base.clock,
        _default_egress=base.settings.egress,
    )
    return BoxParts(
        activity=activity,
        lifecycle=lifecycle,
        image_index=image_index,
        pool=pool,
        urls=urls,
        ports=ports,
        home_installer=home_installer,
        homes=Homes(_store=base.store, _secrets=accounts.secrets, _sealer=accounts.sealer, _clock=base.clock),
        creator=creator,
        trash=trash,
        trash_service=TrashService(_store=base.store, _trash=trash, _lifecycle=lifecycle, _quotas=accounts.quotas),
        snapshot_files=snapshot_files,
        snapshots=snapshots,
        egress=egress,
        nodes=nodes,
        service=service,
        sandboxes=sandboxes,
    )
