"""Builds the parts that know who someone is and what they may have."""

from dataclasses import dataclass

from hopd.fleet.accounts.api_tokens import ApiTokens
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.authentication import Authenticator
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.sandbox_keys import SandboxKeys
from hopd.fleet.accounts.secret_service import SecretService
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.accounts.users import Users
from hopd.fleet.accounts.web_logins import WebLogins
from hopd.fleet.base.build import BaseParts
from hopd.store.sealing import Sealer


@dataclass(frozen=True, kw_only=True)
class AccountParts:
    sealer: Sealer
    secrets: SecretStore
    typed: TypedText
    quotas: Quotas
    audit: Audit
    logins: WebLogins
    auth: Authenticator
    sandbox_keys: SandboxKeys
    users: Users
    tokens: ApiTokens
    secret_service: SecretService


def build_accounts(*, base: BaseParts) -> AccountParts:
    sealer = Sealer(base.layout.sealing_key, create=True)
    secrets = SecretStore(store=base.store, sealer=sealer, has_own_authorities=base.settings.box_ca_file is not None)
    quotas = Quotas(_store=base.store, _layout=base.layout)
    audit = Audit(_store=base.store, _clock=base.clock, _mask=secrets.mask)
    logins = WebLogins(_store=base.store, _clock=base.clock)
    auth = Authenticator(_store=base.store, _logins=logins, _sealer=sealer, _events=base.events, _clock=base.clock)
    return AccountParts(
        sealer=sealer,
        secrets=secrets,
        typed=TypedText(_secrets=secrets, _sealer=sealer),
        quotas=quotas,
        audit=audit,
        logins=logins,
        auth=auth,
        sandbox_keys=SandboxKeys(_store=base.store, _auth=auth, _sealer=sealer),
        users=Users(_store=base.store, _quotas=quotas, _audit=audit, _events=base.events, _clock=base.clock),
        tokens=ApiTokens(_store=base.store, _clock=base.clock),
        secret_service=SecretService(_store=base.store, _secrets=secrets, _sealer=sealer, _clock=base.clock),
    )
