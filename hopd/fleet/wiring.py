"""Builds the fleet's parts, lowest package first, hands each what it uses, and starts and stops their loops."""

import time
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio

from box_guest.protocol.durations import parse_duration
from hopd.catalog.builds import Catalog
from hopd.core.concurrency import Background, background
from hopd.core.errors import DiskFullError
from hopd.drivers import Cluster, Driver, Readiness
from hopd.egress.webhooks import WebhookSender
from hopd.fleet.accounts.api_tokens import ApiTokens, delete_expired_forever
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.authentication import Authenticator
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.sandbox_keys import SandboxKeys
from hopd.fleet.accounts.secret_service import SecretService
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.accounts.users import Users
from hopd.fleet.accounts.web_logins import WebLogins
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.billing.budgets import Budgets
from hopd.fleet.billing.ledger import Ledger
from hopd.fleet.billing.prices import Prices
from hopd.fleet.boxes.activity import Activities, Activity
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.egress_policy import BoxRelayClient, EgressPolicies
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
from hopd.fleet.errands.checking import Checking
from hopd.fleet.errands.clean_machines import CleanMachines
from hopd.fleet.errands.delegation_queue import DelegationQueue
from hopd.fleet.errands.delegation_runner import DelegationRunner
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.handover import Handover
from hopd.fleet.errands.preparation import Preparation
from hopd.fleet.errands.publishing import Publishing
from hopd.fleet.errands.saving import Saving
from hopd.fleet.errands.starts import Starts
from hopd.fleet.fleet import DaemonInfo, Fleet
from hopd.fleet.gateway_client import BoxGatewayClient
from hopd.fleet.guards.auto_suspend import AutoSuspend
from hopd.fleet.guards.disk_guard import DiskGuard
from hopd.fleet.guards.memory_guard import MemoryGuard
from hopd.fleet.guards.scheduler import Scheduler
from hopd.fleet.guest_service import GuestService
from hopd.fleet.images.image_files import ImageFiles
from hopd.fleet.images.service import Images
from hopd.fleet.inbox.answers import Inbox
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.inbox.notifications import Notifier, Webhooks
from hopd.fleet.machines.capacity import Capacity, ClusterCapacity, HostCapacity
from hopd.fleet.machines.manager import Machines, StreamHandler
from hopd.fleet.machines.placement import ClusterPlacement, HostPlacement, Placement
from hopd.fleet.machines.specs import box_spec
from hopd.fleet.metrics import Metrics
from hopd.fleet.runs.launch import Launcher
from hopd.fleet.runs.outages import Outages
from hopd.fleet.runs.output_pace import OutputPace
from hopd.fleet.runs.run_ending import RunEnding
from hopd.fleet.runs.run_monitor import RunMonitor
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.session_log import SessionLog
from hopd.fleet.runs.sessions import Sessions, SessionService
from hopd.fleet.runs.stalls import StallWatch
from hopd.fleet.runs.traces import Traces
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.runs.turn_runner import TurnRunner
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.kept_disks import KeptDisks
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.saved_work import SavedWork
from hopd.fleet.tasks.control import Work
from hopd.fleet.tasks.delegations import Delegations
from hopd.fleet.tasks.rebuilds import Rebuilds
from hopd.fleet.tasks.reopening import Reopening
from hopd.fleet.tasks.schedules import ScheduleRunner, Schedules
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.fleet.tasks.task_removal import TaskRemoval
from hopd.fleet.upgrades import Upgrades
from hopd.fleet.user_removal import UserRemoval
from hopd.fleet.views.daily_digest import DailyDigest
from hopd.fleet.views.digest import Digests
from hopd.fleet.views.logs import Logs
from hopd.fleet.views.queries import Reports
from hopd.fleet.views.surfaces import Surfaces
from hopd.settings import Address, Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.sealing import Sealer
from hopd.store.task_records import Errand

_LOST_NODE_TIMEOUT = 5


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
    clock: Clock = time.time


class FleetRuntime:
    """The fleet as the daemon's process sees it."""

    def __init__(self, config: FleetConfig, database: Database, tasks: Background) -> None:
        settings, catalog, clock, sender = config.settings, config.catalog, config.clock, config.webhook_sender
        store, layout, events, locks = Store(database), Layout(settings.state_dir), Events(), Locks(tasks)

        # accounts
        sealer = Sealer(layout.sealing_key, create=True)
        secrets = SecretStore(store, sealer, settings.box_ca_file is not None)
        typed = TypedText(secrets, sealer)
        quotas = Quotas(store, layout)
        audit = Audit(store, clock, secrets.mask)
        logins = WebLogins(store, clock)
        auth = Authenticator(store, logins, sealer, events, clock)
        sandbox_keys = SandboxKeys(store, auth, sealer)

        # inbox
        notifier = Notifier(store, sealer, sender, events, tasks, clock, config.public_url)
        asks = Asks(store, typed, notifier, events, clock)

        # machines
        capacity: Capacity
        placement: Placement
        spec = partial(box_spec, catalog, layout)
        if isinstance(config.driver, Cluster):
            capacity = ClusterCapacity(settings, quotas)
            placement = ClusterPlacement(config.driver, capacity, store, events, spec)
        else:
            capacity = HostCapacity(settings, quotas)
            placement = HostPlacement(capacity, spec)
        machines = Machines(
            settings,
            store,
            catalog,
            config.driver,
            capacity,
            placement,
            quotas,
            events,
            tasks,
            clock,
            config.authorities,
        )

        # boxes
        activity: Activities = defaultdict(Activity)
        lifecycle = BoxLifecycle(store, layout, machines, placement, activity, locks, tasks)
        hosting = machines, capacity, quotas, lifecycle
        abilities = config.driver.capabilities
        image_index = ImageIndex(store, layout, catalog, abilities)
        pool = Pool(
            settings, store, layout, image_index, *hosting, placement, locks, tasks, clock, config.readiness.fingerprint
        )
        urls = AppUrls(config.public_url, settings.app_domain)
        ports = Ports(store, lifecycle, urls, events, machines.keeps_memory)
        homes = HomeInstaller(store, machines, secrets, sealer)
        creator = BoxCreator(
            settings, store, layout, image_index, *hosting, pool, ports, homes, secrets, activity, locks, clock
        )
        trash = Trash(
            store, machines, lifecycle, quotas, locks, events, tasks, clock, parse_duration(settings.trash_for)
        )
        snapshot_files = SnapshotFiles(store, layout, *hosting, placement, clock)
        snapshots = Snapshots(store, layout, machines, lifecycle, creator, snapshot_files, locks, tasks)
        egress = EgressPolicies(store, asks)
        image_files = ImageFiles(store, layout, image_index, pool, quotas, abilities, events)
        nodes = Nodes(store, machines, placement, lifecycle, events, tasks)
        disk_guard = DiskGuard(store, layout, machines, lifecycle, quotas, notifier, events, tasks, clock)
        idle_after = parse_duration(settings.idle_suspend)
        auto_suspend = AutoSuspend(store, machines, capacity, lifecycle, activity, locks, tasks, idle_after)
        capacity.evictors += [pool.evict_spare, auto_suspend.evict_idle_box]

        # work
        launcher = Launcher(catalog, secrets)
        transcript_cap = int(settings.agent_run_max_mb * 1024 * 1024)
        new_monitor = partial(
            RunMonitor, store, layout, machines, secrets, typed, events, clock, OutputPace(), transcript_cap
        )
        run_ending = RunEnding(store, layout, machines, asks, notifier, typed, clock)
        runs = Runs(store, layout, launcher, new_monitor, run_ending, secrets, events, tasks, clock)
        transcripts = Transcripts(store, layout, events)
        traces = Traces(store, layout, secrets, locks, events, clock, transcript_cap)
        save_files = SaveFiles(layout, sealer)
        workdirs = Workdirs(machines, secrets)
        starts = Starts(store, layout, machines, placement, snapshot_files, clock)
        preparation = Preparation(store, workdirs, save_files, homes, secrets, starts)
        saving = Saving(store, workdirs, save_files, secrets, clock)
        kept_disks = KeptDisks(store, snapshot_files)
        new_errand = partial(
            ErrandUnderWay, store, lifecycle, runs, StallWatch(store, machines, activity, runs, notifier), typed, clock
        )
        boot_slots = anyio.Semaphore(placement.boots_at_once())
        clean = CleanMachines(
            store,
            layout,
            machines,
            capacity,
            placement,
            lifecycle,
            pool,
            activity,
            starts,
            preparation,
            boot_slots,
            clock,
        )
        handover = Handover(lifecycle, workdirs, save_files)
        checking = Checking(store, clean, handover, save_files, locks, clock)
        publishing = Publishing(machines, clean, checking, handover, workdirs, save_files)

        def new_runner(box: Box, errand: Errand, source: Path | None) -> DelegationRunner:
            return DelegationRunner(
                *(store, machines, capacity, lifecycle, activity, preparation, saving, checking, publishing, clean),
                *(starts, kept_disks, workdirs, transcripts, asks, notifier, typed, events, clock, boot_slots),
                *(new_errand(box, errand), source),
            )

        queue = DelegationQueue(store, layout, *hosting, placement, pool, new_runner, events, tasks, clock)
        session_log = SessionLog(store, layout)
        turns = TurnRunner(
            store, capacity, lifecycle, runs, workdirs, session_log, notifier, typed, locks, events, tasks
        )
        sessions = Sessions(store, lifecycle, launcher, workdirs, session_log, turns, typed, events, clock)
        stopper = WorkStopper(store, runs, queue, events, tasks)
        delegations = Delegations(
            store, capacity, quotas, creator, snapshot_files, launcher, workdirs, secrets, typed, locks
        )
        quotas.reclaimers.append(starts.reclaim)
        rebuilds = Rebuilds(store, catalog, image_index, machines, quotas, snapshot_files, starts)
        reopening = Reopening(store, machines, lifecycle, activity, rebuilds, kept_disks, save_files, typed, clock)
        task_removal = TaskRemoval(store, machines, clock)
        work = Work(store, lifecycle, launcher, runs, sessions, stopper, workdirs, reopening, events, tasks)
        schedule_runner = ScheduleRunner(store, delegations, capacity, secrets, sealer, notifier, locks, events, clock)
        lifecycle.removal_hooks += [
            stopper.before_removal,
            clean.discard,
            runs.wait_for_outcomes,
            starts.release,
            kept_disks.delete_all,
            traces.before_removal,
        ]
        trash.on_entry += [stopper.before_trashing, task_removal.before_trashing]
        trash.on_stop += [clean.discard, runs.wait_for_outcomes, task_removal.after_trashing]
        trash.on_restore += [task_removal.after_restoring]

        # billing
        budgets = Budgets(store, Prices(settings.prices_file), asks, runs, stopper, secrets, locks, tasks, clock)

        # views
        digests = Digests(store, clock)

        self.fleet = Fleet(
            info=DaemonInfo(
                version=version("hopd"),
                public_url=config.public_url,
                ssh=config.ssh,
                app_urls=urls,
                keeps_memory=machines.keeps_memory,
                on_cluster=placement.on_cluster,
                drivers=config.drivers,
                health=self._health,
            ),
            auth=auth,
            sandbox_keys=sandbox_keys,
            audit=audit,
            background=tasks,
            users=Users(store, quotas, audit, events, clock),
            tokens=ApiTokens(store, clock),
            logins=logins,
            secrets=SecretService(store, secrets, sealer, clock),
            homes=Homes(store, secrets, sealer, clock),
            webhooks=Webhooks(store, sealer, sender, notifier, clock),
            inbox=Inbox(store, asks, partial(work.continue_run, progress=ignore_progress)),
            boxes=BoxService(store, machines, lifecycle, creator, nodes, secrets, clock),
            trash=TrashService(store, trash, lifecycle, quotas),
            snapshots=snapshots,
            sandboxes=Sandboxes(
                *(store, machines, lifecycle, creator, snapshots, image_index, egress, sandbox_keys, secrets, locks),
                *(clock, settings.egress),
            ),
            images=Images(
                store, catalog, image_index, image_files, abilities, machines, lifecycle, creator, secrets, clock
            ),
            egress=egress,
            ports=ports,
            delegations=delegations,
            schedules=Schedules(store, delegations, schedule_runner, sealer, clock),
            digests=digests,
            sessions=SessionService(store, sessions),
            work=work,
            saved=SavedWork(store, save_files),
            reports=Reports(store, urls, events),
            logs=Logs(store, launcher, transcripts, traces, session_log, events),
            surfaces=Surfaces(store, secrets, events, clock, config.public_url),
            ledger=Ledger(store, clock),
            metrics=Metrics(store, layout, audit),
            guest=GuestService(
                *(settings, store, layout, machines, runs, transcripts, sessions, asks, notifier, secrets),
                *(activity, disk_guard),
                partial(BoxRelayClient, store, asks, secrets, activity, events, clock),
                partial(BoxGatewayClient, store, budgets, traces, Outages(store, activity, clock), secrets, activity),
                clock,
            ),
        )
        self._store, self._tasks, self._machines, self._capacity = store, tasks, machines, capacity
        self._runs, self._auto_suspend = runs, auto_suspend
        self._start_up = (
            partial(database.report_changes, events.publish_writes),
            secrets.load,
            Upgrades(store, layout, sealer, secrets, typed, save_files).finish,
            image_index.load,
            nodes.recover,
            partial(lifecycle.recover, settings.driver),
            snapshot_files.recover,
            runs.recover,
            task_removal.recover,
            clean.recover,
            trash.recover,
            pool.recover,
            turns.recover,
        )
        self._loops = (
            partial(database.watch_outside_writes, events.publish_everything),
            audit.flush_forever,
            partial(delete_expired_forever, store, events, clock),
            asks.expire_forever,
            notifier.deliver_forever,
            Scheduler(store, capacity, lifecycle, trash, events, tasks, clock).run_forever,
            trash.purge_forever,
            auto_suspend.run_forever,
            disk_guard.watch_forever,
            MemoryGuard(machines, capacity, placement, lifecycle).watch_forever,
            image_files.clean_forever,
            queue.run_forever,
            starts.drop_old_forever,
            schedule_runner.run_forever,
            DailyDigest(store, digests, notifier, events, clock).run_forever,
            UserRemoval(
                store, layout, lifecycle, snapshot_files, sessions, stopper, asks, secrets, events, tasks
            ).run_forever,
        )

    async def start(self, handle_stream: StreamHandler) -> None:
        """Picks up where the last daemon left off. `handle_stream` serves each stream that a box opens."""
        for step in self._start_up:
            await step()
        self._machines.accept_streams(handle_stream)
        for loop in self._loops:
            self._tasks.start_with_retry(loop)

    @property
    def running_boxes(self) -> int:
        return len(self._machines.running)

    async def shut_down(self) -> None:
        """Suspends every box."""
        await self._auto_suspend.suspend_all()
        if self._machines.keeps_memory:
            with suppress(DiskFullError):
                await self._runs.pause_timeouts()
            return
        # The suspends have ended the runs, but for those of a box that could not be reached, as on a lost node.
        with anyio.move_on_after(_LOST_NODE_TIMEOUT if self._machines.running else None):
            await self._runs.wait_for_outcomes()

    async def _health(self) -> str:
        await self._store.reports.ping()
        return "stopping" if self._capacity.closed else "disk full" if self._capacity.disk_is_full() else "ok"


@asynccontextmanager
async def open_fleet(config: FleetConfig) -> AsyncIterator[FleetRuntime]:
    """The state folder must have passed `check_state`. Leaving the block leaves the boxes running."""
    async with open_database(Layout(config.settings.state_dir).database) as database, background() as tasks:
        runtime = FleetRuntime(config, database, tasks)
        yield runtime
        await runtime.fleet.audit.flush()
