"""Reads that span several tables."""

from dataclasses import dataclass, field

from hopd.api.vocabulary import State, Status
from hopd.store import search
from hopd.store.pull_records import Pull
from hopd.store.queries.base import AMONG, LISTED, BoxFilter, Queries
from hopd.store.queries.boxes import BoxQueries
from hopd.store.queries.delegations import DelegationQueries
from hopd.store.queries.work import BUSY_BOXES, WorkQueries
from hopd.store.records import NOBODY, Ask, AskState, Box, Run, Usage
from hopd.store.task_records import Delegation, Errand, Save

# A box is settled once it is archived, and nothing can change its status from what its delegation ended as.
_MAY_CHANGE = f"""{BUSY_BOXES} UNION ALL SELECT box_id FROM asks WHERE state = 'open'
    UNION ALL SELECT box_id FROM errands WHERE user_id = ? AND outcome = 'rate-limited'"""
_SETTLED = f"state = 'archived' AND id NOT IN ({_MAY_CHANGE})"
_UNARCHIVED = ", ".join(f"'{state}'" for state in State if state is not State.ARCHIVED)
_TASK_AND_RESULT = f"""name || '.' || workspace, substr(text, 1, {search.LONGEST_TEXT}),
    (SELECT substr(result, 1, {search.LONGEST_TEXT}) FROM runs
        WHERE runs.box_id = boxes.id AND role = 'delegated' ORDER BY number DESC LIMIT 1)"""
_OF_ITS_TASK = "FROM tasks JOIN errands USING (box_id) WHERE box_id = boxes.id"
_MATCHES = f"(SELECT {search.FUNCTION}(?, '{{}}', '', {_TASK_AND_RESULT}) {_OF_ITS_TASK})"
_MATCHES_WIDELY = f"""(SELECT {search.FUNCTION}(?, labels, coalesce(outcome, ''), state, reason, {_TASK_AND_RESULT})
    {_OF_ITS_TASK})"""
_LATEST_OF_ROLE = """number = (SELECT max(number) FROM runs AS others
    WHERE others.box_id = runs.box_id AND others.role = runs.role)"""
_LAST_TO_END = f"SELECT id FROM (SELECT id, max(ended_at) FROM runs WHERE box_id {AMONG} GROUP BY box_id)"


@dataclass(frozen=True)
class Awaited:
    """The task that a queued one comes after."""

    name: str
    outcome: Status | None
    has_a_question: bool
    is_in_the_trash: bool
    needs_changes: bool


@dataclass
class BoxFacts:
    """The records that bear on one box, as of one instant."""

    box: Box
    busy: bool = False
    runs: list[Run] = field(default_factory=list)
    """The runs that are under way, the latest run of each role and the last run to end, oldest first."""
    ask: Ask | None = None
    """The box's oldest open question."""
    hold: str = ""
    """A message saying which spending cap the box waits at, or empty if it waits at none."""
    lapsed: list[Ask] = field(default_factory=list)
    """The questions that the box's owner did not answer in time."""
    delegation: Delegation | None = None
    active_session: str | None = None
    usages: list[Usage] = field(default_factory=list)
    parent: str | None = None
    """The name of the box's parent."""
    pull: Pull | None = None
    awaited: Awaited | None = None
    earlier_seconds: float = 0
    """How long the task's own runs took, before its latest one."""

    @property
    def errand(self) -> Errand | None:
        return self.delegation.errand if self.delegation else None

    @property
    def save(self) -> Save | None:
        return self.delegation.save if self.delegation else None

    def latest(self, role: str | None = None) -> Run | None:
        return next((run for run in reversed(self.runs) if role in (None, run.role)), None)

    @property
    def main_run(self) -> Run | None:
        """The run that speaks for the box: that of its task if it has one, or else the latest."""
        return self.latest("delegated" if self.delegation else None)

    def seconds_of_work(self, now: float) -> float | None:
        """Returns how long the main run has taken, together with those of the task's earlier attempts."""
        run = self.main_run
        return None if run is None else self.earlier_seconds + (run.ended_at or now) - run.started_at


@dataclass(frozen=True)
class Settled:
    """A summary of some settled boxes: the ids of the latest few, and the number and cost of them all."""

    latest_ids: list[str]
    count: int
    cost_usd: float


@dataclass(frozen=True)
class Totals:
    boxes_by_state: dict[str, int]
    runs_by_outcome: dict[str, int]
    open_asks: int
    waiting_notices: int
    cost_usd: float
    users: int


class ReportQueries(Queries):
    async def facts(self, ids: list[str]) -> list[BoxFacts]:
        """Returns the facts of these boxes, oldest box first."""
        select = self._db.select
        of_boxes = f"box_id {AMONG}"
        async with self._db.transaction(write=False):
            boxes = await select(Box, f"id {AMONG} ORDER BY created_at, rowid", ids)
            by_id = {box.id: BoxFacts(box) for box in boxes}
            wanted = f"{_LATEST_OF_ROLE} OR outcome IS NULL OR id IN ({_LAST_TO_END})"
            for run in await select(Run, f"{of_boxes} AND ({wanted}) ORDER BY number", ids, ids):
                by_id[run.box_id].runs.append(run)
            open_or_lapsed = "state IN ('open', 'expired') OR closed_at >= unanswered_at"
            for ask in await select(Ask, f"{of_boxes} AND ({open_or_lapsed}) ORDER BY created_at", ids):
                if ask.state is AskState.OPEN:
                    by_id[ask.box_id].ask = by_id[ask.box_id].ask or ask
                elif ask.assumed:
                    by_id[ask.box_id].lapsed.append(ask)
            holds = f"SELECT box_id, reason FROM holds WHERE {of_boxes} AND ended_at IS NULL"
            for box_id, reason in await self._db.rows(holds, ids):
                by_id[box_id].hold = reason
            for box_id, delegation in (await DelegationQueries(self._db).among(ids)).items():
                by_id[box_id].delegation = delegation
            for usage in await select(Usage, of_boxes, ids):
                by_id[usage.box_id].usages.append(usage)
            active = f"SELECT box_id, id FROM sessions WHERE {of_boxes} AND state = 'active'"
            for box_id, session_id in await self._db.rows(active, ids):
                by_id[box_id].active_session = session_id
            for box_id in await WorkQueries(self._db).busy_among(ids):
                by_id[box_id].busy = True
            children = [facts for facts in by_id.values() if facts.box.parent_id]
            parent_ids = [child.box.parent_id for child in children]
            parents = await BoxQueries(self._db).names(parent_ids) if children else {}
            for child in children:
                child.parent = parents[child.box.parent_id or ""]
            await self._add_pulls_and_awaited(by_id)
            await self._add_earlier_seconds(by_id)
        return list(by_id.values())

    async def _add_earlier_seconds(self, by_id: dict[str, BoxFacts]) -> None:
        ids = [box_id for box_id, facts in by_id.items() if facts.errand and facts.errand.attempt > 1]
        if ids:
            earlier = f"box_id {AMONG} AND role = 'delegated' AND NOT {_LATEST_OF_ROLE}"
            sql = f"SELECT box_id, total(ended_at - started_at) FROM runs WHERE {earlier} GROUP BY box_id"
            for box_id, seconds in await self._db.rows(sql, ids):
                by_id[box_id].earlier_seconds = seconds

    async def _add_pulls_and_awaited(self, by_id: dict[str, BoxFacts]) -> None:
        pull_ids = {
            box_id: facts.errand.pull_id for box_id, facts in by_id.items() if facts.errand and facts.errand.pull_id
        }
        if pull_ids:
            pulls = {pull.id: pull for pull in await self._db.select(Pull, f"id {AMONG}", list(pull_ids.values()))}
            for box_id, pull_id in pull_ids.items():
                by_id[box_id].pull = pulls.get(pull_id)
        queued = [box_id for box_id, facts in by_id.items() if facts.box.state is State.QUEUED]
        if queued:
            asks = "SELECT 1 FROM asks WHERE asks.box_id = after_box AND is_closing AND state = 'open'"
            sql = f"""SELECT tasks.box_id, iif(trashed_at IS NULL, name, former_name), outcome, EXISTS ({asks}),
                trashed_at IS NOT NULL, needs_changes
                FROM tasks JOIN errands ON errands.box_id = after_box JOIN boxes ON boxes.id = after_box
                WHERE tasks.box_id {AMONG}"""
            for box_id, name, outcome, has_a_question, is_trashed, needs_changes in await self._db.rows(sql, queued):
                by_id[box_id].awaited = Awaited(
                    name, outcome and Status(outcome), bool(has_a_question), bool(is_trashed), bool(needs_changes)
                )

    async def unsettled_ids(self, visible: BoxFilter) -> list[str]:
        """Returns the ids of the boxes that are not settled.

        The query is two selections, so that each can use an index and neither reads all the archived boxes.
        """
        select = f"SELECT id FROM boxes WHERE {visible.where} AND"
        sql = f"{select} state IN ({_UNARCHIVED}) UNION {select} +state = 'archived' AND id IN ({_MAY_CHANGE})"
        return await self._db.column(sql, *visible.values, *visible.values, visible.user_id)

    async def settled_since(
        self,
        visible: BoxFilter,
        moment: float,
        outcomes: list[str],
        limit: int,
        *,
        changed_nothing: bool,
        needs_changes: bool,
    ) -> Settled:
        """Sums up the settled boxes whose delegations have ended since that moment, with one of these outcomes."""
        ended = f"user_id = ? AND outcome {AMONG} AND ended_at >= ? AND changed_nothing = ? AND needs_changes = ?"
        where = f"{ended} AND EXISTS (SELECT 1 FROM boxes WHERE id = box_id AND {visible.where} AND {_SETTLED})"
        values = visible.user_id, outcomes, moment, changed_nothing, needs_changes, *visible.values, visible.user_id
        latest = f"SELECT box_id FROM errands WHERE {where} ORDER BY ended_at DESC LIMIT ?"
        cost = "(SELECT total(cost_usd) FROM usage WHERE usage.box_id = errands.box_id)"
        ((count, dollars),) = await self._db.rows(f"SELECT count(*), total({cost}) FROM errands WHERE {where}", *values)
        return Settled(await self._db.column(latest, *values, limit), count, dollars)

    async def ids_at_work_since(self, visible: BoxFilter, moment: float) -> list[str]:
        """Returns the ids of the boxes that have been at work since that moment, or that wait for their owner."""
        ended = "SELECT box_id FROM {} WHERE ended_at >= ?"
        waits = """SELECT box_id FROM asks WHERE state = 'open'
            UNION ALL SELECT box_id FROM errands WHERE outcome = 'rate-limited'
            UNION ALL SELECT box_id FROM sessions WHERE state = 'active'"""
        recent = " UNION ALL ".join([BUSY_BOXES, waits, ended.format("runs"), ended.format("errands")])
        where = f"{visible.where} AND (id IN ({recent}) OR (reported_status = 'needs-you' AND state != 'archived'))"
        return await self._db.column(f"SELECT id FROM boxes WHERE {where}", *visible.values, moment, moment)

    def _settled_matching(self, visible: BoxFilter, wanted: search.Search) -> tuple[str, list[object]]:
        where = f"{visible.where} AND {_SETTLED}"
        values = [*visible.values, visible.user_id]
        if wanted.statuses:
            where += f" AND (SELECT outcome FROM errands WHERE box_id = boxes.id) {AMONG}"
            values.append(list(wanted.statuses))
        if wanted.words:
            where += f" AND {_MATCHES_WIDELY if wanted.is_wide else _MATCHES}"
            values.append(wanted.words)
        return where, values

    async def settled(self, visible: BoxFilter, wanted: search.Search, limit: int) -> list[tuple[float, str]]:
        """Returns the creation time and the id of the newest settled boxes that match the search."""
        where, values = self._settled_matching(visible, wanted)
        sql = f"SELECT created_at, id FROM boxes WHERE {where} ORDER BY created_at DESC, rowid DESC LIMIT ?"
        return [(created_at, box_id) for created_at, box_id in await self._db.rows(sql, *values, limit)]

    async def count_settled(self, visible: BoxFilter, wanted: search.Search) -> int:
        where, values = self._settled_matching(visible, wanted)
        return await self._db.count(Box, where, *values)

    async def dependants(self, box_id: str) -> dict[str, str]:
        """Returns the names, by their ids, of the tasks that were forked from the box, or that wait to build on it."""
        ids = """SELECT box_id FROM errands WHERE source_box = ?1
            UNION ALL SELECT box_id FROM tasks JOIN errands USING (box_id) WHERE after_box = ?1 AND phase = 'queued'"""
        rows = await self._db.rows(f"SELECT id, name FROM boxes WHERE id IN ({ids}) AND {LISTED} ORDER BY name", box_id)
        return dict(map(tuple, rows))

    async def totals(self) -> Totals:
        by_state = f"SELECT state, count(*) FROM boxes WHERE user_id != ? AND {LISTED} GROUP BY 1"
        states = await self._db.rows(by_state, NOBODY)
        outcomes = await self._db.rows("SELECT coalesce(outcome, 'working'), count(*) FROM runs GROUP BY 1")
        sql = """SELECT (SELECT count(*) FROM asks WHERE state = 'open'), (SELECT count(*) FROM notices),
            (SELECT total(cost_usd) FROM usage), (SELECT count(*) FROM users WHERE removed_at IS NULL)"""
        open_asks, waiting_notices, cost_usd, users = (await self._db.rows(sql))[0]
        return Totals(dict(map(tuple, states)), dict(map(tuple, outcomes)), open_asks, waiting_notices, cost_usd, users)

    async def ping(self) -> None:
        await self._db.rows("SELECT 1 FROM users LIMIT 1")
