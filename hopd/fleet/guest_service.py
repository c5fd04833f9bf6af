"""What a box may do for itself, over its link. Each operation takes the box, which its principal must reach."""

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

import anyio

from box_guest.protocol.streams import Stream
from hopd.api.vocabulary import Status
from hopd.core.concurrency import until
from hopd.core.errors import HopdError
from hopd.egress.exchange import GatewayClient
from hopd.egress.relay import RelayClient
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import SIZES
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.egress_policy import current_policy
from hopd.fleet.guards.disk_guard import DiskGuard
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.machines.manager import Machines
from hopd.fleet.runs.launch import RunRequest
from hopd.fleet.runs.service import Runs
from hopd.fleet.runs.status import current_report
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.sessions.service import Sessions
from hopd.link.drive import serve_drive
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box, Contact, Options, Purpose, Run, Session
from hopd.store.transcripts import Page

_MAX_MESSAGE = 500
_BETWEEN_NOTICES = 60


@dataclass
class GuestService(Operations):
    _settings: Settings
    _store: Store
    _layout: Layout
    _machines: Machines
    _runs: Runs
    _transcripts: Transcripts
    _sessions: Sessions
    _asks: Asks
    _notifier: Notifier
    _secrets: SecretStore
    _activity: Activities
    _disk_guard: DiskGuard
    _new_relay_client: Callable[[Box, Purpose | None], RelayClient]
    _new_gateway_client: Callable[[Box, anyio.Semaphore], GatewayClient]
    _clock: Clock

    @operation(Action.GUEST)
    async def served_by(self, who: Principal, machine: Box) -> Box:
        """Returns the box whose task a clean machine works for."""
        if box := await self._store.boxes.get(machine.serves or ""):
            return box
        raise HopdError("the task of this machine was removed")

    @operation(Action.GUEST)
    async def start_run(self, who: Principal, box: Box, request: RunRequest) -> Run:
        return await self._runs.start(box, request)

    @operation(Action.GUEST)
    async def stop_run(self, who: Principal, box: Box, run_id: str) -> None:
        await self._runs.stop(box, run_id)

    @operation(Action.GUEST)
    async def find_run(self, who: Principal, box: Box, run_id: str) -> tuple[Run, Bill]:
        if run := await self._store.runs.get(box.id, run_id):
            return run, Bill.of(await self._store.usage.of_run(box.id, run.id))
        raise HopdError("the run's record is gone", f"{box.name} may have been removed")

    @operation(Action.GUEST)
    def follow_run(self, who: Principal, box: Box, run: Run, start: int) -> AsyncIterator[Page]:
        return self._transcripts.follow(box, run, start)

    @operation(Action.GUEST)
    async def start_session(self, who: Principal, box: Box, options: Options, prompt: str | None, key: str) -> Session:
        current = await self._store.boxes.get(box.id) or box
        return await self._sessions.start(current, options, prompt, key)

    @operation(Action.GUEST)
    async def ask(
        self, who: Principal, box: Box, question: Question, timeout: float | None
    ) -> tuple[str, float | None]:
        """Puts a question to the box's owner. Returns the question's id and this asker's deadline."""
        deadline = self._clock() + timeout if timeout else timeout
        ask = await self._asks.pose(box, replace(question, deadline=deadline))
        return ask.id, deadline

    @operation(Action.GUEST)
    async def await_answer(self, who: Principal, box: Box, ask_id: str, deadline: float | None) -> str | None:
        with self._activity[box.id].during("asker"):
            return await self._asks.wait(box, ask_id, deadline)

    @operation(Action.GUEST)
    async def collect_answer(self, who: Principal, box: Box, ask_id: str) -> None:
        await self._store.asks.collect(box.id, ask_id)

    @operation(Action.GUEST)
    async def report_status(self, who: Principal, box: Box, status: Status, message: str) -> None:
        """Stores what the box says of itself. This is only a report: `status_of` decides what the owner sees."""
        message = self._secrets.mask(box.user_id, message)[:_MAX_MESSAGE]
        async with self._store.transaction():
            for facts in await self._store.reports.facts([box.id]):
                if current_report(facts) == status and facts.box.reported_message == message:
                    return
            await self._store.boxes.set_report(box.id, status, message, self._clock())
            activity = self._activity[box.id]
            now = anyio.current_time()
            if status is Status.NEEDS_YOU and now > activity.last_notified + _BETWEEN_NOTICES:
                activity.last_notified = now
                await self._notifier.notify(box, status, message)

    @operation(Action.GUEST)
    async def info(self, who: Principal, box: Box) -> dict[str, object]:
        return {
            **box.model_dump(include={"id", "name", "image", "workspace", "size", "spawn"}),
            "egress": str(await current_policy(self._store, box)),
            "cpus": SIZES[box.size].cpus,
            "memory_mb": SIZES[box.size].memory_mb,
            "transcript_mb": self._settings.agent_run_max_mb,
            "version": version("hopd"),
        }

    @operation(Action.GUEST)
    async def environment(self, who: Principal, box: Box) -> dict[str, str]:
        """Returns the variables for the box's services. A spare box gets none, and so starts no services."""
        current = await self._store.boxes.get(box.id)
        if current is None or current.user_id == NOBODY:
            return {}
        return self._secrets.environment(current)

    @operation(Action.GUEST)
    async def last_contact(self, who: Principal, box: Box, host: str) -> Contact | None:
        return await self._store.contacts.latest(box.id, host)

    @operation(Action.GUEST)
    def relay_client(self, who: Principal, box: Box, purpose: Purpose | None) -> RelayClient:
        """`purpose` is that of the clean machine which connects for the box, or None if the box itself does."""
        return self._new_relay_client(box, purpose)

    @operation(Action.GUEST)
    def gateway_client(self, who: Principal, box: Box, slots: anyio.Semaphore) -> GatewayClient:
        return self._new_gateway_client(box, slots)

    @operation(Action.GUEST)
    async def serve_drive(self, who: Principal, box: Box, stream: Stream) -> None:
        """Serves the box's /wrk on the stream.

        The stream is ended when the drive stops or starts taking writes. The box opens another, and loses nothing.
        """
        folder = self._layout.drive(box.user_id, box.workspace)
        takes_writes = self._disk_guard.takes_writes(folder)
        async with until(partial(self._disk_guard.wait_for_restart, folder, takes_writes)):
            await serve_drive(stream, folder, self._machines.of(box).drive, takes_writes)
