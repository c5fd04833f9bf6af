"""Finds the endpoint that a name means, and the one that a run uses. It keeps them all in memory."""

from collections.abc import Collection
from dataclasses import dataclass

from hopd.api.endpoints import NO_ENDPOINT
from hopd.core.errors import NotFoundError, RefusedError, suggest
from hopd.egress.dialects.dialect import Charge
from hopd.egress.model_servers import ModelServer
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.endpoints.prices import Prices
from hopd.store.endpoint_records import Endpoint
from hopd.store.queries import Store
from hopd.store.records import Box, EndpointScope, Options


@dataclass
class Endpoints:
    _store: Store
    _secrets: SecretStore
    _prices: Prices

    def __post_init__(self) -> None:
        self._all: list[Endpoint] = []

    async def load(self) -> None:
        self.replace_all(await self._store.endpoints.all())

    def replace_all(self, endpoints: list[Endpoint]) -> None:
        self._all = endpoints

    def forget(self, user_id: int) -> None:
        self._all = [endpoint for endpoint in self._all if endpoint.user_id != user_id]

    def of(self, user_id: int) -> list[Endpoint]:
        """Returns the user's own endpoints, and the shared ones."""
        return [endpoint for endpoint in self._all if endpoint.user_id == user_id or endpoint.is_shared]

    def _in_workspace(self, user_id: int, workspace: str, scope: EndpointScope | None = None) -> dict[str, Endpoint]:
        """Returns the endpoints by name, nearest first: the workspace's, the account's, and then the shared ones."""
        visible = [endpoint for endpoint in self.of(user_id) if endpoint.workspace in ("", workspace)]
        by_name: dict[str, Endpoint] = {}
        for endpoint in sorted(visible, key=lambda endpoint: (endpoint.is_shared, not endpoint.workspace)):
            if scope in (None, endpoint.scope_for(user_id)):
                by_name.setdefault(endpoint.name, endpoint)
        return by_name

    def named(self, user_id: int, workspace: str, name: str, scope: EndpointScope | None = None) -> Endpoint:
        endpoints = self._in_workspace(user_id, workspace, scope)
        if scope and name not in endpoints:
            hint = "set it again, or choose another with --endpoint"
            raise NotFoundError(
                f"the endpoint {name}, which the work began on, has been removed", hint, field="endpoint"
            )
        if name.lower() not in endpoints:
            hint = suggest(name, endpoints, "endpoint ls lists them, and endpoint set stores one")
            raise NotFoundError(f"there is no endpoint {name[:60]!r}", hint, field="endpoint")
        return endpoints[name.lower()]

    def for_a_run(
        self, box: Box, options: Options, apis: Collection[str], *, has_a_credential: bool
    ) -> Endpoint | None:
        """Returns the named endpoint, or else the default for one of these APIs. None means the model's maker.

        A shared default is only for those who have no credential of their own.
        """
        if options.endpoint == NO_ENDPOINT:
            return None
        if options.endpoint:
            endpoint = self.named(box.user_id, box.workspace, options.endpoint, options.endpoint_scope)
            if endpoint.api not in apis:
                problem = f"the endpoint {endpoint.name} has the API {endpoint.api}, and this needs {' or '.join(apis)}"
                raise RefusedError(problem, "choose another endpoint, or another agent", field="endpoint")
            return endpoint
        for endpoint in self._in_workspace(box.user_id, box.workspace).values():
            gives_way = has_a_credential and endpoint.user_id != box.user_id
            if endpoint.is_default and endpoint.api in apis and not gives_way:
                return endpoint
        return None

    def server(self, endpoint: Endpoint) -> ModelServer:
        key = ""
        if endpoint.has_key:
            key = self._secrets.for_the_daemon(endpoint.user_id, endpoint.workspace, endpoint.secret_name)
        return ModelServer(endpoint.name, endpoint.url, endpoint.api, endpoint.auth, key.encode())

    def cost(self, endpoint: Endpoint | None, maker: str, model: str, charge: Charge) -> float | None:
        """Returns the cost of the charge in US dollars, or None if the model's price is not known."""
        if endpoint and endpoint.is_free:
            return 0
        is_on_openrouter = endpoint is not None and endpoint.url.startswith("https://openrouter.ai/")
        return self._prices.cost(maker, model, charge, is_on_openrouter=is_on_openrouter)

    def has_price(self, endpoint: Endpoint, model: str) -> bool:
        return self.cost(endpoint, endpoint.api, model, Charge()) is not None
