"""What every page of one box has: its heading and actions, what is running, why it failed, and its receipt."""

from dataclasses import dataclass

from markupsafe import Markup

from hopd.api.receipts import BoxDetail
from hopd.api.vocabulary import State, Status
from hopd.doors import receipts
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.lists import ask_cards
from hopd.fleet.runs.failure_lines import without_colour
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.views.models import STEPS
from hopd.store.records import Box, Run, Session
from hopd.store.task_records import Delegation

_LINES_OF_A_FAILURE = 25
_LONGEST_FAILURE = 4000


@dataclass
class BoxPage:
    """The records of a box that each of its pages needs."""

    box: Box
    detail: BoxDetail
    delegation: Delegation | None
    agent: str | None
    runs: list[Run]
    """The box's runs, latest first, without the sessions' turns."""
    sessions: list[Session]
    last_worked_at: float
    """When an agent or the task's command last began in the box, or 0 if none has."""

    @classmethod
    async def read(cls, visit: Visit) -> "BoxPage":
        fleet = visit.fleet
        who = visit.who
        box = await visit.box()
        runs = await fleet.logs.runs(who, box)
        sessions = await fleet.logs.sessions(who, box)
        turn = await fleet.logs.latest_turn(who, box, sessions[0]) if sessions else None
        work = [run for run in (*runs, turn) if run and run.role in ("own", "turn", "delegated")]
        return cls(
            box,
            await fleet.reports.detail(who, box),
            await fleet.delegations.of(who, box),
            fleet.logs.agent_of(who, box),
            runs,
            sessions,
            max((run.started_at for run in work), default=0),
        )

    async def main_run(self, visit: Visit) -> Run | None:
        """Returns the run that the box's detail reports on, if there is one."""
        return await visit.fleet.logs.find_run(visit.who, self.box, self.detail.run.number) if self.detail.run else None

    @property
    def saved_at(self) -> float | None:
        delegation = self.delegation
        return (delegation.save.saved_at or delegation.errand.ended_at) if delegation and delegation.save else None

    @property
    def has_worked_since_its_save(self) -> bool:
        return self.delegation is not None and self.last_worked_at > (self.saved_at or 0)

    @property
    def is_rebuilding(self) -> bool:
        return self.delegation is not None and self.delegation.errand.rebuilding

    @property
    def is_pushed(self) -> bool:
        """Whether origin has the branch as it is now, as far as hopd knows."""
        return self.detail.run is not None and self.detail.run.pushed and not self.has_worked_since_its_save

    @property
    def can_be_pushed(self) -> bool:
        save = self.delegation.save if self.delegation else None
        if self.detail.busy or save is None or save.head_commit is None or save.has_origin is False:
            return False
        if self.delegation and self.delegation.attempt.is_planning:
            return False
        return self.box.state is not State.ARCHIVED or bool(save.file_count or save.commits)

    @property
    def session(self) -> Session | None:
        """The session that is active, if any."""
        return next((session for session in self.sessions if session.state == "active"), None)

    @property
    def takes_a_follow_up(self) -> bool:
        if self.box.state is State.ARCHIVED:
            return self._has_a_conversation_to_go_on_with() and not self.detail.busy
        return bool(self.session or (self.agent and not self.detail.busy))

    def _has_a_conversation_to_go_on_with(self) -> bool:
        """A task that was stopped before its agent began has none, and can only be retried."""
        delegation = self.delegation
        if delegation is None or delegation.task.agent == SHELL:
            return False
        begins_with_one = delegation.attempt.seed is not None or delegation.errand.combination is not None
        return begins_with_one or any(attempt.conversation for attempt in self.detail.attempts)

    @property
    def takes_a_message(self) -> bool:
        """Whether an agent is at work outside a session, which has a form of its own."""
        has_an_agent = self.delegation.task.agent != SHELL if self.delegation else bool(self.agent)
        return self.detail.busy and has_an_agent and not self.session

    async def view(self, visit: Visit, tab: str, run: Run | None, **regions: Region) -> View:
        """Puts one tab's regions into the frame that all the tabs share. `run` is the one whose receipt is shown."""
        fleet = visit.fleet
        parts = visit.parts
        detail = self.detail
        asks = [ask for ask in await fleet.inbox.open(visit.who) if ask.box_id == self.box.id]
        facts = {
            "receipt": parts.receipt(run, await self._receipt(visit, run)) if run else "",
            "result": parts.result(self, lists_files=tab != "diff") if detail.run else "",
            "links": parts.links(await fleet.surfaces.all(visit.who, self.box), detail.ports),
            "about": parts.about(detail),
        }
        activity: Region = {"activity": await self._activity(visit)} if detail.busy else {}
        if detail.waiting_messages:
            activity["messages"] = parts.waiting_messages(detail)
        frame = {
            "heading": {"heading": parts.box_heading(detail), "actions": parts.actions(self, self._can_go_on())},
            "activity": activity,
            "failure": self._failure(visit),
            "asks": await ask_cards(visit, asks),
            "facts": {key: html for key, html in facts.items() if html},
        }
        return View("box", {"box": self.box, "tab": tab}, {"choices": {}, "talk": {}, "turn": {}} | frame | regions)

    def _can_go_on(self) -> bool:
        return self.detail.failed and self.takes_a_follow_up and any(run.agent != SHELL for run in self.runs)

    async def _receipt(self, visit: Visit, run: Run) -> dict[str, object]:
        logs = visit.fleet.logs
        run_bill = await logs.bill(visit.who, self.box, run)
        whole_bill = await logs.whole_bill(visit.who, self.box)
        return {name: value for name, value in receipts.of_one_run(run, run_bill, whole_bill).items() if value}

    async def _activity(self, visit: Visit) -> Markup:
        turns = await visit.fleet.logs.untaken_turns(visit.who, self.box, self.session) if self.session else []
        running = next((run for run in self.runs if not run.outcome), None)
        waiting = sum(1 for turn in turns if turn.pending)
        return Markup(visit.parts.activity(self.detail, running, self.session, waiting))

    def _failure(self, visit: Visit) -> Region:
        """Shows the end of what a check or step printed, if that is what made the box's latest work fail."""
        # A step that went well, after the run that failed, is passed over.
        last = next((run for run in self.runs if not (run.role in STEPS and run.outcome is Status.DONE)), None)
        if not self.detail.failed or last is None:
            return {}
        is_failed_command = last.outcome in BAD_OUTCOMES and last.agent == SHELL
        if not is_failed_command or not last.result:
            return {}
        lines = without_colour(last.result[-_LONGEST_FAILURE:]).strip("\n").split("\n")
        return {"failure": visit.parts.failure(last, "\n".join(lines[-_LINES_OF_A_FAILURE:]))}
