"""Builds the parts that know users' forges."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.forges.clients import ForgeClients
from hopd.fleet.forges.service import ForgeService
from hopd.forges.connecting import Connect


@dataclass(frozen=True, kw_only=True)
class ForgeParts:
    clients: ForgeClients
    service: ForgeService


def build_forges(*, base: BaseParts, accounts: AccountParts, connect: Connect) -> ForgeParts:
    clients = ForgeClients(_store=base.store, _secrets=accounts.secrets, _connect=connect, _clock=base.clock)
    service = ForgeService(
        _store=base.store,
        _secrets=accounts.secrets,
        _sealer=accounts.sealer,
        _clients=clients,
        _connect=connect,
        _clock=base.clock,
    )
    return ForgeParts(clients=clients, service=service)
