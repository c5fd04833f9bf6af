"""An owner's reading of runs and sessions: their records, transcripts, traces and bills."""

from collections.abc import AsyncIterator
from dataclasses import dataclass

from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.launch import SHELL, Launcher
from hopd.fleet.runs.traces import OUTSIDE_RUNS, Traces
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.saves.history import find_attempt
from hopd.fleet.sessions.session_log import EventPage, SessionLog
from hopd.store.queries import Store
from hopd.store.queries.base import BoxFilter
from hopd.store.records import Box, Run, Session, Span
from hopd.store.transcripts import Page


@dataclass
class Logs(Operations):
    """Reads runs and sessions. Each is read through the box that is passed with it, so it cannot be another box's."""

    _store: Store
    _launcher: Launcher
    _transcripts: Transcripts
    _traces: Traces
    _session_log: SessionLog
    _events: Events

    @operation(Action.READ)
    def agent_of(self, who: Principal, box: Box) -> str | None:
        return self._launcher.image_agent(box)

    @operation(Action.READ)
    async def find_run(self, who: Principal, box: Box, number: int | None = None) -> Run:
        """Returns the run with that number. With no number, it is the delegated run or else the latest."""
        if run := await self._store.runs.numbered(box.id, number):
            return run
        first, last = await self._store.runs.number_range(box.id)
        if not last:
            raise NotFoundError(f"{box.name} has no run yet", f"start one: ssh {box.name}@HOST box-guest agent TASK")
        raise NotFoundError(
            f"{box.name} has no run {number}", f"it has {first} to {last}" if first < last else f"it has run {last}"
        )

    @operation(Action.READ)
    async def run_of_attempt(self, who: Principal, box: Box, number: int) -> Run:
        """Returns the attempt's run of the task itself, or else its last step, such as a set-up that failed."""
        await find_attempt(self._store, box, number)
        steps = await self._store.runs.of_attempt(box.id, number)
        if not steps:
            raise NotFoundError(
                f"attempt {number} of {box.name} has no run", f"show {box.name} --attempt {number} says why"
            )
        return next((run for run in steps if run.role == "delegated"), steps[-1])

    @operation(Action.READ)
    async def runs(self, who: Principal, box: Box) -> list[Run]:
        """Returns the runs that are not a session's turns, the latest first."""
        return await self._store.runs.outside_sessions(box.id)

    @operation(Action.READ)
    def read_run(self, who: Principal, box: Box, run: Run, start: int) -> Page:
        return self._transcripts.read(box, run, start)

    @operation(Action.READ)
    def tail(self, who: Principal, box: Box, run: Run, count: int) -> list[str]:
        """Returns the last lines of the run's transcript."""
        return self._transcripts.last_lines(box, run, count)

    @operation(Action.READ)
    def follow_run(self, who: Principal, box: Box, run: Run, start: int) -> AsyncIterator[Page]:
        return self._transcripts.follow(box, run, start)

    @operation(Action.READ)
    async def find_trace(self, who: Principal, box: Box, number: int | None = None, *, wait: bool = False) -> int:
        """Returns the number of the run whose trace is meant, or 0 for the requests outside any run.

        With no number, it is that of an agent's run under way, or else the one that was written to last. With `wait`,
        a box that has none yet is waited for, unless it is archived.
        """
        if number is not None:
            return OUTSIDE_RUNS if number == OUTSIDE_RUNS else (await self.find_run(who, box, number)).number
        async for _ in self._events.follow(Topic.output(box.id), Topic.box(box.id)):
            at_work = [run.number for run in await self._store.runs.under_way(box.id) if run.agent != SHELL]
            latest = max(at_work, default=self._traces.latest(box))
            if latest is not None:
                return latest
            current = await self._store.boxes.get(box.id)
            if not wait or current is None or current.state is State.ARCHIVED:
                break
        return OUTSIDE_RUNS

    @operation(Action.READ)
    def read_trace(self, who: Principal, box: Box, run: int, start: int) -> Page:
        return self._traces.read(box, run, start)

    @operation(Action.READ)
    def follow_trace(self, who: Principal, box: Box, run: int, start: int) -> AsyncIterator[Page]:
        return self._traces.follow(box, run, start)

    @operation(Action.READ)
    async def bill(self, who: Principal, box: Box, run: Run) -> Bill:
        return Bill.of(await self._store.usage.of_run(box.id, run.id))

    @operation(Action.READ)
    async def whole_bill(self, who: Principal, box: Box) -> Bill:
        return Bill.of(await self._store.usage.of_box(box.id))

    @operation(Action.READ)
    async def latest_turn(self, who: Principal, box: Box, session: Session) -> Run | None:
        return await self._store.runs.latest_of_session(_in_box(box, session).id, box.id)

    @operation(Action.READ)
    async def untaken_turns(self, who: Principal, box: Box, session: Session) -> list[Span]:
        """Returns the turns that wait behind the present one, and those that were dropped."""
        sessions = self._store.sessions
        current = await sessions.next_turn(_in_box(box, session).id)
        return [turn for turn in await sessions.untaken_turns(session.id) if turn != current]

    @operation(Action.READ)
    async def sessions(self, who: Principal, box: Box) -> list[Session]:
        """Returns the box's sessions, the latest first."""
        return (await self._store.sessions.matching(BoxFilter(box.user_id, box.id)))[::-1]

    @operation(Action.READ)
    async def read_session(self, who: Principal, box: Box, session: Session, start: int) -> EventPage:
        return await self._session_log.read(_in_box(box, session), start)

    @operation(Action.READ)
    async def has_turn_due(self, who: Principal, box: Box, session: Session) -> bool:
        return await self._store.sessions.next_turn(_in_box(box, session).id) is not None


def _in_box(box: Box, session: Session) -> Session:
    if session.box_id != box.id:
        raise NotFoundError(f"{box.name} has no such session", "session ls lists them, with their ids")
    return session
