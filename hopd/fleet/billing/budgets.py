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
from hopd.egress.dialects.dialect import Charge, Tokens
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.billing.holds import Holds
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.runs.service import Runs
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.store.queries import Store
from hopd.store.records import Batch, Box, Usage

_STOP: Final = "stop"


class _Payer(StrEnum):
    """The kind of thing that has a budget. The value is the word for it in a question to the owner."""

    BOX = "box"
    BATCH = "batch"

    def subject(self, limit: float | None) -> str:
        """Returns the key under which the question about this budget is stored, so that it is asked only once."""
        return f"batch budget {limit}" if self is _Payer.BATCH else f"budget {limit}"


@dataclass(frozen=True)
class Bill:
    """The total of some records of usage."""

    tokens: Tokens
    known_cost: float
    unpriced: list[str]
    """The models that have no known price. Their share is missing from `known_cost`."""

    @classmethod
    def of(cls, usages: Iterable[Usage]) -> "Bill":
        rows = list(usages)
        totals = {kind: sum(getattr(row, kind) for row in rows) for kind in Tokens._fields}
        known_cost = sum(row.cost_usd or 0 for row in rows)
        unpriced = sorted({row.model for row in rows if row.cost_usd is None})
        return cls(Tokens(**totals), known_cost, unpriced)

    @property
    def cost_usd(self) -> float | None:
        return None if self.unpriced else round(self.known_cost, 8)


@dataclass
class Budgets:
    _store: Store
    _holds: Holds
    _asks: Asks
    _runs: Runs
    _stopper: WorkStopper
    _secrets: SecretStore
    _locks: Locks
    _background: Background
    _clock: Clock

    async def batches_of(self, box: Box) -> list[str]:
        """Returns the ids of the batches that the box's spending counts against: its own, and its parent's."""
        batches = [await self._store.batches.of_box(box_id) for box_id in (box.id, box.parent_id) if box_id]
        return [batch.id for batch in batches if batch]

    async def charge(
        self, box: Box, run_id: str, batch_ids: list[str], model: str, charge: Charge, cost: float | None
    ) -> None:
        """Records the cost of one request against the box, its batches and its parent, and in the ledger.

        `run_id` comes from the box, which may lie. That gains it nothing, since the budget is the whole box's.
        """
        run = await self._store.runs.get(box.id, run_id)
        usage = Usage(
            box_id=box.id,
            run_id=run_id if run else "",
            model=self._secrets.mask(box.user_id, model),
            cost_usd=cost,
            **charge.tokens._asdict(),
        )
        async with self._store.transaction():
            await self._store.usage.add(usage)
            await self._store.ledger.add(box, usage, self._clock())
            for batch_id in batch_ids:
                await self._store.batches.add_spending(batch_id, usage.cost_usd or 0)
            if box.parent_id:
                await self._store.boxes.add_childrens_spending(box.parent_id, usage.cost_usd or 0)

    async def may_spend(self, box: Box, model: str, *, has_price: bool) -> bool:
        """Returns whether the budgets of the box, its parent and their batches, and its caps, allow a request.

        If one is used up, or cannot be kept because the model has no known price, this asks the box's owner and waits.
        """
        unpriced_model = None if has_price else model
        # While a request waits at a cap, others may use up a budget, so the budgets are then looked at again.
        while await self._budgets_allow(box, unpriced_model):
            hold = await self._holds.hold_request(box, unpriced_model)
            if hold is None:
                return True
            if hold.stopped:
                # The runs are stopped first, or they would take the refusal for a failure of their own.
                await self._runs.stop(box)
                return False
            box = await self._store.boxes.get(box.id) or box
        return False

    async def _budgets_allow(self, box: Box, unpriced_model: str | None) -> bool:
        parent = await self._store.boxes.get(box.parent_id) if box.parent_id else None
        payers = [box, parent] if parent else [box]
        for payer in payers:
            if not await self._box_may_spend(payer, unpriced_model):
                return False
            if not await self._batch_may_spend(payer, unpriced_model):
                return False
        return True

    async def _box_may_spend(self, box: Box, unpriced_model: str | None) -> bool:
        """Returns whether the box's own budget allows a request. If the owner says to stop, stops the box's work."""
        while True:
            current = await self._store.boxes.get(box.id)
            if current is None:
                return False
            limit = current.max_cost
            if limit is None:
                return True
            bill = Bill.of(await self._store.usage.of_box(box.id))
            spent = bill.known_cost + current.children_spent
            if spent < limit and unpriced_model is None:
                return True
            new_limit = await self._ask(box, _Payer.BOX, limit, spent, unpriced_model)
            if new_limit == _STOP:
                self._background.start_with_retry(partial(self._stop_box, box, _Payer.BOX.subject(limit)))
                return False
            await self._store.boxes.change_budget(box.id, limit, new_limit)

    async def _batch_may_spend(self, box: Box, unpriced_model: str | None) -> bool:
        """Returns whether the budget of the box's batch allows a request. If the owner says to stop, stops the batch.

        Only one of the batch's boxes asks at a time, and the others wait for that answer.
        """
        while True:
            batch = await self._store.batches.of_box(box.id)
            if batch is None:
                return True
            if batch.stopped:
                self._background.start_with_retry(partial(self._stop_batch, batch))
                return False
            if batch.max_cost is None or (batch.spent < batch.max_cost and unpriced_model is None):
                return True
            async with self._locks.lock(("batch", batch.id)):
                if await self._store.batches.of_box(box.id) != batch:
                    continue  # The batch changed while this box waited for the lock.
                new_limit = await self._ask(box, _Payer.BATCH, batch.max_cost or 0, batch.spent, unpriced_model)
                async with self._store.transaction():
                    if new_limit == _STOP:
                        await self._store.batches.set_stopped(box.id, True)
                        await self._store.asks.collect_the_daemons(box.id, _Payer.BATCH.subject(batch.max_cost))
                    else:
                        await self._store.batches.change_budget(batch.id, new_limit)

    async def _ask(
        self, box: Box, payer: _Payer, limit: float, spent: float, unpriced_model: str | None
    ) -> float | Literal["stop"] | None:
        """Asks the owner what to do about a budget. Returns the new limit, None for no budget, or "stop"."""
        if unpriced_model is None:
            new_limit = float(f"{2 * max(limit, spent):.2g}")  # The offer is rounded to two significant digits.
            text = f"This {payer} has used up its budget of ${limit:g}."
            offer = f"raise it to ${new_limit:g}"
        else:
            new_limit = None
            text = (
                f"The model {unpriced_model!r} has no known price, "
                f"so this {payer}'s budget of ${limit:g} cannot be kept."
            )
            offer = "go on with no budget"
        with suppress(RefusedError):
            ask = await self._asks.pose(box, Question(text, "choice", [offer, _STOP], host=payer.subject(limit)))
            answer = await self._asks.wait(box, ask.id)
            return _STOP if answer == _STOP else new_limit
        await anyio.sleep(1)  # The question was withdrawn, so the limit stays as it is, and the caller asks again.
        return limit

    async def _stop_box(self, box: Box, subject: str) -> None:
        children = await self._stopper.cancel_children(box)
        await self._runs.stop(box)
        await self._stopper.stop_all(children)
        # The answer is marked as collected, so that the owner is asked afresh for a later run.
        await self._store.asks.collect_the_daemons(box.id, subject)

    async def _stop_batch(self, batch: Batch) -> None:
        await self._stopper.stop_all(await self._store.batches.unfinished_boxes(batch.id))
