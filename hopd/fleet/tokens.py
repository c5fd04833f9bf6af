"""Bearer tokens, for the HTTP door. Only their digests are kept."""

import hashlib
import secrets
from dataclasses import dataclass

from hopd.errors import NotFoundError, RefusedError, suggest
from hopd.fleet.names import check_name
from hopd.store.database import Database
from hopd.store.records import Box, Token, User

MAX_TOKENS = 200
PREFIX = "hopd_"


def digest(value: str) -> str:
    return hashlib.sha256(value.encode(errors="replace")).hexdigest()


@dataclass
class Tokens:
    database: Database

    async def of(self, user: User) -> list[Token]:
        return await self.database.select(Token, "user_id = ? ORDER BY created_at", user.id)

    async def issue(self, user: User, name: str, box: Box | None = None) -> str:
        """The value, which cannot be had again."""
        name, value = check_name(name, "token"), PREFIX + secrets.token_urlsafe(32)
        async with self.database.transaction():
            names = [token.name for token in await self.of(user)]
            if name in names or len(names) >= MAX_TOKENS:
                problem = f"there is already a token {name}" if name in names else f"you have {MAX_TOKENS} tokens"
                raise RefusedError(problem, "remove one with token rm")
            await self.database.insert(
                Token(
                    digest=digest(value),
                    user_id=user.id,
                    name=name,
                    box_id=box and box.id,
                    fingerprint=user.fingerprint,
                )
            )
        return value

    async def revoke(self, user: User, name: str) -> None:
        if not await self.database.delete(Token, "user_id = ? AND name = ?", user.id, name.lower()):
            names = [token.name for token in await self.of(user)]
            raise NotFoundError(f"there is no token {name!r}", suggest(name, names, "token ls lists them"))

    async def holder(self, value: str) -> tuple[User, Token] | None:
        token = await self.database.first(Token, "digest = ?", digest(value))
        user = token and await self.database.first(User, "id = ? AND removed_at IS NULL", token.user_id)
        if not (token and isinstance(user, User)):
            return None
        return user.model_copy(update={"fingerprint": token.fingerprint}), token
