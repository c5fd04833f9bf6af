"""Logins to the dashboard. A link works once, and becomes a cookie. Only their digests are kept."""

import base64
import secrets
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from hopd.errors import HopdError, RefusedError
from hopd.fleet.tokens import digest
from hopd.fleet.users import Users
from hopd.store.database import Database
from hopd.store.records import NOBODY, User, WebLogin
from hopd.store.sealing import Sealer

LINK_LIFE = 10 * 60
COOKIE_LIFE = 30 * 86400
_KEPT_PER_KEY = 50
_VALID = "digest = ? AND kind = ? AND expires_at > ?"
_THEIRS = "fingerprint IN (SELECT fingerprint FROM keys WHERE user_id = ?)"


@dataclass
class Logins:
    database: Database
    users: Users
    sealer: Sealer

    async def new_link(self, user: User) -> str:
        return await self._issue(user.fingerprint or "", "link", LINK_LIFE)

    async def _issue(self, fingerprint: str, kind: Literal["link", "cookie"], life: float) -> str:
        value, now = secrets.token_urlsafe(32), time.time()
        old = "SELECT digest FROM logins WHERE fingerprint = ? AND kind = ? ORDER BY expires_at DESC LIMIT -1 OFFSET ?"
        async with self.database.transaction():
            await self.database.insert(
                WebLogin(digest=digest(value), fingerprint=fingerprint, kind=kind, expires_at=now + life)
            )
            await self.database.delete(
                WebLogin, f"expires_at <= ? OR digest IN ({old})", now, fingerprint, kind, _KEPT_PER_KEY
            )
        return value

    async def invited(self, link: str) -> User:
        """Looking does not use the link up."""
        if user := await self._user(digest(link), "link"):
            return user
        raise RefusedError("this link has been used, or has expired", "get a new one with: ssh cli@HOST login")

    async def redeem(self, link: str) -> tuple[User, str]:
        """Returns the cookie's value too."""
        async with self.database.transaction():
            user = await self.invited(link)
            await self.database.delete(WebLogin, "digest = ?", digest(link))
            return user, await self._issue(user.fingerprint or "", "cookie", COOKIE_LIFE)

    async def holder(self, cookie: str) -> User | None:
        return await self._user(digest(cookie), "cookie")

    async def _user(self, hashed: str, kind: str) -> User | None:
        login = await self.database.first(WebLogin, _VALID, hashed, kind, time.time())
        return await self.users.with_key(login.fingerprint) if login else None

    async def end(self, cookie: str) -> None:
        await self.database.delete(WebLogin, "digest = ?", digest(cookie))

    async def end_all(self, user: User) -> int:
        return await self.database.delete(WebLogin, _THEIRS, user.id)

    def make_pass(self, cookie: str, label: str, life: float) -> str:
        """Stands for a login at one app's host, where the login's own cookie must never go. Nothing is stored."""
        return self._seal(digest(cookie), label, life)

    def extend_pass(self, value: str, label: str) -> str:
        return self._seal(self._open(value, label), label, COOKIE_LIFE)

    async def pass_holder(self, value: str, label: str) -> User | None:
        return await self._user(self._open(value, label), "cookie")

    def _seal(self, hashed: str, label: str, life: float) -> str:
        sealed = self.sealer.seal(f"{hashed} {time.time() + life}".encode(), (NOBODY, label, "pass"))
        return base64.urlsafe_b64encode(sealed).decode().rstrip("=")

    def _open(self, value: str, label: str) -> str:
        with suppress(HopdError, ValueError):
            hashed, end = self.sealer.open(base64.urlsafe_b64decode(f"{value}=="), (NOBODY, label, "pass")).split()
            if float(end) > time.time():
                return hashed.decode()
        return ""
