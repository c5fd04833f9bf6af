"""Reads that span several tables."""

from dataclasses import dataclass, field

from hopd.store.queries.base import AMONG, BoxFilter, Queries
from hopd.store.queries.boxes import BoxQueries
from hopd.store.queries.work import BUSY_BOXES, WorkQueries
from hopd.store.records import NOBODY, Ask, Box, Delegation, Run, Usage

# A box is settled once nothing can change its status: what its delegation or its last run ended as.
_SETTLED = f"""state = 'archived' AND id NOT IN ({BUSY_BOXES})
    AND id NOT IN (SELECT box_id FROM asks WHERE state = 'open')"""
_SETTLED_STATUS = """coalesce((SELECT outcome FROM delegations WHERE box_id = boxes.id),
    (SELECT outcome FROM runs WHERE box_id = boxes.id ORDER BY number DESC), 'idle')"""
_SETTLED_MATCHES = f"{_SETTLED} AND (? = '' OR instr(name || ' ' || {_SETTLED_STATUS} || ' ' || lower(labels), ?))"
_LATEST_OF_ROLE = "number = (SELECT max(number) FROM runs AS it WHERE it.box_id = runs.box_id AND it.role = runs.role)"
_LAST_TO_END = f"SELECT id FROM (SELECT id, max(ended_at) FROM runs WHERE box_id {AMONG} GROUP BY box_id)"


@dataclass
class BoxFacts:
    """The records that bear on one box, as of one instant."""

    box: Box
    busy: bool = False
    runs: list[Run] = field(default_factory=list)
    """Those under way, the latest of each role and the last to end, oldest first."""
    ask: Ask | None = None
    """The oldest that is open."""
    delegation: Delegation | None = None
    active_session: str | None = None
    usages: list[Usage] = field(default_factory=list)
    parent: str | None = None
    """Its name."""

    def latest(self, role: str | None = None) -> Run | None:
        return next((run for run in reversed(self.runs) if role in (None, run.role)), None)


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
        """Oldest box first."""
        select, theirs = self._db.select, f"box_id {AMONG}"
        async with self._db.transaction(write=False):
            found = {box.id: BoxFacts(box) for box in await select(Box, f"id {AMONG} ORDER BY created_at, rowid", ids)}
            wanted = f"{_LATEST_OF_ROLE} OR outcome IS NULL OR id IN ({_LAST_TO_END})"
            for run in await select(Run, f"{theirs} AND ({wanted}) ORDER BY number", ids, ids):
                found[run.box_id].runs.append(run)
            for ask in await select(Ask, f"{theirs} AND state = 'open' ORDER BY created_at DESC", ids):
                found[ask.box_id].ask = ask
            for delegation in await select(Delegation, theirs, ids):
                found[delegation.box_id].delegation = delegation
            for usage in await select(Usage, theirs, ids):
                found[usage.box_id].usages.append(usage)
            active = f"SELECT box_id, id FROM sessions WHERE {theirs} AND state = 'active'"
            for box_id, session_id in await self._db.rows(active, ids):
                found[box_id].active_session = session_id
            for box_id in await WorkQueries(self._db).busy_among(ids):
                found[box_id].busy = True
            children = [it for it in found.values() if it.box.parent_id]
            parents = await BoxQueries(self._db).names([it.box.parent_id for it in children]) if children else {}
            for child in children:
                child.parent = parents[child.box.parent_id or ""]
        return list(found.values())

    async def unsettled_ids(self, visible: BoxFilter) -> list[str]:
        return await self._db.column(
            f"SELECT id FROM boxes WHERE {visible.where} AND NOT ({_SETTLED})", *visible.values
        )

    async def ids_at_work_since(self, visible: BoxFilter, moment: float) -> list[str]:
        """With those that wait for their owner."""
        ended = "SELECT box_id FROM {} WHERE ended_at >= ?"
        waits = """SELECT box_id FROM asks WHERE state = 'open'
            UNION ALL SELECT box_id FROM delegations WHERE outcome = 'rate-limited'
            UNION ALL SELECT box_id FROM sessions WHERE state = 'active'"""
        recent = " UNION ALL ".join([BUSY_BOXES, waits, ended.format("runs"), ended.format("delegations")])
        where = f"{visible.where} AND (id IN ({recent}) OR (reported_status = 'needs-you' AND state != 'archived'))"
        return await self._db.column(f"SELECT id FROM boxes WHERE {where}", *visible.values, moment, moment)

    async def settled(self, visible: BoxFilter, search: str, limit: int) -> list[tuple[float, str]]:
        """The newest that have those words in their name, status or labels: when each was made, and its id."""
        where = f"{visible.where} AND {_SETTLED_MATCHES} ORDER BY created_at DESC LIMIT ?"
        rows = await self._db.rows(
            f"SELECT created_at, id FROM boxes WHERE {where}", *visible.values, search, search, limit
        )
        return [(created_at, box_id) for created_at, box_id in rows]

    async def count_settled(self, visible: BoxFilter, search: str) -> int:
        return await self._db.count(Box, f"{visible.where} AND {_SETTLED_MATCHES}", *visible.values, search, search)

    async def totals(self) -> Totals:
        states = await self._db.rows("SELECT state, count(*) FROM boxes WHERE user_id != ? GROUP BY 1", NOBODY)
        outcomes = await self._db.rows("SELECT coalesce(outcome, 'working'), count(*) FROM runs GROUP BY 1")
        sql = """SELECT (SELECT count(*) FROM asks WHERE state = 'open'), (SELECT count(*) FROM notices),
            (SELECT total(cost_usd) FROM usage), (SELECT count(*) FROM users WHERE removed_at IS NULL)"""
        return Totals(dict(map(tuple, states)), dict(map(tuple, outcomes)), *(await self._db.rows(sql))[0])

    async def ping(self) -> None:
        await self._db.rows("SELECT 1 FROM users LIMIT 1")
