"""The stored secrets, and what a box gets to see of them."""

import hashlib
import re

from box_guest.protocol import FLEET_HOST, JAVA_AUTHORITIES, PLACEHOLDER, TRUST_ENV
from hopd.egress.dialects import AGENT_CREDENTIALS, BOX_ENV, MODEL_CREDENTIALS, alternatives_to
from hopd.egress.dialects.dialect import Credential
from hopd.egress.policy import matches
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secret_forms import forms_to_hold_back
from hopd.store.queries import Store
from hopd.store.records import FORGE_TOKEN_PREFIX, Box, RetiredSecret, Secret, forge_address
from hopd.store.sealing import Sealer

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
RESERVED_VARIABLES = frozenset(("HOME", "LOGNAME", "PATH", "SHELL", "USER", "HOPBOX_RUN", *BOX_ENV))
_RETIRED_KEPT = 50


class SecretStore:
    def __init__(self, store: Store, sealer: Sealer, has_own_authorities: bool = False) -> None:
        """`has_own_authorities` says whether the operator has added certificate authorities for boxes."""
        self._has_own_authorities = has_own_authorities
        self._store = store
        self._sealer = sealer
        # Secrets are cached because every command and every line of output needs them. Only the daemon changes them.
        self._cached: dict[int, list[Secret]] = {}
        self._redactors: dict[int, Redactor] = {}
        self._retired: dict[int, list[RetiredSecret]] = {}

    async def load(self) -> None:
        """Reads every user's secrets into the cache. Fails if the sealing key is the wrong one."""
        for secret in await self._store.secrets.all():
            self._open(secret)
            self._cached.setdefault(secret.user_id, []).append(secret)
        for retired in await self._store.secrets.retired():
            self._retired.setdefault(retired.user_id, []).append(retired)

    async def reload(self, user_id: int) -> None:
        """Reads the user's secrets again. Values that were replaced or removed are retired, so that they stay masked.

        Call this in the transaction that has changed the user's secrets.
        """
        fresh = await self._store.secrets.of(user_id)
        values = {(secret.workspace, secret.name, self._open(secret)) for secret in fresh}
        for secret in self._cached.get(user_id, []):
            if (secret.workspace, secret.name, self._open(secret)) not in values:
                await self._store.secrets.retire(secret, _RETIRED_KEPT)
        self._retired[user_id] = await self._store.secrets.retired(user_id)
        self._cached[user_id] = fresh
        self._redactors.pop(user_id, None)

    def forget(self, user_id: int) -> None:
        for cache in (self._cached, self._retired, self._redactors):
            cache.pop(user_id, None)

    def of(self, user_id: int) -> list[Secret]:
        """Returns the secrets that the user has set by name, which leaves out those of their forges and endpoints."""
        return [secret for secret in self._cached.get(user_id, []) if secret.is_set_by_name]

    def for_the_daemon(self, user_id: int, workspace: str, name: str) -> str:
        """Returns a forge's token or an endpoint's key, for the daemon's own calls."""
        tokens = {(token.workspace, token.name): token for token in self._cached[user_id]}
        return self._open(tokens[workspace, name]).decode()

    def _forge_tokens(self, box: Box) -> dict[str, Secret]:
        """Returns the tokens of the box's forges, by name. Its workspace's own hides the account's for that forge."""
        stored = self._cached.get(box.user_id, [])
        return {
            token.name: token for token in stored if token.is_forge_token and token.workspace in ("", box.workspace)
        }

    def in_workspace(self, user_id: int, workspace: str) -> dict[str, Secret]:
        """Returns the secrets that apply in a workspace, by name. Its own secret hides the account's of that name."""
        return {secret.name: secret for secret in self.of(user_id) if secret.workspace in ("", workspace)}

    def payer(self, user_id: int, workspace: str, names: tuple[str, ...]) -> Secret | None:
        """Returns which of the named credentials pays for runs. Any of the workspace's own wins over the account's."""
        secrets = self.in_workspace(user_id, workspace)
        candidates = [secrets[name] for name in AGENT_CREDENTIALS if name in names and name in secrets]
        return min(candidates, key=_is_account_wide, default=None)

    def credential(self, box: Box, names: tuple[str, ...]) -> Credential | None:
        payer = self.payer(box.user_id, box.workspace, names)
        return Credential(payer.name, self._open(payer)) if payer else None

    def agent_credentials(self, user_id: int) -> list[bytes]:
        """Returns the values of the user's model credentials that are meant to stay out of boxes."""
        return [
            self._open(secret) for secret in self.of(user_id) if secret.name in MODEL_CREDENTIALS and not secret.in_box
        ]

    def in_box_values(self, box: Box) -> dict[str, bytes]:
        """Returns the values of the secrets that enter the box, by name."""
        secrets = self.in_workspace(box.user_id, box.workspace)
        return {name: self._open(secret) for name, secret in secrets.items() if secret.in_box}

    def environment(self, box: Box) -> dict[str, str]:
        """Returns the environment variables that each new command in the box is given."""
        secrets = self.in_workspace(box.user_id, box.workspace)
        env = TRUST_ENV | BOX_ENV
        # Java prints this variable at each start, so it is set only where a connection may need it.
        if self._has_own_authorities or self._forge_tokens(box) or any(secret.hosts for secret in secrets.values()):
            env["JAVA_TOOL_OPTIONS"] = f"-Djavax.net.ssl.trustStore={JAVA_AUTHORITIES}"
        for name, secret in secrets.items():
            if secret.in_box:
                env[name] = self._open(secret).decode(errors="surrogateescape")
            elif secret.hosts:
                env[name] = _placeholder(name)
            elif secret == self.payer(box.user_id, box.workspace, alternatives_to(name)):
                env[name] = PLACEHOLDER
        if box.spawn:
            env["HOPD_HOST"] = FLEET_HOST
        return env | box.env

    def _bound_to(self, box: Box, host: str) -> list[Secret]:
        """Returns the box's secrets whose host patterns match `host`, with the workspace's own first."""
        secrets = self.in_workspace(box.user_id, box.workspace).values()
        return sorted((secret for secret in secrets if matches(host, secret.hosts)), key=_is_account_wide)

    def swaps(self, box: Box, host: str, *, git_only: bool = False, port: int = 443) -> dict[bytes, bytes]:
        """Returns the placeholders to replace in the box's requests to this host, each with its secret's value."""
        bound = [secret for secret in self._bound_to(box, host) if secret.git_only == git_only]
        # A forge's token serves as a --git-only secret for the forge's own port. The first in the list is used, so a
        # secret that the user has set for git wins over it, unless only the forge is the workspace's own.
        if git_only and (token := self._forge_tokens(box).get(FORGE_TOKEN_PREFIX + forge_address(host, port))):
            bound = sorted([*bound, token], key=_is_account_wide)
        return {_placeholder(secret.name).encode(): self._open(secret) for secret in bound}

    def is_a_forges(self, box: Box, placeholder: bytes) -> bool:
        """Returns whether the placeholder stands for a token of `forge set`, and not for a --git-only secret."""
        return any(_placeholder(name).encode() == placeholder for name in self._forge_tokens(box))

    def query_swaps(self, box: Box, host: str) -> dict[tuple[bytes, bytes], bytes]:
        """Returns the values to put into the query strings of URLs at this host, by parameter name and placeholder."""
        return {
            (secret.query.encode(), _placeholder(secret.name).encode()): self._open(secret)
            for secret in self._bound_to(box, host)
            if secret.query
        }

    def placeholders_by_host(self, box: Box) -> dict[str, str]:
        """Returns a placeholder for each host pattern, for logging in to registries.

        If two secrets have the same pattern, one of the form USER:PASSWORD is preferred.
        """
        secrets = self.in_workspace(box.user_id, box.workspace).values()
        usable = [secret for secret in secrets if not secret.git_only]
        usable.sort(key=lambda secret: b":" in self._open(secret))  # The preferred ones go last, to replace the others.
        return {host: _placeholder(secret.name) for secret in usable for host in secret.hosts}

    def git_token_name(self, box: Box, host: str) -> str | None:
        """Returns the name of the secret that git should offer to this host, if any.

        Returns None if the host has a --git-only secret, because that one does not need to be offered.
        """
        bound = self._bound_to(box, host) if host else []
        if not bound or any(secret.git_only for secret in bound):
            return None
        return bound[0].name

    def _known(self, user_id: int) -> list[Secret | RetiredSecret]:
        return [*self._retired.get(user_id, []), *self._cached.get(user_id, [])]

    def to_hold_back(self, box: Box) -> dict[str, str]:
        """Returns the strings that no push from the box may contain, each with the name of its secret.

        These are the forms of every value that the box was given, including retired ones.
        """
        given_to_box = (
            secret for secret in self._known(box.user_id) if secret.in_box and secret.workspace in ("", box.workspace)
        )
        return {form: secret.name for secret in given_to_box for form in forms_to_hold_back(self._open(secret))}

    def mask(self, user_id: int, text: str) -> str:
        return self.redactor(user_id).text(text)

    def redactor(self, user_id: int) -> Redactor:
        if user_id not in self._redactors:
            self._redactors[user_id] = Redactor((secret.name, self._open(secret)) for secret in self._known(user_id))
        return self._redactors[user_id]

    def _open(self, secret: Secret | RetiredSecret) -> bytes:
        return self._sealer.open(secret.sealed, (secret.user_id, secret.workspace, secret.name))


def _is_account_wide(secret: Secret) -> bool:
    return not secret.workspace


def _placeholder(name: str) -> str:
    """Returns what a box sees in place of a secret that is bound to hosts.

    All placeholders are of one length, so that none is the start of another.
    """
    return f"{PLACEHOLDER}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"
