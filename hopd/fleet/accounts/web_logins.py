"""Logins to the dashboard. A link works once, and becomes a cookie. Only their digests are kept."""

import secrets
from dataclasses import dataclass
from typing import Literal

from hopd.fleet.accounts.api_tokens import digest
from hopd.fleet.accounts.capped_tokens import check_not_capped
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.store.queries import Store
from hopd.store.records import WebLogin

LINK_LIFE = 10 * 60
COOKIE_LIFE = 30 * 86400
_KEPT_PER_KEY = 50


@dataclass
class WebLogins(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def issue(self, who: Principal, kind: Literal["link", "cookie"]) -> str:
        await check_not_capped(self._store, who, "log in to the dashboard")
        value = secrets.token_urlsafe(32)
        now = self._clock()
        expires_at = now + (LINK_LIFE if kind == "link" else COOKIE_LIFE)
        login = WebLogin(digest=digest(value), fingerprint=who.key or "", kind=kind, expires_at=expires_at)
        await self._store.logins.add(login, now, _KEPT_PER_KEY)
        return value

    @operation(Action.ACCOUNT)
    async def end_all(self, who: Principal) -> int:
        """Ends all of the user's logins to the dashboard, and returns how many there were."""
        return await self._store.logins.delete_all(who.user_id)
