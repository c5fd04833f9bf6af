"""One box, as the model gateway sees it."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import anyio

from box_guest.agents import SHELL, load_adapter
from hopd.api.endpoints import NO_ENDPOINT
from hopd.core.errors import NotFoundError, RefusedError
from hopd.egress.dialects.dialect import Charge, Credential, Dialect, Refusal
from hopd.egress.exchange import RequestTrace
from hopd.egress.model_requests import ModelRequest
from hopd.egress.model_servers import ModelServer
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.billing.budgets import Budgets
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.egress_policy import current_policy
from hopd.fleet.endpoints.directory import Endpoints
from hopd.fleet.runs.outages import Outages
from hopd.fleet.runs.traces import Traces
from hopd.store.endpoint_records import Endpoint
from hopd.store.queries import Store
from hopd.store.records import Box, Options


@dataclass
class BoxGatewayClient:
    _store: Store
    _budgets: Budgets
    _traces: Traces
    _outages: Outages
    _endpoints: Endpoints
    _secrets: SecretStore
    _activity: Activities
    _box: Box
    _slots: anyio.Semaphore
    """Limits how many requests the box may have under way at once."""
    _batch_ids: list[str] = field(default_factory=list)
    """The batches that the request is charged to."""
    _endpoint: Endpoint | None = None
    """The endpoint that the request goes to."""

    async def payer(self, run_id: str, dialect: Dialect) -> Credential | ModelServer | None:
        """A run has the endpoint that it began with, or none. Only a request outside any run goes by the default."""
        run = await self._store.runs.get(self._box.id, run_id) if run_id else None
        names = dialect.credentials
        options = Options()
        if run and run.agent != SHELL:
            names = tuple(name for name in names if name in load_adapter(run.agent).credentials_for(None))
            options = run.options.model_copy(update={"endpoint": run.options.endpoint or NO_ENDPOINT})
        credential = self._secrets.credential(self._box, names)
        try:
            self._endpoint = self._endpoints.for_a_run(
                self._box, options, [dialect.name], has_a_credential=credential is not None
            )
        except NotFoundError:
            raise RefusedError(f"the endpoint {options.endpoint} has been removed", "set it again") from None
        return self._endpoints.server(self._endpoint) if self._endpoint else credential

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

    async def may_spend(self, dialect: Dialect, model: str) -> bool:
        # The batches are read beforehand: the box may be removed during its request, which is paid for all the same.
        self._batch_ids = await self._budgets.batches_of(self._box)
        await self._read_tokens()
        has_price = self._endpoints.cost(self._endpoint, dialect.name, model, Charge()) is not None
        is_allowed = await self._budgets.may_spend(self._box, model, has_price=has_price)
        await self._read_tokens()  # Another caller may have started work in the box while the request waited.
        return is_allowed

    async def _read_tokens(self) -> None:
        """Reads which tokens the box's spending counts against. That changes as callers start work in it."""
        if current := await self._store.boxes.get(self._box.id):
            self._box = self._box.model_copy(update={"tokens": current.tokens})

    async def spent(self, run_id: str, dialect: Dialect, model: str, charges: list[Charge]) -> None:
        for charge in charges:
            # An endpoint may report a name of its own, such as a file's, by which no budget was checked.
            paid = model if self._endpoint else charge.model or model
            cost = self._endpoints.cost(self._endpoint, dialect.name, paid, charge)
            await self._budgets.charge(self._box, run_id, self._batch_ids, paid, charge, cost)

    async def api_failed(self, run_id: str, trouble: str) -> float | None:
        return await self._outages.api_failed(self._box, run_id, trouble)

    async def api_answered(self, run_id: str, refusal: Refusal | None) -> None:
        await self._outages.api_answered(self._box, run_id, refusal)
