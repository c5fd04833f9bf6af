"""Secrets: storing them, and deciding what a box gets to see."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from box_guest import EXTRA_AUTHORITIES, SYSTEM_AUTHORITIES
from box_guest.text import decode
from hopd.egress.gateway import BOX_ENV, CLAUDE_CREDENTIALS, OPENAI_KEY, PLACEHOLDER, Credential
from hopd.egress.policy import matches, parse_pattern
from hopd.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.fleet.names import check_name
from hopd.fleet.redaction import Redactor, mask
from hopd.store.database import Database
from hopd.store.records import Box, Secret, User
from hopd.store.sealing import Sealer

MAX_VALUE = 64 * 1024
MAX_SECRETS = 200
# They all go into the environment of every command, which Linux limits to 2 MiB.
MAX_TOTAL = 1024 * 1024
AGENT_CREDENTIALS = (*CLAUDE_CREDENTIALS, OPENAI_KEY)

VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,127}")
RESERVED_VARIABLES = frozenset(("HOME", "LOGNAME", "PATH", "SHELL", "USER", "HOPBOX_RUN", *BOX_ENV))
_RETIRED_KEPT = 50
_MAX_HOSTS = 50
# For the tools that bring their own list of authorities.
_TRUST_ENV = {"NODE_EXTRA_CA_CERTS": EXTRA_AUTHORITIES} | dict.fromkeys(
    ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT"), SYSTEM_AUTHORITIES
)


@dataclass(frozen=True)
class Scope:
    """The secrets that apply in one workspace."""

    secrets: dict[str, Secret]

    def payer(self, names: tuple[str, ...] = CLAUDE_CREDENTIALS) -> Secret | None:
        """A workspace's own credential wins over the account's, of whichever kind."""
        candidates = [self.secrets[name] for name in AGENT_CREDENTIALS if name in names and name in self.secrets]
        return min(candidates, key=lambda secret: not secret.workspace, default=None)


def check_secret_name(name: str) -> str:
    # The name is never quoted back: it may be a value typed in the wrong place.
    if not VARIABLE_NAME.fullmatch(name):
        raise UsageError(
            "a secret's name is letters, digits and _, and does not start with a digit",
            'give the value on stdin: printf %s "$VALUE" | ssh cli@HOST secret set NAME',
        )
    if name in RESERVED_VARIABLES:
        raise UsageError(f"{name} is set by hopd in every box", "choose another name")
    if name not in AGENT_CREDENTIALS and name.upper() in AGENT_CREDENTIALS:
        raise UsageError(f"under the name {name} the credential would enter the box", f"write {name.upper()}")
    return name


def clean_value(name: str, value: bytes) -> bytes:
    if len(value) > MAX_VALUE + 2 or len(_without_newline(value)) > MAX_VALUE:
        raise UsageError("the secret is over 64 KiB", "copy large files into the box instead")
    if name in AGENT_CREDENTIALS:
        # A token has no spaces, so any that it arrives with came from the pasting.
        text = decode(value)
        token = "".join(text.split())
        if not (token.isascii() and token.isprintable()) or {'"', "'"} & set(token) or token.startswith(f"{name}="):
            raise UsageError(f"that does not look like a value for {name}", "copy just the token, without quotes")
        value = token.encode()
    else:
        value = _without_newline(value)
    if not value:
        raise UsageError(
            "the secret is empty", f'give it on stdin: printf %s "$VALUE" | ssh cli@HOST secret set {name}'
        )
    if b"\0" in value:
        raise UsageError("an environment variable cannot hold a NUL byte", "store the secret as base64")
    return value


def _without_newline(value: bytes) -> bytes:
    return value[:-2] if value.endswith(b"\r\n") else value.removesuffix(b"\n")


class Secrets:
    def __init__(self, database: Database, sealer: Sealer) -> None:
        self._db = database
        self._sealer = sealer
        # Each user's secrets are needed for every command and every line of output. Only the daemon changes them.
        self._stored: dict[int, list[Secret]] = {}
        self._redactors: dict[int, Redactor] = {}
        self._retired: dict[int, list[Secret]] = {}

    async def load(self) -> None:
        """Fails if the sealing key is the wrong one."""
        for secret in await self._db.select(Secret, "1 ORDER BY workspace, name"):
            self._open(secret)
            self._stored.setdefault(secret.user_id, []).append(secret)

    def of(self, user_id: int) -> list[Secret]:
        return self._stored.get(user_id, [])

    async def set(
        self, user: User, name: str, value: bytes, *, workspace: str | None, in_box: bool, hosts: Sequence[str] = ()
    ) -> tuple[Secret, int]:
        """Returns the record, and the length of the value as stored."""
        place = (user.id, _scope_name(workspace), check_secret_name(name))
        value = clean_value(name, value)
        patterns = _checked_hosts(hosts, value)
        others = [secret for secret in self.of(user.id) if (user.id, secret.workspace, secret.name) != place]
        if len(others) >= MAX_SECRETS or sum(len(secret.sealed) for secret in others) + len(value) > MAX_TOTAL:
            raise RefusedError(f"a user may have {MAX_SECRETS} secrets, of 1 MiB in all", "remove one with secret rm")
        secret = Secret(
            user_id=user.id,
            workspace=place[1],
            name=name,
            sealed=self._sealer.seal(value, place),
            in_box=in_box or not (patterns or name in AGENT_CREDENTIALS),
            hosts=patterns,
        )
        async with self._db.transaction():
            await self._db.insert(secret, replace=True)
            await self._refresh(user.id)
        return secret, len(value)

    async def remove(self, user: User, name: str, *, workspace: str | None) -> None:
        scope = _scope_name(workspace)
        async with self._db.transaction():
            if await self._db.delete(Secret, "user_id = ? AND workspace = ? AND name = ?", user.id, scope, name):
                return await self._refresh(user.id)
        elsewhere = [secret.workspace for secret in self.of(user.id) if secret.name == name]
        hint = suggest(name, [secret.name for secret in self.of(user.id)], "secret ls lists them")
        if elsewhere:
            hint = f"add -w {elsewhere[0]}" if elsewhere[0] else "leave out -w"
        raise NotFoundError(f"{f'the workspace {scope}' if scope else 'the account'} has no secret {name!r}", hint)

    async def _refresh(self, user_id: int) -> None:
        fresh = await self._db.select(Secret, "user_id = ? ORDER BY workspace, name", user_id)
        # A running command still holds the old value, and may yet print it.
        retired = self._retired.get(user_id, []) + [secret for secret in self.of(user_id) if secret not in fresh]
        self._retired[user_id], self._stored[user_id] = retired[-_RETIRED_KEPT:], fresh
        self._redactors.pop(user_id, None)

    def forget(self, user_id: int) -> None:
        for cache in (self._stored, self._retired, self._redactors):
            cache.pop(user_id, None)

    def scope(self, user_id: int, workspace: str) -> Scope:
        return Scope({secret.name: secret for secret in self.of(user_id) if secret.workspace in ("", workspace)})

    def credential(self, user_id: int, workspace: str, names: tuple[str, ...]) -> Credential | None:
        payer = self.scope(user_id, workspace).payer(names)
        return Credential(payer.name, self._open(payer)) if payer else None

    def environment(self, box: Box) -> dict[str, str]:
        """What each new command in the box is given."""
        scope = self.scope(box.user_id, box.workspace)
        env = _TRUST_ENV | BOX_ENV
        for name, secret in scope.secrets.items():
            if secret.in_box:
                env[name] = self._open(secret).decode(errors="surrogateescape")
            elif secret.hosts:
                env[name] = _placeholder(name)
            elif name not in CLAUDE_CREDENTIALS or secret == scope.payer():
                env[name] = PLACEHOLDER
        return env | box.env

    def swaps(self, user_id: int, workspace: str, host: str) -> dict[bytes, bytes]:
        """The placeholders that requests to this host have replaced, and by what."""
        bound = (secret for secret in self.scope(user_id, workspace).secrets.values() if matches(host, secret.hosts))
        return {_placeholder(secret.name).encode(): self._open(secret) for secret in bound}

    def unmask(self, box: Box, text: str) -> str:
        """For text on its way back into a box: the values that it has anyway are put back."""
        for name, secret in self.scope(box.user_id, box.workspace).secrets.items():
            if secret.in_box and mask(name) in text:
                text = text.replace(mask(name), self._open(secret).decode(errors="replace"))
        return text

    def redactor(self, user_id: int) -> Redactor:
        if user_id not in self._redactors:
            known = [*self._retired.get(user_id, []), *self.of(user_id)]
            self._redactors[user_id] = Redactor((secret.name, self._open(secret)) for secret in known)
        return self._redactors[user_id]

    def _open(self, secret: Secret) -> bytes:
        return self._sealer.open(secret.sealed, (secret.user_id, secret.workspace, secret.name))


def _placeholder(name: str) -> str:
    """All are of one length, so that none is the start of another."""
    return f"{PLACEHOLDER}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _checked_hosts(hosts: Sequence[str], value: bytes) -> list[str]:
    patterns = sorted({parse_pattern(host) for entry in hosts for host in entry.replace(",", " ").split() or [entry]})
    if len(patterns) > _MAX_HOSTS:
        raise UsageError(f"a secret may have {_MAX_HOSTS} hosts", "cover more with a wildcard, as in *.example.org")
    if patterns and (re.search(rb"[\x00-\x1f\x7f]", value) or value != value.strip()):
        raise UsageError("this value cannot go in a request's header", "remove its line breaks and outer spaces")
    return patterns


def _scope_name(workspace: str | None) -> str:
    return "" if workspace is None else check_name(workspace, "workspace")
