"""The ledger, which has one charge for each reply of a model. Nothing ever deletes a charge.

A trigger adds each charge to its day's total. A sum reads those totals, and reads single charges only for a part of a
day. Spending caps are checked at every request, so each day also has a total for each user, project and token.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hopd.store.cap_records import Cap
from hopd.store.queries.base import BoxFilter, Queries
from hopd.store.records import Box, Usage

DAY = 86400
LABEL = "label:"
_TOKENS = "input, output, cache_read, cache_write"
_COLUMNS = {"day": "date(day * 86400, 'unixepoch')", "model": "model", "box": "box", "user": "user"}
_WITHIN_A_PERIOD = f"""
    SELECT day, box_id, model, is_priced, {_TOKENS}, cost_usd FROM daily_charges WHERE day >= ? AND day < ?
    UNION ALL
    SELECT CAST(at / {DAY} AS INTEGER), box_id, model, cost_usd IS NOT NULL, {_TOKENS}, coalesce(cost_usd, 0)
    FROM charges WHERE at >= ? AND at < ?
"""


@dataclass(frozen=True)
class Sum:
    """The total of one group of charges."""

    group: tuple[str | None, ...]
    """The value of each key that was asked for."""
    unpriced_model: str | None
    """The model's name, if it has no known price. Such a model is summed apart, and its `cost_usd` is 0."""
    tokens: tuple[int, ...]
    """The numbers of input, output, cache-read and cache-write tokens."""
    cost_usd: float


class LedgerQueries(Queries):
    async def add(self, box: Box, usage: Usage, now: float) -> None:
        """Adds a charge. This works even if the box was deleted while its request was under way."""
        user = "coalesce((SELECT name FROM users WHERE id = ?2), '')"
        spender = f"REPLACE INTO spenders VALUES (?1, ?2, {user}, ?3, ?4, ?5, ?6)"
        await self._db.rows(spender, box.id, box.user_id, box.name, box.workspace, box.parent_id, box.labels)
        tokens = (usage.input, usage.output, usage.cache_read, usage.cache_write)
        charge = "INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        await self._db.rows(charge, box.id, now, usage.model, *tokens, usage.cost_usd)
        await self._add_to_totals(box, usage.cost_usd or 0, int(now // DAY))

    async def _add_to_totals(self, box: Box, dollars: float, day: int) -> None:
        """Adds to the totals of all that could be capped, so that a cap counts what was spent before it was set."""
        subjects = [("user", ""), *(("token", name) for name in box.tokens)]
        if "project" in box.labels:
            subjects.append(("project", box.labels["project"]))
        sql = """INSERT INTO daily_totals SELECT id, ?, ?, ?, ? FROM users WHERE id = ?
            ON CONFLICT DO UPDATE SET cost_usd = cost_usd + excluded.cost_usd"""
        for kind, name in subjects:
            await self._db.rows(sql, kind, name, day, dollars, box.user_id)

    async def spent_against(self, cap: Cap, first_day: int, end_day: int) -> float:
        """Returns what the cap's subject spent from `first_day` until `end_day` begins. It reads one row a day."""
        sql = """SELECT total(cost_usd) FROM daily_totals
            WHERE user_id = ? AND kind = ? AND name = ? AND day >= ? AND day < ?"""
        return float((await self._db.column(sql, cap.user_id, cap.kind, cap.name, first_day, end_day))[0])

    async def sums(self, visible: BoxFilter | None, start: float, end_day: int, keys: Sequence[str]) -> list[Sum]:
        """Sums the charges from the moment `start` until the day `end_day` begins, grouped by `keys`.

        Days are counted from 1970, in UTC. Each key is `day`, `model`, `box`, `user` or `label:KEY`. With no filter,
        the sums cover all users.
        """
        groups = ["json_extract(labels, ?)" if key.startswith(LABEL) else _COLUMNS[key] for key in keys]
        label_paths = [f'$."{key.removeprefix(LABEL)}"' for key in keys if key.startswith(LABEL)]
        first_whole_day = math.ceil(start / DAY)
        where, values = visible.of_spenders if visible else ("1", [])
        group_columns = ", ".join([*groups, "iif(is_priced, NULL, model)"])
        group_positions = ", ".join(str(number) for number in range(1, len(groups) + 2))
        sql = f"""SELECT {group_columns},
                sum(input), sum(output), sum(cache_read), sum(cache_write), total(cost_usd)
            FROM ({_WITHIN_A_PERIOD}) CROSS JOIN spenders USING (box_id) WHERE {where}
            GROUP BY {group_positions}"""
        period = (first_whole_day, end_day, start, first_whole_day * DAY)
        sums = []
        for row in await self._db.rows(sql, *label_paths, *period, *values):
            group = tuple(row[: len(keys)])
            unpriced_model, *tokens, cost_usd = row[len(keys) :]
            sums.append(Sum(group, unpriced_model, tuple(tokens), cost_usd))
        return sums
