"""Builds the parts that know users' endpoints, and models' prices."""

from dataclasses import dataclass

import httpx2

from hopd.egress.webhooks import WebhookSender
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.endpoints.directory import Endpoints
from hopd.fleet.endpoints.prices import Prices
from hopd.fleet.endpoints.service import EndpointService


@dataclass(frozen=True, kw_only=True)
class EndpointParts:
    directory: Endpoints
    service: EndpointService


def build_endpoints(
    *, base: BaseParts, accounts: AccountParts, guards: WebhookSender, transport: httpx2.AsyncBaseTransport
) -> EndpointParts:
    directory = Endpoints(_store=base.store, _secrets=accounts.secrets, _prices=Prices(base.settings.prices_file))
    service = EndpointService(
        _store=base.store,
        _endpoints=directory,
        _secrets=accounts.secrets,
        _sealer=accounts.sealer,
        _guards=guards,
        _transport=transport,
        _clock=base.clock,
    )
    return EndpointParts(directory=directory, service=service)
