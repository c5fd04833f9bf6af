"""Setting, listing and removing forges. No operation returns a token."""

import re
from dataclasses import dataclass

import anyio

from box_guest.protocol.text import decode
from hopd.api.forges import MAX_TOKEN, ForgeKind
from hopd.core.errors import NotFoundError, RefusedError, UnavailableError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secret_forms import SHORTEST
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import check_name
from hopd.fleet.forges.addresses import Address, api_of, kind_of
from hopd.fleet.forges.clients import ForgeClients
from hopd.forges.connecting import Connect
from hopd.forges.errors import ForgeError, ForgeNotFoundError, ForgeSlowError
from hopd.store.forge_records import StoredForge
from hopd.store.queries import Store
from hopd.store.records import FORGE_TOKEN_PREFIX, Secret
from hopd.store.sealing import Sealer

MAX_FORGES = 50
_TRIAL_TIMEOUT = 15


@dataclass
class ForgeService(Operations):
    _store: Store
    _secrets: SecretStore
    _sealer: Sealer
    _clients: ForgeClients
    _connect: Connect
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[StoredForge]:
        return await self._store.forges.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def set(
        self,
        who: Principal,
        host: str,
        pasted: bytes,
        *,
        kind: ForgeKind | None,
        api: str | None,
        workspace: str | None,
    ) -> StoredForge:
        """Tries a token and stores it. One that is refused replaces nothing, but a forge may be down meanwhile.

        A forge that is set again keeps its kind and its API's URL, unless others are given.
        """
        address = Address.parse(host)
        workspace = _workspace_name(workspace)
        token = _token_in(pasted)
        earlier = await self._store.forges.get(who.user_id, workspace, str(address))
        if earlier and kind in (None, earlier.kind):
            kind = earlier.kind
            api = earlier.api if api is None else api
        kind = kind_of(address, kind)
        untried = StoredForge(
            user_id=who.user_id,
            workspace=workspace,
            host=str(address),
            kind=kind,
            api=api_of(address, kind, api),
            secret_name=f"{FORGE_TOKEN_PREFIX}{address}",
        )
        forge = await self._tried(untried, token)
        secret = Secret(
            user_id=who.user_id,
            workspace=workspace,
            name=forge.secret_name,
            sealed=self._sealer.seal(token.encode(), (who.user_id, workspace, forge.secret_name)),
            in_box=False,
            hosts=[address.host],
            git_only=True,
            updated_at=self._clock(),
        )
        async with self._store.transaction():
            stored = await self._store.forges.of(who.user_id)
            others = [other for other in stored if (other.workspace, other.host) != (workspace, forge.host)]
            if len(others) >= MAX_FORGES:
                raise RefusedError(f"a user may have {MAX_FORGES} forges", "remove one with forge rm")
            await self._store.secrets.put(secret)
            await self._store.forges.put(forge)
            await self._secrets.reload(who.user_id)
        await self._clients.drop_unused(who.user_id)
        return forge

    async def _tried(self, forge: StoredForge, token: str) -> StoredForge:
        """Returns the forge with its token's account, or else with the passing failure that kept it from saying."""
        failure: ForgeError = ForgeSlowError(f"{forge.host} did not answer within {_TRIAL_TIMEOUT} seconds")
        try:
            with anyio.move_on_after(_TRIAL_TIMEOUT):
                account = await self._connect(forge.kind, forge.api, token).account()
                return forge.model_copy(update={"account": account.login})
        except ForgeNotFoundError:
            raise UsageError(f"there is no API of {forge.kind} at {forge.api}", "check --kind, or give --api") from None
        except ForgeError as error:
            if not isinstance(error, UnavailableError):
                raise
            failure = error
        return forge.model_copy(update={"last_failure": self._clients.failure_from(forge.user_id, failure)})

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, host: str, *, workspace: str | None) -> StoredForge:
        host = str(Address.parse(host))
        workspace = _workspace_name(workspace)
        async with self._store.transaction():
            forge = await self._store.forges.get(who.user_id, workspace, host)
            if forge:
                await self._store.secrets.delete(who.user_id, workspace, forge.secret_name)
                await self._secrets.reload(who.user_id)
        if forge:
            await self._clients.drop_unused(who.user_id)
            return forge
        hint = "forge ls lists them"
        if elsewhere := [other.workspace for other in await self._store.forges.of(who.user_id) if other.host == host]:
            hint = f"add -w {elsewhere[0]}" if elsewhere[0] else "leave out -w"
        owner = f"the workspace {workspace}" if workspace else "the account"
        raise NotFoundError(f"{owner} has no such forge", hint)


def _token_in(pasted: bytes) -> str:
    token = decode(pasted).strip()
    if len(pasted) > MAX_TOKEN or len(token) < SHORTEST or not re.fullmatch(r"[\w.~+/=-]+", token, re.ASCII):
        raise UsageError(
            f"a forge's token is one word, of {SHORTEST} to {MAX_TOKEN} characters",
            'give it alone on stdin: printf %s "$TOKEN" | ssh cli@HOST forge set FORGE',
            field="token",
        )
    return token


def _workspace_name(workspace: str | None) -> str:
    """Returns the workspace as it is stored, where "" stands for the whole account."""
    return "" if workspace is None else check_name(workspace, "workspace")
