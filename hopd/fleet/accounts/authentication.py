"""Turns a credential into a principal: an SSH key, a box's link, a token, or a browser's link, cookie or app pass.

Nothing is cached, because `hopd user` changes these records from outside the daemon.
"""

import base64
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass

from hopd.core.errors import HopdError, NextCommand, RefusedError
from hopd.fleet.accounts.api_tokens import digest
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.web_logins import COOKIE_LIFE, WebLogins
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.store.queries import Store
from hopd.store.records import NOBODY
from hopd.store.sealing import Sealer


@dataclass
class Authenticator:
    _store: Store
    _logins: WebLogins
    _sealer: Sealer
    _events: Events
    _clock: Clock

    async def with_key(self, fingerprint: str) -> Principal | None:
        user = await self._store.users.with_key(fingerprint)
        return Principal.of_user(user, fingerprint) if user else None

    async def reauthenticate(self, who: Principal) -> Principal:
        """Looks the principal up afresh, since a connection can outlast its key or its user."""
        if who.scope.parent_id:
            return await self.as_parent(who.scope.parent_id)
        current = await self.with_key(who.key or "")
        if current and current.user_id == who.user_id:
            return current
        raise RefusedError("this key no longer belongs to a user", "ask the daemon's operator")

    async def as_parent(self, box_id: str) -> Principal:
        """Returns the principal with which a box manages its children, for a login that came over that box's link."""
        box = await self._store.boxes.get(box_id)
        user = await self._store.users.get(box.user_id) if box and box.spawn else None
        if box is None or user is None or user.removed_at is not None:
            raise RefusedError(
                "this box may not have boxes of its own", "its owner can make one that may, with --spawn N"
            )
        return Principal.of_parent(user, box)

    async def valid_keys(self) -> set[tuple[str, int]]:
        """Returns the fingerprint of each key that may log in, with its user's id."""
        return await self._store.keys.holders()

    def changes(self, user_id: int | None = None, pause: float = 0) -> AsyncIterator[None]:
        """Yields at once, and then whenever a credential of that user, or of anyone, may have been revoked."""
        return self._events.follow(*Topic.credentials(user_id), pause=pause)

    async def with_token(self, value: str) -> Principal | None:
        return await self.with_digest(digest(value))

    async def with_digest(self, hashed: str) -> Principal | None:
        token = await self._store.tokens.with_digest(hashed)
        if token is None or (token.expires_at and token.expires_at <= self._clock()):
            return None
        user = await self._store.users.get(token.user_id)
        return Principal.of_token(user, token) if user else None

    async def with_link(self, link: str) -> Principal:
        """Returns whose login link this is. The link stays valid, since a chat program may fetch it for a preview."""
        if who := await self._with_login(digest(link), "link"):
            return who
        raise RefusedError("this link has been used, or has expired", NextCommand("get a new one with:", "login"))

    async def redeem_link(self, link: str) -> tuple[Principal, str]:
        """Uses up a login link. Returns its principal, and the value of the cookie that replaces the link."""
        async with self._store.transaction():
            who = await self.with_link(link)
            await self._store.logins.delete(digest(link))
            cookie = await self._logins.issue(who, "cookie")
            return who, cookie

    async def with_cookie(self, cookie: str) -> Principal | None:
        return await self._with_login(digest(cookie), "cookie")

    async def end_cookie(self, cookie: str) -> None:
        await self._store.logins.delete(digest(cookie))

    async def _with_login(self, hashed: str, kind: str) -> Principal | None:
        login = await self._store.logins.valid(hashed, kind, self._clock())
        return await self.with_key(login.fingerprint) if login else None

    def make_pass(self, cookie: str, label: str, life: float) -> str:
        """Returns a pass for the app with this label, valid for `life` seconds.

        A pass stands for a dashboard login at one app's host, where the login's cookie must never go. It is not stored.
        """
        return self._seal_pass(digest(cookie), label, life)

    def extend_pass(self, value: str, label: str) -> str:
        """Returns a new pass for the same login and app, which lasts as long as a cookie does."""
        return self._seal_pass(self._open_pass(value, label), label, COOKIE_LIFE)

    async def with_pass(self, value: str, label: str) -> Principal | None:
        return await self._with_login(self._open_pass(value, label), "cookie")

    def _seal_pass(self, hashed: str, label: str, life: float) -> str:
        sealed = self._sealer.seal(f"{hashed} {self._clock() + life}".encode(), (NOBODY, label, "pass"))
        return base64.urlsafe_b64encode(sealed).decode().rstrip("=")

    def _open_pass(self, value: str, label: str) -> str:
        """Returns the digest of the cookie that the pass stands for, or "" if the pass is invalid or has expired."""
        with suppress(HopdError, ValueError):
            sealed = base64.urlsafe_b64decode(f"{value}==")
            hashed, expires_at = self._sealer.open(sealed, (NOBODY, label, "pass")).split()
            if float(expires_at) > self._clock():
                return hashed.decode()
        return ""
