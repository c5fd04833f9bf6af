"""The keys with which E2B's SDKs reach one sandbox.

Each key stands for the API token that asked for it, and stops working when that token does.
"""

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
"""An "envd" key is for the sandbox's commands and files, and a "traffic" key is for its ports."""


def url_signature(key: str, path: str, operation: str, user: str, expiry: str) -> str:
    """Returns the signature of a file's URL, computed as E2B's SDKs do."""
    fields = [path, operation, user, key]
    if expiry:
        fields.append(expiry)
    signed = ":".join(fields).encode(errors="replace")
    return "v1_" + base64.b64encode(hashlib.sha256(signed).digest()).decode().rstrip("=")


@dataclass
class SandboxKeys:
    _store: Store
    _auth: Authenticator
    _sealer: Sealer

    def _key(self, grant: SandboxGrant, kind: KeyKind) -> str:
        return self._sealer.sign(f"{kind} {grant.box_id} {grant.token}")

    async def issue(self, who: Principal, box: Box) -> dict[KeyKind, str]:
        """Returns the caller's keys to the sandbox. The same token gets the same keys each time."""
        grant = SandboxGrant(box_id=box.id, token=who.token or "")
        await self._store.sandboxes.grant(grant)
        return {"envd": self._key(grant, "envd"), "traffic": self._key(grant, "traffic")}

    async def holder(self, sandbox: str, kind: KeyKind, key: str) -> Principal | None:
        """Returns the principal that was given this key to the named sandbox, if there is one."""
        grants = await self._store.sandboxes.grants(sandbox)
        return await self._find(grants, kind, key, lambda issued_key: issued_key)

    async def signer(self, signature: str, sign: Callable[[str], str]) -> Principal | None:
        """Returns the principal whose key `sign` turns into this signature, if there is one.

        A signed URL does not say which sandbox it is for, so every key is tried.
        """
        grants = await self._store.sandboxes.grants()
        return await self._find(grants, "envd", signature, sign)

    async def _find(
        self, grants: list[SandboxGrant], kind: KeyKind, presented: str, derive: Callable[[str], str]
    ) -> Principal | None:
        """Returns the holder of the key that `derive` turns into `presented`, limited to that key's sandbox."""
        for grant in grants:
            expected = derive(self._key(grant, kind))
            if hmac.compare_digest(expected.encode(), presented.encode(errors="replace")):
                who = await self._auth.with_digest(grant.token)
                return replace(who, scope=attach_scope(grant.box_id)) if who else None
        return None

    async def is_a_sandbox(self, name: str) -> bool:
        return await self._store.sandboxes.named(name) is not None
