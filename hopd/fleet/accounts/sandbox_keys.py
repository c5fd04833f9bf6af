"""The keys to one sandbox that E2B's SDKs are handed. Each stands for the token that asked for it, and ends with it."""

import base64
import hashlib
import hmac
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

from hopd.fleet.accounts.authentication import Authenticator
from hopd.fleet.accounts.principal import Principal, attach_scope
from hopd.store.queries import Store
from hopd.store.records import Box, SandboxGrant
from hopd.store.sealing import Sealer

KeyKind = Literal["envd", "traffic"]
"""For commands and files, or for the sandbox's ports."""


def url_signature(key: str, path: str, operation: str, user: str, expiry: str) -> str:
    """As the SDKs sign the URL of a file."""
    signed = ":".join([path, operation, user, key, *filter(None, [expiry])]).encode(errors="replace")
    return "v1_" + base64.b64encode(hashlib.sha256(signed).digest()).decode().rstrip("=")


@dataclass
class SandboxKeys:
    _store: Store
    _auth: Authenticator
    _sealer: Sealer

    def _key(self, grant: SandboxGrant, kind: KeyKind) -> str:
        return self._sealer.sign(f"{kind} {grant.box_id} {grant.token}")

    async def issue(self, who: Principal, box: Box) -> dict[KeyKind, str]:
        """The same token gets the same keys each time."""
        await self._store.sandboxes.grant(grant := SandboxGrant(box_id=box.id, token=who.token or ""))
        return {"envd": self._key(grant, "envd"), "traffic": self._key(grant, "traffic")}

    async def holder(self, sandbox: str, kind: KeyKind, key: str) -> Principal | None:
        return await self._find(await self._store.sandboxes.grants(sandbox), kind, key, lambda it: it)

    async def signer(self, signature: str, sign: Callable[[str], str]) -> Principal | None:
        """A signed URL does not say which sandbox it is for, so each key is tried."""
        return await self._find(await self._store.sandboxes.grants(), "envd", signature, sign)

    async def _find(
        self, grants: list[SandboxGrant], kind: KeyKind, given: str, derive: Callable[[str], str]
    ) -> Principal | None:
        for grant in grants:
            if hmac.compare_digest(derive(self._key(grant, kind)).encode(), given.encode(errors="replace")):
                who = await self._auth.with_digest(grant.token)
                return who and replace(who, scope=attach_scope(grant.box_id))
        return None

    async def is_a_sandbox(self, name: str) -> bool:
        return await self._store.sandboxes.named(name) is not None
