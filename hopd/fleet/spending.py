"""What each box spends on models, as the gateway counts it, and its budget."""

import sqlite3
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.egress.gateway import Credential
from hopd.egress.meter import Tokens
from hopd.errors import RefusedError
from hopd.fleet.asks import Question
from hopd.fleet.network import Network
from hopd.fleet.prices import Prices
from hopd.fleet.runs import Runs
from hopd.store.records import Box, Run, Usage

_STOP = "stop"
_ADD = "INSERT INTO usage VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO UPDATE SET " + ", ".join(
    f"{column} = {column} + excluded.{column}" for column in (*Tokens._fields, "cost_usd")
)


@dataclass(frozen=True)
class Bill:
    tokens: Tokens
    known_cost: float
    unpriced: list[str]
    """The models whose share is not in `known_cost`."""

    @classmethod
    def of(cls, usages: Iterable[Usage]) -> "Bill":
        rows = list(usages)
        tokens = Tokens(*(sum(getattr(row, kind) for row in rows) for kind in Tokens._fields))
        unpriced = sorted({row.model for row in rows if row.cost_usd is None})
        return cls(tokens, sum(row.cost_usd or 0 for row in rows), unpriced)

    @property
    def cost_usd(self) -> float | None:
        return None if self.unpriced else round(self.known_cost, 8)


@dataclass
class Spending:
    network: Network
    runs: Runs
    prices: Prices

    async def of_run(self, run: Run) -> Bill:
        return Bill.of(await self.runs.database.select(Usage, "box_id = ? AND run_id = ?", run.box_id, run.id))

    async def of_box(self, box: Box) -> Bill:
        return Bill.of(await self.runs.database.select(Usage, "box_id = ?", box.id))

    async def add(self, box: Box, run_id: str, model: str, tokens: Tokens) -> None:
        """A box can name the wrong run, but the budget is the whole box's."""
        database, cost = self.runs.database, self.prices.cost(model, tokens)
        if not await database.rows("SELECT 1 FROM runs WHERE id = ? AND box_id = ?", run_id, box.id):
            run_id = ""
        with suppress(sqlite3.IntegrityError):  # The box has just been removed.
            await database.rows(
                _ADD, box.id, run_id, self.runs.secrets.redactor(box.user_id).text(model), *tokens, cost
            )

    async def may_spend(self, box: Box, model: str) -> bool:
        database = self.runs.database
        while (current := await database.first(Box, "id = ?", box.id)) and (limit := current.max_cost) is not None:
            spent = (await self.of_box(box)).known_cost
            if self.prices.cost(model, Tokens()) is None:
                raised = None
                text = f"The model {model!r} has no known price, so this box's budget of ${limit:g} cannot be kept."
                offer = "go on with no budget"
            elif spent < limit:
                return True
            else:
                raised = float(f"{2 * max(limit, spent):.2g}")
                text, offer = f"This box has used up its budget of ${limit:g}.", f"raise it to ${raised:g}"
            with suppress(RefusedError):  # It was withdrawn, so it is asked again.
                subject = f"budget {limit}"
                ask = await self.runs.asks.pose(box, Question(text, "choice", [offer, _STOP], host=subject))
                if await self.runs.asks.wait(box, ask.id) == _STOP:
                    self.runs.background.keep_going(partial(self._stop, box, subject))
                    return False
                await database.update(Box, "id = ? AND max_cost = ?", box.id, limit, max_cost=raised)
                continue
            await anyio.sleep(1)
        return current is not None

    async def _stop(self, box: Box, subject: str) -> None:
        await self.runs.stop(box)
        await self.runs.asks.collect_all(box, subject)


@dataclass
class BoxCustomer:
    """One box, as the gateway sees it."""

    spending: Spending
    box: Box
    turns: anyio.Semaphore

    def credential(self, names: tuple[str, ...]) -> Credential | None:
        return self.spending.runs.secrets.credential(self.box.user_id, self.box.workspace, names)

    async def egress_is_open(self) -> bool:
        return (await self.spending.network.policy(self.box)).mode == "open"

    @asynccontextmanager
    async def at_work(self) -> AsyncIterator[None]:
        async with self.turns:
            with self.spending.network.activity[self.box.id].during("model request"):
                yield

    async def may_spend(self, model: str) -> bool:
        return await self.spending.may_spend(self.box, model)

    async def spent(self, run_id: str, model: str, tokens: Tokens) -> None:
        await self.spending.add(self.box, run_id, model, tokens)
