"""Issuing and revoking bearer tokens, for the HTTP door. Only their digests are kept."""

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
PREFIX, E2B_PREFIX = "hopd_", "e2b_"


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class TokenLimits:
    workspace: str | None = None
    """With labels and no workspace, it is the default one."""
    labels: dict[str, str] = field(default_factory=dict)
    read_only: bool = False
    ttl: float | None = None


_NO_LIMITS = TokenLimits()


async def delete_expired_forever(store: Store, events: Events, clock: Clock) -> None:
    """Deleting a token also ends the requests that it has under way."""
    while True:
        changed, soonest = events.watch(Topic.rows("tokens")), await store.tokens.next_expiry()
        with anyio.move_on_after(soonest and min(soonest - clock(), LONGEST_WAIT)):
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
        """Returns the token's value, which cannot be had again. With a box, it is an `attach` token for that one."""
        # Some releases of E2B's SDKs refuse a key of any other form.
        value = E2B_PREFIX + secrets.token_hex(20) if for_e2b else PREFIX + secrets.token_urlsafe(32)
        name, workspace = check_name(name, "token"), DEFAULT_WORKSPACE if limits.labels else None
        async with self._store.transaction():
            names = [token.name for token in await self.all(who)]
            if name in names or len(names) >= MAX_TOKENS:
                problem = f"there is already a token {name}" if name in names else f"you have {MAX_TOKENS} tokens"
                raise RefusedError(problem, "remove one with token rm")
            token = Token(
                digest=digest(value),
                user_id=who.user_id,
                name=name,
                box_id=box and box.id,
                fingerprint=who.key,
                created_at=self._clock(),
                workspace=workspace if limits.workspace is None else check_name(limits.workspace, "workspace"),
                labels=limits.labels,
                read_only=limits.read_only,
                expires_at=limits.ttl and self._clock() + limits.ttl,
            )
            await self._store.tokens.add(token)
        return value

    @operation(Action.ACCOUNT)
    async def revoke(self, who: Principal, name: str) -> None:
        if not await self._store.tokens.delete(who.user_id, name.lower()):
            names = [token.name for token in await self.all(who)]
            raise NotFoundError(f"there is no token {name!r}", suggest(name, names, "token ls lists them"))
