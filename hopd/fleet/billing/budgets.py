"""What each box spends on models, as the gateway counts it, and its budget."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from functools import partial
from typing import Final, Literal

import anyio

from hopd.core.concurrency import Background
from hopd.core.errors import RefusedError
from hopd.egress.providers.provider import Charge, Provider, Tokens
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.billing.prices import Prices
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.runs.service import Runs
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.store.queries import Store
from hopd.store.records import Batch, Box, Usage

_STOP: Final = "stop"


class _Payer(StrEnum):
    BOX = "box"
    BATCH = "batch"

    def subject(self, limit: float | None) -> str:
        """The key under which the question about this budget is stored, so that it is asked only once."""
        return f"batch budget {limit}" if self is _Payer.BATCH else f"budget {limit}"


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
class Budgets:
    _store: Store
    _prices: Prices
    _asks: Asks
    _runs: Runs
    _stopper: WorkStopper
    _secrets: SecretStore
    _locks: Locks
    _background: Background
    _clock: Clock

    async def batches_of(self, box: Box) -> list[str]:
        """The ids of those that the box's spending counts against: its own, and its parent's."""
        batches = [await self._store.batches.of_box(it) for it in (box.id, box.parent_id) if it]
        return [it.id for it in batches if it]

    async def charge(
        self, box: Box, run_id: str, batch_ids: list[str], provider: Provider, model: str, charge: Charge
    ) -> None:
        """The box names the run, and may lie. That gains it nothing, since the budget is the whole box's."""
        usage = Usage(
            box_id=box.id,
            run_id=run_id if await self._store.runs.get(box.id, run_id) else "",
            model=self._secrets.mask(box.user_id, model),
            cost_usd=self._prices.cost(provider, model, charge),
            **charge.tokens._asdict(),
        )
        async with self._store.transaction():
            await self._store.usage.add(usage)
            await self._store.ledger.add(box, usage, self._clock())
            for batch_id in batch_ids:
                await self._store.batches.add_spending(batch_id, usage.cost_usd or 0)
            if box.parent_id:
                await self._store.boxes.add_childrens_spending(box.parent_id, usage.cost_usd or 0)

    async def may_spend(self, box: Box, provider: Provider, model: str) -> bool:
        """If a budget is used up or cannot be kept, this asks the box's owner, and waits for the answer."""
        unpriced = model if self._prices.cost(provider, model, Charge()) is None else None
        parent = await self._store.boxes.get(box.parent_id) if box.parent_id else None
        for payer in filter(None, (box, parent)):
            if not (await self._box_may_spend(payer, unpriced) and await self._batch_may_spend(payer, unpriced)):
                return False
        return True

    async def _box_may_spend(self, box: Box, unpriced: str | None) -> bool:
        while (current := await self._store.boxes.get(box.id)) and (limit := current.max_cost) is not None:
            spent = Bill.of(await self._store.usage.of_box(box.id)).known_cost + current.children_spent
            if spent < limit and unpriced is None:
                return True
            raised = await self._ask(box, _Payer.BOX, limit, spent, unpriced)
            if raised == _STOP:
                self._background.start_with_retry(partial(self._stop_box, box, _Payer.BOX.subject(limit)))
                return False
            await self._store.boxes.change_budget(box.id, limit, raised)
        return current is not None

    async def _batch_may_spend(self, box: Box, unpriced: str | None) -> bool:
        """One of its boxes at a time asks, and the others wait for that answer."""

        def is_within(batch: Batch) -> bool:
            return batch.max_cost is None or (batch.spent < batch.max_cost and unpriced is None)

        while (batch := await self._store.batches.of_box(box.id)) and not batch.stopped and not is_within(batch):
            async with self._locks.lock(("batch", batch.id)):
                if await self._store.batches.of_box(box.id) != batch:
                    continue
                raised = await self._ask(box, _Payer.BATCH, batch.max_cost or 0, batch.spent, unpriced)
                async with self._store.transaction():
                    if raised == _STOP:
                        await self._store.batches.set_stopped(box.id, True)
                        await self._store.asks.collect_the_daemons(box.id, _Payer.BATCH.subject(batch.max_cost))
                    else:
                        await self._store.batches.change_budget(batch.id, raised)
        if batch and batch.stopped:
            self._background.start_with_retry(partial(self._stop_batch, batch))
        return not (batch and batch.stopped)

    async def _ask(
        self, box: Box, whose: _Payer, limit: float, spent: float, unpriced: str | None
    ) -> float | Literal["stop"] | None:
        """Returns the new limit, which is None for no budget."""
        if unpriced is None:
            raised = float(f"{2 * max(limit, spent):.2g}")
            text, offer = f"This {whose} has used up its budget of ${limit:g}.", f"raise it to ${raised:g}"
        else:
            text = f"The model {unpriced!r} has no known price, so this {whose}'s budget of ${limit:g} cannot be kept."
            raised, offer = None, "go on with no budget"
        with suppress(RefusedError):
            ask = await self._asks.pose(box, Question(text, "choice", [offer, _STOP], host=whose.subject(limit)))
            return _STOP if await self._asks.wait(box, ask.id) == _STOP else raised
        await anyio.sleep(1)  # The question was withdrawn, so nothing changes and it is asked again.
        return limit

    async def _stop_box(self, box: Box, subject: str) -> None:
        children = await self._stopper.cancel_children(box)
        await self._runs.stop(box)
        await self._stopper.stop_all(children)
        await self._store.asks.collect_the_daemons(box.id, subject)  # So that a later run is asked afresh.

    async def _stop_batch(self, batch: Batch) -> None:
        await self._stopper.stop_all(await self._store.batches.unfinished_boxes(batch.id))
