"""What each box spends on models, as the gateway counts it, and its budget."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.egress.providers.provider import Charge, Provider, Tokens
from hopd.errors import RefusedError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.billing.prices import Prices
from hopd.fleet.inbox.asks import Asks, Question
from hopd.fleet.work.runs import Runs
from hopd.store.queries import Store
from hopd.store.records import Box, Usage
from hopd.tasks import Background

_STOP = "stop"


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
    _secrets: SecretStore
    _background: Background

    async def charge(self, box: Box, run_id: str, provider: Provider, model: str, charge: Charge) -> None:
        """The box names the run, and may lie. That gains it nothing, since the budget is the whole box's."""
        usage = Usage(
            box_id=box.id,
            run_id=run_id if await self._store.runs.get(box.id, run_id) else "",
            model=self._secrets.mask(box.user_id, model),
            cost_usd=self._prices.cost(provider, model, charge),
            **charge.tokens._asdict(),
        )
        await self._store.usage.add(usage)

    async def may_spend(self, box: Box, provider: Provider, model: str) -> bool:
        """If the budget is used up or cannot be kept, this asks the box's owner, and waits for the answer."""
        while (current := await self._store.boxes.get(box.id)) and (limit := current.max_cost) is not None:
            spent = Bill.of(await self._store.usage.of_box(box.id)).known_cost
            if self._prices.cost(provider, model, Charge()) is None:
                raised = None
                text = f"The model {model!r} has no known price, so this box's budget of ${limit:g} cannot be kept."
                offer = "go on with no budget"
            elif spent < limit:
                return True
            else:
                raised = float(f"{2 * max(limit, spent):.2g}")
                text, offer = f"This box has used up its budget of ${limit:g}.", f"raise it to ${raised:g}"
            with suppress(RefusedError):  # The question was withdrawn, so it is asked again.
                subject = f"budget {limit}"
                ask = await self._asks.pose(box, Question(text, "choice", [offer, _STOP], host=subject))
                if await self._asks.wait(box, ask.id) == _STOP:
                    self._background.start_with_retry(partial(self._stop, box, subject))
                    return False
                await self._store.boxes.change_budget(box.id, limit, raised)
                continue
            await anyio.sleep(1)
        return current is not None

    async def _stop(self, box: Box, subject: str) -> None:
        await self._runs.stop(box)
        await self._store.asks.collect_the_daemons(box.id, subject)  # So that a later run is asked afresh.
