"""Builds the fleet, lowest package first, joins its parts to one another, and starts and stops their loops.

Each package makes its own parts, in its `build.py`. What spans several packages is here.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import httpx2

from hopd.catalog.builds import Catalog
from hopd.core.concurrency import Background, background
from hopd.core.errors import DiskFullError
from hopd.drivers import Driver, Readiness
from hopd.egress.webhooks import WebhookSender
from hopd.fleet.accounts.api_tokens import delete_expired_forever
from hopd.fleet.accounts.build import AccountParts, build_accounts
from hopd.fleet.base.build import BaseParts, build_base
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.billing.build import BillingParts, build_billing
from hopd.fleet.boxes.build import BoxParts, build_boxes
from hopd.fleet.boxes.egress_policy import BoxRelayClient
from hopd.fleet.endpoints.build import EndpointParts, build_endpoints
from hopd.fleet.errands.build import ErrandParts, build_errands
from hopd.fleet.fleet import DaemonInfo, Fleet
from hopd.fleet.following.build import FollowingParts, build_following
from hopd.fleet.forges.build import ForgeParts, build_forges
from hopd.fleet.gateway_client import BoxGatewayClient
from hopd.fleet.guards.build import GuardParts, build_guards
from hopd.fleet.guest_service import GuestService
from hopd.fleet.images.build import ImageParts, build_images
from hopd.fleet.inbox.answers import Inbox
from hopd.fleet.inbox.build import InboxParts, build_inbox
from hopd.fleet.machines.build import MachineParts, build_machines
from hopd.fleet.machines.manager import StreamHandler
from hopd.fleet.metrics import Metrics
from hopd.fleet.projects.build import ProjectParts, build_projects
from hopd.fleet.runs.build import RunParts, build_runs
from hopd.fleet.saves.build import SaveParts, build_saves
from hopd.fleet.sessions.build import SessionParts, build_sessions
from hopd.fleet.steering.build import SteeringParts, build_steering
from hopd.fleet.tasks.build import TaskParts, build_tasks
from hopd.fleet.upgrades import Upgrades
from hopd.fleet.user_removal import UserRemoval
from hopd.fleet.views.build import ViewParts, build_views
from hopd.forges.connecting import Connect
from hopd.settings import Address, Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout
from hopd.store.leftovers import remove_tasks_never_stored
from hopd.store.queries import Store
from hopd.store.records import Box, Purpose

_LOST_NODE_TIMEOUT = 5

_Job = Callable[[], Awaitable[object]]


@dataclass(frozen=True, kw_only=True)
class FleetConfig:
    """What the host has made ready for the fleet."""

    settings: Settings
    catalog: Catalog
    driver: Driver
    readiness: Readiness
    drivers: list[dict[str, Any]]
    authorities: str
    public_url: str
    ssh: Address
    webhook_sender: WebhookSender
    connect_to_forge: Connect
    to_endpoints: httpx2.AsyncBaseTransport
    clock: Clock = time.time


@dataclass(frozen=True, kw_only=True)
class _Parts:
    """The parts of each package, lowest package first."""

    base: BaseParts
    accounts: AccountParts
    forges: ForgeParts
    endpoints: EndpointParts
    inbox: InboxParts
    machines: MachineParts
    boxes: BoxParts
    guards: GuardParts
    images: ImageParts
    projects: ProjectParts
    saves: SaveParts
    runs: RunParts
    sessions: SessionParts
    errands: ErrandParts
    tasks: TaskParts
    steering: SteeringParts
    following: FollowingParts
    billing: BillingParts
    views: ViewParts


class FleetRuntime:
    """The fleet as the daemon's process sees it."""

    def __init__(self, config: FleetConfig, database: Database, background: Background) -> None:
        self._database = database
        self._parts = _build_parts(config, database, background)
        _add_hooks(self._parts)
        self.fleet = _build_fleet(config, self._parts)

    async def start(self, handle_stream: StreamHandler) -> None:
        """Picks up where the last daemon left off. `handle_stream` serves each stream that a box opens."""
        for step in _start_up_steps(self._parts, self._database):
            await step()
        self._parts.machines.manager.accept_streams(handle_stream)
        for loop in _loops(self._parts, self._database):
            self._parts.base.background.start_with_retry(loop)

    @property
    def running_boxes(self) -> int:
        return len(self._parts.machines.manager.running)

    async def shut_down(self) -> None:
        """Suspends every box."""
        machines = self._parts.machines.manager
        runs = self._parts.runs.service
        await self._parts.guards.auto_suspend.suspend_all()
        if machines.keeps_memory:
            with suppress(DiskFullError):
                await runs.pause_timeouts()
            return
        # The suspends have ended the runs, except in a box that could not be reached, such as one on a lost node.
        with anyio.move_on_after(_LOST_NODE_TIMEOUT if machines.running else None):
            await runs.wait_for_outcomes()


@asynccontextmanager
async def open_fleet(config: FleetConfig) -> AsyncIterator[FleetRuntime]:
    """Opens the database and builds the fleet. Leaving the block leaves the boxes running.

    The state folder must have passed `check_state`.
    """
    async with open_database(Layout(config.settings.state_dir).database) as database, background() as background_work:
        runtime = FleetRuntime(config, database, background_work)
        yield runtime
        await runtime.fleet.audit.flush()


def _build_parts(config: FleetConfig, database: Database, background: Background) -> _Parts:
    catalog = config.catalog
    capabilities = config.driver.capabilities
    base = build_base(settings=config.settings, store=Store(database), background=background, clock=config.clock)
    accounts = build_accounts(base=base)
    forges = build_forges(base=base, accounts=accounts, connect=config.connect_to_forge)
    endpoints = build_endpoints(
        base=base, accounts=accounts, guards=config.webhook_sender, transport=config.to_endpoints
    )
    inbox = build_inbox(base=base, accounts=accounts, sender=config.webhook_sender, public_url=config.public_url)
    machines = build_machines(
        base=base, accounts=accounts, catalog=catalog, driver=config.driver, authorities=config.authorities
    )
    boxes = build_boxes(
        base=base,
        accounts=accounts,
        inbox=inbox,
        machines=machines,
        catalog=catalog,
        capabilities=capabilities,
        driver_fingerprint=config.readiness.fingerprint,
        public_url=config.public_url,
    )
    guards = build_guards(base=base, accounts=accounts, inbox=inbox, machines=machines, boxes=boxes)
    images = build_images(
        base=base, accounts=accounts, machines=machines, boxes=boxes, catalog=catalog, capabilities=capabilities
    )
    projects = build_projects(base=base, accounts=accounts, machines=machines, boxes=boxes, images=images)
    saves = build_saves(base=base, accounts=accounts, boxes=boxes)
    runs = build_runs(
        base=base,
        accounts=accounts,
        endpoints=endpoints,
        inbox=inbox,
        machines=machines,
        boxes=boxes,
        saves=saves,
        catalog=catalog,
    )
    sessions = build_sessions(base=base, accounts=accounts, inbox=inbox, machines=machines, boxes=boxes, runs=runs)
    errands = build_errands(
        base=base,
        accounts=accounts,
        forges=forges,
        inbox=inbox,
        machines=machines,
        boxes=boxes,
        saves=saves,
        runs=runs,
        projects=projects,
    )
    tasks = build_tasks(
        base=base,
        accounts=accounts,
        forges=forges,
        inbox=inbox,
        machines=machines,
        boxes=boxes,
        saves=saves,
        runs=runs,
        sessions=sessions,
        errands=errands,
        projects=projects,
        catalog=catalog,
    )
    steering = build_steering(base=base, accounts=accounts, boxes=boxes, saves=saves, runs=runs, tasks=tasks)
    following = build_following(
        base=base, accounts=accounts, forges=forges, inbox=inbox, projects=projects, runs=runs, tasks=tasks
    )
    billing = build_billing(base=base, accounts=accounts, inbox=inbox, runs=runs, tasks=tasks)
    views = build_views(
        base=base,
        accounts=accounts,
        inbox=inbox,
        boxes=boxes,
        runs=runs,
        sessions=sessions,
        public_url=config.public_url,
    )
    return _Parts(
        base=base,
        accounts=accounts,
        forges=forges,
        endpoints=endpoints,
        inbox=inbox,
        machines=machines,
        boxes=boxes,
        guards=guards,
        images=images,
        projects=projects,
        saves=saves,
        runs=runs,
        sessions=sessions,
        errands=errands,
        tasks=tasks,
        steering=steering,
        following=following,
        billing=billing,
        views=views,
    )


def _add_hooks(parts: _Parts) -> None:
    """Gives lower packages the calls that they make to higher ones, which they cannot import. Each list is in order."""
    parts.machines.capacity.evictors += [parts.boxes.pool.evict_spare, parts.guards.auto_suspend.evict_idle_box]
    parts.accounts.quotas.reclaimers.append(parts.errands.starts.reclaim)
    parts.errands.queue.holders.append(parts.billing.holds.hold_queued)
    parts.boxes.lifecycle.removal_hooks += [
        parts.tasks.stopper.before_removal,
        parts.errands.clean_machines.discard,
        parts.runs.service.wait_for_outcomes,
        parts.errands.starts.release,
        parts.saves.kept_disks.delete_all,
        parts.runs.traces.before_removal,
    ]
    parts.boxes.trash.on_entry += [parts.tasks.stopper.before_trashing, parts.tasks.removal.before_trashing]
    parts.boxes.trash.on_stop += [
        parts.errands.clean_machines.discard,
        parts.runs.service.wait_for_outcomes,
        parts.tasks.removal.after_trashing,
    ]
    parts.boxes.trash.on_restore += [parts.tasks.removal.after_restoring]


def _build_fleet(config: FleetConfig, parts: _Parts) -> Fleet:
    """Gathers the parts that a door may call."""
    info = DaemonInfo(
        version=version("hopd"),
        public_url=config.public_url,
        ssh=config.ssh,
        app_urls=parts.boxes.urls,
        keeps_memory=parts.machines.manager.keeps_memory,
        on_cluster=parts.machines.placement.on_cluster,
        drivers=config.drivers,
        health=partial(_health, parts),
    )
    follow_up = partial(parts.tasks.work.continue_run, progress=ignore_progress)
    return Fleet(
        info=info,
        auth=parts.accounts.auth,
        sandbox_keys=parts.accounts.sandbox_keys,
        audit=parts.accounts.audit,
        background=parts.base.background,
        users=parts.accounts.users,
        tokens=parts.accounts.tokens,
        logins=parts.accounts.logins,
        secrets=parts.accounts.secret_service,
        forges=parts.forges.service,
        endpoints=parts.endpoints.service,
        homes=parts.boxes.homes,
        webhooks=parts.inbox.webhooks,
        inbox=Inbox(
            _store=parts.base.store,
            _asks=parts.inbox.asks,
            _follow_up=follow_up,
            _decide_cap=parts.billing.cap_questions.carry_out,
        ),
        boxes=parts.boxes.service,
        trash=parts.boxes.trash_service,
        snapshots=parts.boxes.snapshots,
        sandboxes=parts.boxes.sandboxes,
        images=parts.images.service,
        egress=parts.boxes.egress,
        ports=parts.boxes.ports,
        delegations=parts.tasks.delegations,
        projects=parts.tasks.projects,
        schedules=parts.tasks.schedules,
        digests=parts.views.digests,
        sessions=parts.sessions.service,
        work=parts.tasks.work,
        steering=parts.steering.service,
        comments=parts.steering.comments,
        steps=parts.steering.steps,
        rewinding=parts.steering.rewinding,
        merging=parts.tasks.merging,
        saved=parts.saves.saved_work,
        reports=parts.views.reports,
        feed=parts.views.feed,
        logs=parts.views.logs,
        surfaces=parts.views.surfaces,
        ledger=parts.billing.ledger,
        caps=parts.billing.caps,
        metrics=Metrics(_store=parts.base.store, _layout=parts.base.layout, _audit=parts.accounts.audit),
        guest=_build_guest_service(parts),
    )


def _build_guest_service(parts: _Parts) -> GuestService:
    def new_relay_client(box: Box, purpose: Purpose | None) -> BoxRelayClient:
        return BoxRelayClient(
            _store=parts.base.store,
            _asks=parts.inbox.asks,
            _secrets=parts.accounts.secrets,
            _activity=parts.boxes.activity,
            _events=parts.base.events,
            _clock=parts.base.clock,
            _box=box,
            _purpose=purpose,
        )

    def new_gateway_client(box: Box, slots: anyio.Semaphore) -> BoxGatewayClient:
        return BoxGatewayClient(
            _store=parts.base.store,
            _budgets=parts.billing.budgets,
            _traces=parts.runs.traces,
            _outages=parts.runs.outages,
            _endpoints=parts.endpoints.directory,
            _secrets=parts.accounts.secrets,
            _activity=parts.boxes.activity,
            _box=box,
            _slots=slots,
        )

    return GuestService(
        _settings=parts.base.settings,
        _store=parts.base.store,
        _layout=parts.base.layout,
        _machines=parts.machines.manager,
        _runs=parts.runs.service,
        _transcripts=parts.runs.transcripts,
        _sessions=parts.sessions.sessions,
        _asks=parts.inbox.asks,
        _notifier=parts.inbox.notifier,
        _secrets=parts.accounts.secrets,
        _activity=parts.boxes.activity,
        _disk_guard=parts.guards.disk_guard,
        _new_relay_client=new_relay_client,
        _new_gateway_client=new_gateway_client,
        _clock=parts.base.clock,
    )


def _start_up_steps(parts: _Parts, database: Database) -> list[_Job]:
    """Returns the steps that a starting daemon takes, in order, before it serves any box."""
    upgrades = Upgrades(
        _store=parts.base.store,
        _layout=parts.base.layout,
        _sealer=parts.accounts.sealer,
        _secrets=parts.accounts.secrets,
        _typed=parts.accounts.typed,
        _saves=parts.saves.save_files,
    )
    return [
        partial(database.report_changes, parts.base.events.publish_writes),
        parts.accounts.secrets.load,
        parts.endpoints.directory.load,
        upgrades.finish,
        parts.boxes.image_index.load,
        parts.boxes.nodes.recover,
        partial(parts.boxes.lifecycle.recover, parts.base.settings.driver),
        partial(remove_tasks_never_stored, parts.base.layout, database),
        parts.boxes.snapshot_files.recover,
        parts.runs.service.recover,
        parts.tasks.removal.recover,
        parts.errands.clean_machines.recover,
        parts.boxes.trash.recover,
        parts.boxes.pool.recover,
        parts.sessions.turns.recover,
    ]


def _loops(parts: _Parts, database: Database) -> list[_Job]:
    """Returns the loops that run for as long as the daemon does."""
    user_removal = UserRemoval(
        _store=parts.base.store,
        _layout=parts.base.layout,
        _lifecycle=parts.boxes.lifecycle,
        _snapshot_files=parts.boxes.snapshot_files,
        _sessions=parts.sessions.sessions,
        _stopper=parts.tasks.stopper,
        _asks=parts.inbox.asks,
        _secrets=parts.accounts.secrets,
        _endpoints=parts.endpoints.directory,
        _events=parts.base.events,
        _background=parts.base.background,
    )
    return [
        partial(database.watch_outside_writes, parts.base.events.publish_everything),
        parts.accounts.audit.flush_forever,
        partial(delete_expired_forever, parts.base.store, parts.base.events, parts.base.clock),
        parts.inbox.asks.expire_forever,
        parts.inbox.notifier.deliver_forever,
        parts.guards.scheduler.run_forever,
        parts.boxes.trash.purge_forever,
        parts.guards.auto_suspend.run_forever,
        parts.guards.disk_guard.watch_forever,
        parts.guards.memory_guard.watch_forever,
        parts.images.files.clean_forever,
        parts.errands.queue.run_forever,
        parts.errands.starts.drop_old_forever,
        parts.tasks.schedule_runner.run_forever,
        parts.tasks.removal.remove_unwatched,
        parts.steering.late_messages.run_forever,
        parts.following.follower.run_forever,
        parts.following.issues.run_forever,
        parts.billing.holds.review_forever,
        parts.views.daily_digest.run_forever,
        user_removal.run_forever,
    ]


async def _health(parts: _Parts) -> str:
    """Returns the daemon's health in a word or two. Raises if the database does not answer."""
    await parts.base.store.reports.ping()
    if parts.machines.capacity.closed:
        return "stopping"
    if parts.machines.capacity.disk_is_full():
        return "disk full"
    return "ok"
