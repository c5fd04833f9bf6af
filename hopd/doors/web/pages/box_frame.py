"""What every page of one box has: its heading and actions, what is running, why it failed, and its receipt."""

from dataclasses import dataclass

from markupsafe import Markup

from hopd.doors import receipts
from hopd.doors.web.live import Region, View, Visit
from hopd.doors.web.pages.lists import ask_cards
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.runs.status import BAD_OUTCOMES
from hopd.fleet.views.models import STEPS, BoxDetail
from hopd.store.records import Box, Run, Session, State, Status
from hopd.store.task_records import Delegation

_LINES_OF_A_FAILURE, _LONGEST_FAILURE = 25, 4000


@dataclass
class BoxPage:
    box: Box
    detail: BoxDetail
    delegation: Delegation | None
    agent: str | None
    runs: list[Run]
    """The latest first, without the sessions' turns."""
    sessions: list[Session]

    @classmethod
    async def read(cls, visit: Visit) -> "BoxPage":
        fleet, who, box = visit.fleet, visit.who, await visit.box()
        return cls(
            box,
            await fleet.reports.detail(who, box),
            await fleet.delegations.of(who, box),
            fleet.logs.agent_of(who, box),
            await fleet.logs.runs(who, box),
            await fleet.logs.sessions(who, box),
        )

    @property
    def session(self) -> Session | None:
        return next((it for it in self.sessions if it.state == "active"), None)

    @property
    def takes_a_follow_up(self) -> bool:
        if self.box.state is State.ARCHIVED:
            return self.delegation is not None and self.delegation.task.agent != SHELL
        return bool(self.session or (self.agent and not self.detail.busy))

    async def view(self, visit: Visit, tab: str, run: Run | None, **regions: Region) -> View:
        """`run` is the one whose receipt is shown."""
        fleet, parts, detail = visit.fleet, visit.parts, self.detail
        asks = [it for it in await fleet.inbox.open(visit.who) if it.box_id == self.box.id]
        facts = {
            "receipt": parts.receipt(run, await self._receipt(visit, run)) if run else "",
            "result": parts.result(detail) if detail.run else "",
            "links": parts.links(await fleet.surfaces.all(visit.who, self.box), detail.ports),
            "about": parts.about(detail),
        }
        frame = {
            "heading": {"heading": parts.box_heading(detail), "actions": parts.actions(detail, self._can_go_on())},
            "activity": {"activity": await self._activity(visit)} if detail.busy else {},
            "failure": self._failure(visit),
            "asks": await ask_cards(visit, asks),
            "facts": {key: html for key, html in facts.items() if html},
        }
        return View("box", {"box": self.box, "tab": tab}, {"choices": {}, "talk": {}, "turn": {}} | frame | regions)

    def _can_go_on(self) -> bool:
        return self.detail.failed and self.takes_a_follow_up and any(it.agent != SHELL for it in self.runs)

    async def _receipt(self, visit: Visit, run: Run) -> dict[str, object]:
        logs = visit.fleet.logs
        own, whole = await logs.bill(visit.who, self.box, run), await logs.whole_bill(visit.who, self.box)
        return {name: value for name, value in receipts.of_one_run(run, own, whole).items() if value}

    async def _activity(self, visit: Visit) -> Markup:
        turns = await visit.fleet.logs.untaken_turns(visit.who, self.box, self.session) if self.session else []
        running = next((it for it in self.runs if not it.outcome), None)
        return Markup(visit.parts.activity(self.detail, running, self.session, sum(it.pending for it in turns)))

    def _failure(self, visit: Visit) -> Region:
        """The end of what the check or step printed, if that is what made the box's latest work fail."""
        last = next((it for it in self.runs if not (it.role in STEPS and it.outcome is Status.DONE)), None)
        if not (self.detail.failed and last and last.outcome in BAD_OUTCOMES and last.agent == SHELL and last.result):
            return {}
        end = "\n".join(last.result[-_LONGEST_FAILURE:].strip("\n").split("\n")[-_LINES_OF_A_FAILURE:])
        return {"failure": visit.parts.failure(last, end)}
