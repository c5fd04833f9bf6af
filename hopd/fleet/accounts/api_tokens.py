"""Issuing and revoking bearer tokens, with which callers log in over HTTP. Only their digests are kept."""

import hashlib
import secrets
from dataclasses import dataclass, field

import anyio

from hopd.core.errors import NotFoundError, RefusedError, suggest
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import LONGEST_WAIT, Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import DEFAULT_WORKSPACE, check_name
from hopd.store.queries import Store
from hopd.store.records import Box, Token

MAX_TOKENS = 200
"""The most tokens that one user may have."""
PREFIX = "hopd_"
E2B_PREFIX = "e2b_"


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class TokenLimits:
    """What narrows a token. One with any of these limits cannot manage the account either."""

    workspace: str | None = None
    """The workspace that the token is limited to. With labels and no workspace, the default workspace applies."""
    labels: dict[str, str] = field(default_factory=dict)
    """The token reaches only the boxes that have these labels, and the boxes that it makes get them."""
    read_only: bool = False
    ttl: float | None = None
    """The seconds until the token expires, or None if it never does."""


_NO_LIMITS = TokenLimits()


def _workspace_of(limits: TokenLimits) -> str | None:
    if limits.workspace is not None:
        return check_name(limits.workspace, "workspace")
    return DEFAULT_WORKSPACE if limits.labels else None


async def delete_expired_forever(store: Store, events: Events, clock: Clock) -> None:
    """Deletes each token when it expires, and never returns.

    An expired token is refused anyway, but deleting it also ends the requests that are under way with it.
    """
    while True:
        changed = events.watch(Topic.rows("tokens"))
        soonest = await store.tokens.next_expiry()
        timeout = None if soonest is None else min(soonest - clock(), LONGEST_WAIT)
        with anyio.move_on_after(timeout):
            await changed.wait()
        if soonest and soonest <= clock():
            await store.tokens.delete_expired(clock())


@dataclass
class ApiTokens(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[Token]:
        return await self._store.tokens.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def issue(
        self,
        who: Principal,
        name: str,
        box: Box | None = None,
        limits: TokenLimits = _NO_LIMITS,
        *,
        for_e2b: bool = False,
    ) -> str:
        """Makes a token, and returns its value, which cannot be read again.

        With `box`, the token is one for the `attach` command: it can only run commands in that box and open its exposed
        ports. With `for_e2b`, the value has the form of an E2B API key.
        """
        # Some releases of E2B's SDKs refuse a key of any other form.
        value = E2B_PREFIX + secrets.token_hex(20) if for_e2b else PREFIX + secrets.token_urlsafe(32)
        name = check_name(name, "token")
        async with self._store.transaction():
            names = [token.name for token in await self.all(who)]
            if name in names:
                raise RefusedError(f"there is already a token {name}", "remove one with token rm")
            if len(names) >= MAX_TOKENS:
                raise RefusedError(f"you have {MAX_TOKENS} tokens", "remove one with token rm")
            token = Token(
                digest=digest(value),
                user_id=who.user_id,
                name=name,
                box_id=box.id if box else None,
                fingerprint=who.key,  # Removing the caller's SSH key removes this token too.
                created_at=self._clock(),
                workspace=_workspace_of(limits),
                labels=limits.labels,
                read_only=limits.read_only,
                expires_at=self._clock() + limits.ttl if limits.ttl else None,
                # If the caller is itself a token, the spending caps that cover it cover the new token too.
                made_by=await self._store.tokens.names_in_use(who.user_id, who.tokens),
            )
            await self._store.tokens.add(token)
        return value

    @operation(Action.ACCOUNT)
    async def revoke(self, who: Principal, name: str) -> None:
        if not await self._store.tokens.delete(who.user_id, name.lower()):
            names = [token.name for token in await self.all(who)]
            raise NotFoundError(f"there is no token {name!r}", suggest(name, names, "token ls lists them"))
