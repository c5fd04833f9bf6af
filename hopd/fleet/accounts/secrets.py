"""The stored secrets, and what a box gets to see of them."""

import hashlib
import re

from box_guest.protocol import FLEET_HOST, JAVA_AUTHORITIES, PLACEHOLDER, TRUST_ENV
from hopd.egress.policy import matches
from hopd.egress.providers import AGENT_CREDENTIALS, BOX_ENV, MODEL_CREDENTIALS, alternatives_to
from hopd.egress.providers.provider import Credential
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secret_forms import forms_to_hold_back
from hopd.store.queries import Store
from hopd.store.records import Box, RetiredSecret, Secret
from hopd.store.sealing import Sealer

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
RESERVED_VARIABLES = frozenset(("HOME", "LOGNAME", "PATH", "SHELL", "USER", "HOPBOX_RUN", *BOX_ENV))
_RETIRED_KEPT = 50


class SecretStore:
    def __init__(self, store: Store, sealer: Sealer, has_own_authorities: bool = False) -> None:
        """The last says whether the operator has added certificate authorities for boxes."""
        self._has_own_authorities = has_own_authorities
        self._store = store
        self._sealer = sealer
        # Each user's secrets are needed for every command and every line of output. Only the daemon changes them.
        self._cached: dict[int, list[Secret]] = {}
        self._redactors: dict[int, Redactor] = {}
        self._retired: dict[int, list[RetiredSecret]] = {}

    async def load(self) -> None:
        """Fails if the sealing key is the wrong one."""
        for secret in await self._store.secrets.all():
            self._open(secret)
            self._cached.setdefault(secret.user_id, []).append(secret)
        for retired in await self._store.secrets.retired():
            self._retired.setdefault(retired.user_id, []).append(retired)

    async def reload(self, user_id: int) -> None:
        """Call it in the transaction that has changed the user's secrets."""
        fresh = await self._store.secrets.of(user_id)
        values = {(secret.workspace, secret.name, self._open(secret)) for secret in fresh}
        for secret in self.of(user_id):
            if (secret.workspace, secret.name, self._open(secret)) not in values:
                await self._store.secrets.retire(secret, _RETIRED_KEPT)
        self._retired[user_id], self._cached[user_id] = await self._store.secrets.retired(user_id), fresh
        self._redactors.pop(user_id, None)

    def forget(self, user_id: int) -> None:
        for cache in (self._cached, self._retired, self._redactors):
            cache.pop(user_id, None)

    def of(self, user_id: int) -> list[Secret]:
        return self._cached.get(user_id, [])

    def in_workspace(self, user_id: int, workspace: str) -> dict[str, Secret]:
        """By name. A workspace's own secret hides the account's of the same name."""
        return {secret.name: secret for secret in self.of(user_id) if secret.workspace in ("", workspace)}

    def payer(self, user_id: int, workspace: str, names: tuple[str, ...]) -> Secret | None:
        """Which of these credentials pays. A workspace's own wins over the account's, of whichever kind."""
        found = self.in_workspace(user_id, workspace)
        candidates = [found[name] for name in AGENT_CREDENTIALS if name in names and name in found]
        return min(candidates, key=lambda secret: not secret.workspace, default=None)

    def credential(self, box: Box, names: tuple[str, ...]) -> Credential | None:
        payer = self.payer(box.user_id, box.workspace, names)
        return Credential(payer.name, self._open(payer)) if payer else None

    def agent_credentials(self, user_id: int) -> list[bytes]:
        """The values of those that are meant to stay out of boxes."""
        return [self._open(it) for it in self.of(user_id) if it.name in MODEL_CREDENTIALS and not it.in_box]

    def in_box_values(self, box: Box) -> dict[str, bytes]:
        found = self.in_workspace(box.user_id, box.workspace)
        return {name: self._open(secret) for name, secret in found.items() if secret.in_box}

    def environment(self, box: Box) -> dict[str, str]:
        """What each new command in the box is given."""
        env = TRUST_ENV | BOX_ENV
        # Java prints this variable at each start, so it is set only where a connection may need it.
        if self._has_own_authorities or any(it.hosts for it in self.in_workspace(box.user_id, box.workspace).values()):
            env["JAVA_TOOL_OPTIONS"] = f"-Djavax.net.ssl.trustStore={JAVA_AUTHORITIES}"
        for name, secret in self.in_workspace(box.user_id, box.workspace).items():
            if secret.in_box:
                env[name] = self._open(secret).decode(errors="surrogateescape")
            elif secret.hosts:
                env[name] = _placeholder(name)
            elif secret == self.payer(box.user_id, box.workspace, alternatives_to(name)):
                env[name] = PLACEHOLDER
        return env | ({"HOPD_HOST": FLEET_HOST} if box.spawn else {}) | box.env

    def _bound_to(self, box: Box, host: str) -> list[Secret]:
        """The workspace's own first."""
        found = (it for it in self.in_workspace(box.user_id, box.workspace).values() if matches(host, it.hosts))
        return sorted(found, key=lambda secret: not secret.workspace)

    def swaps(self, box: Box, host: str, *, git_only: bool = False) -> dict[bytes, bytes]:
        """The placeholders that are replaced in the box's requests to this host, and by what."""
        bound = (it for it in self._bound_to(box, host) if it.git_only == git_only)
        return {_placeholder(secret.name).encode(): self._open(secret) for secret in bound}

    def query_swaps(self, box: Box, host: str) -> dict[tuple[bytes, bytes], bytes]:
        """By a URL's parameter and the placeholder in it."""
        bound = self._bound_to(box, host)
        return {(it.query.encode(), _placeholder(it.name).encode()): self._open(it) for it in bound if it.query}

    def placeholders_by_host(self, box: Box) -> dict[str, str]:
        """For logging in to registries. Of two for one host, one that is USER:PASSWORD is taken."""
        found = (it for it in self.in_workspace(box.user_id, box.workspace).values() if not it.git_only)
        ordered = sorted(found, key=lambda secret: b":" in self._open(secret))
        return {host: _placeholder(secret.name) for secret in ordered for host in secret.hosts}

    def git_token_name(self, box: Box, host: str) -> str | None:
        """The secret that git is to offer to that host. One that is only for git needs no offering."""
        bound = self._bound_to(box, host) if host else []
        return bound[0].name if bound and not any(it.git_only for it in bound) else None

    def _known(self, user_id: int) -> list[Secret | RetiredSecret]:
        return [*self._retired.get(user_id, []), *self.of(user_id)]

    def to_hold_back(self, box: Box) -> dict[str, str]:
        """What no push from the box may hold: the forms of each value that it was given, with their secrets' names."""
        given = (it for it in self._known(box.user_id) if it.in_box and it.workspace in ("", box.workspace))
        return {form: secret.name for secret in given for form in forms_to_hold_back(self._open(secret))}

    def mask(self, user_id: int, text: str) -> str:
        return self.redactor(user_id).text(text)

    def redactor(self, user_id: int) -> Redactor:
        if user_id not in self._redactors:
            self._redactors[user_id] = Redactor((secret.name, self._open(secret)) for secret in self._known(user_id))
        return self._redactors[user_id]

    def _open(self, secret: Secret | RetiredSecret) -> bytes:
        return self._sealer.open(secret.sealed, (secret.user_id, secret.workspace, secret.name))


def _placeholder(name: str) -> str:
    """All placeholders are of one length, so that none is the start of another."""
    return f"{PLACEHOLDER}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
