"""One box, as the model gateway sees it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from hopd.egress.exchange import RequestTrace
from hopd.egress.model_requests import ModelRequest
from hopd.egress.providers.provider import Charge, Credential, Provider
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.billing.budgets import Budgets
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.egress_policy import current_policy
from hopd.fleet.runs.outages import Outages
from hopd.fleet.runs.traces import Traces
from hopd.store.queries import Store
from hopd.store.records import Box


@dataclass
class BoxGatewayClient:
    _store: Store
    _budgets: Budgets
    _traces: Traces
    _outages: Outages
    _secrets: SecretStore
    _activity: Activities
    _box: Box
    _slots: anyio.Semaphore
    """Limits how many requests the box may have under way at once."""
    _batch_ids: list[str] = field(default_factory=list)
    """The batches that the request is charged to."""

    def credential(self, names: tuple[str, ...]) -> Credential | None:
        return self._secrets.credential(self._box, names)

    async def egress_is_open(self) -> bool:
        return (await current_policy(self._store, self._box)).mode == "open"

    @asynccontextmanager
    async def requesting(self) -> AsyncIterator[None]:
        """Holds one of the box's slots, and keeps the box awake, for the length of one request."""
        async with self._slots:
            with self._activity[self._box.id].during("model request"):
                # An agent that calls its model after asking has put its question in the background, and works on.
                await self._store.asks.mark_not_blocking(self._box.id)
                try:
                    yield
                finally:
                    self._activity[self._box.id].last_model_request = anyio.current_time()

    async def trace(self, run_id: str, request: ModelRequest) -> RequestTrace:
        return await self._traces.begin(self._box, run_id, request)

    async def may_spend(self, provider: Provider, model: str) -> bool:
        # The batches are read beforehand: the box may be removed during its request, which is paid for all the same.
        self._batch_ids = await self._budgets.batches_of(self._box)
        await self._read_tokens()
        is_allowed = await self._budgets.may_spend(self._box, provider, model)
        await self._read_tokens()  # Another caller may have started work in the box while the request waited.
        return is_allowed

    async def _read_tokens(self) -> None:
        """Reads which tokens the box's spending counts against. That changes as callers start work in it."""
        if current := await self._store.boxes.get(self._box.id):
            self._box = self._box.model_copy(update={"tokens": current.tokens})

    async def spent(self, run_id: str, provider: Provider, model: str, charges: list[Charge]) -> None:
        for charge in charges:
            await self._budgets.charge(self._box, run_id, self._batch_ids, provider, charge.model or model, charge)

    async def api_failed(self, run_id: str, trouble: str) -> float | None:
        return await self._outages.api_failed(self._box, run_id, trouble)

    async def api_answered(self, run_id: str) -> None:
        await self._outages.api_answered(self._box, run_id)
