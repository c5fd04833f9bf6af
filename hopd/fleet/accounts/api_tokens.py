"""Issuing and revoking bearer tokens, for the HTTP door. Only their digests are kept."""

import hashlib
import secrets
from dataclasses import dataclass

from hopd.errors import NotFoundError, RefusedError, suggest
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import check_name
from hopd.store.queries import Store
from hopd.store.records import Box, Token

MAX_TOKENS = 200
PREFIX = "hopd_"


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()


@dataclass
class ApiTokens(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[Token]:
        return await self._store.tokens.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def issue(self, who: Principal, name: str, box: Box | None = None) -> str:
        """Returns the token's value, which cannot be had again. With a box, it is an `attach` token for that one."""
        name, value = check_name(name, "token"), PREFIX + secrets.token_urlsafe(32)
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
            )
            await self._store.tokens.add(token)
        return value

    @operation(Action.ACCOUNT)
    async def revoke(self, who: Principal, name: str) -> None:
        if not await self._store.tokens.delete(who.user_id, name.lower()):
            names = [token.name for token in await self.all(who)]
            raise NotFoundError(f"there is no token {name!r}", suggest(name, names, "token ls lists them"))
