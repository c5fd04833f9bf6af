"""Setting, listing and removing secrets. No operation returns a value."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hopd.core.errors import NotFoundError, RefusedError, UsageError, suggest
from hopd.egress.dialects import MODEL_CREDENTIALS, alternatives_to
from hopd.egress.policy import parse_pattern
from hopd.fleet.accounts.pasted_secrets import clean_value, warnings_for
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secret_forms import SHORTEST
from hopd.fleet.accounts.secrets import RESERVED_VARIABLES, VARIABLE_NAME, SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import check_name
from hopd.store.queries import Store
from hopd.store.records import Secret
from hopd.store.sealing import Sealer

MAX_SECRETS = 200
# All of a user's secrets go into the environment of every command, which Linux limits to 2 MiB.
MAX_TOTAL = 1024 * 1024
_MAX_HOSTS = 50
_QUERY_PARAMETER = re.compile(r"[\w.~\[\]-]{1,64}", re.ASCII)


@dataclass(frozen=True)
class SecretInfo:
    secret: Secret
    payer: str | None
    """The name of the credential that pays for runs in the secret's workspace.

    This is set only if the secret is one of several kinds of credential that the same dialect takes.
    """


@dataclass
class SecretService(Operations):
    _store: Store
    _secrets: SecretStore
    _sealer: Sealer
    _clock: Clock

    @operation(Action.ACCOUNT)
    def all(self, who: Principal) -> list[SecretInfo]:
        return [self._describe(secret) for secret in self._secrets.of(who.user_id)]

    def _describe(self, secret: Secret) -> SecretInfo:
        names = alternatives_to(secret.name)
        payer = self._secrets.payer(secret.user_id, secret.workspace, names) if len(names) > 1 else None
        return SecretInfo(secret, payer.name if payer else None)

    @operation(Action.ACCOUNT)
    async def set(
        self,
        who: Principal,
        name: str,
        value: bytes,
        *,
        workspace: str | None,
        in_box: bool,
        hosts: Sequence[str] = (),
        git_only: bool = False,
        query: str | None = None,
    ) -> tuple[SecretInfo, list[str]]:
        """Stores a secret, replacing any of that name in that workspace. Returns its description, and any warnings."""
        workspace = _workspace_name(workspace)
        place = (who.user_id, workspace, check_secret_name(name))
        value = clean_value(name, value)
        patterns = _checked_hosts(hosts, value)
        if git_only and (in_box or not patterns):
            raise UsageError(
                "a --git-only secret is for one forge, and stays out of boxes", "give --host, and no --in-box"
            )
        if query is not None and (git_only or not patterns or not _QUERY_PARAMETER.fullmatch(query)):
            raise UsageError("--query names a parameter of URLs at --host", "give both, and no --git-only")
        stored = self._secrets.of(who.user_id)
        others = [other for other in stored if (other.user_id, other.workspace, other.name) != place]
        total_size = sum(len(other.sealed) for other in others) + len(value)
        if len(others) >= MAX_SECRETS or total_size > MAX_TOTAL:
            raise RefusedError(f"a user may have {MAX_SECRETS} secrets, of 1 MiB in all", "remove one with secret rm")
        stays_out_by_default = bool(patterns) or name in MODEL_CREDENTIALS
        secret = Secret(
            user_id=who.user_id,
            workspace=workspace,
            name=name,
            sealed=self._sealer.seal(value, place),
            in_box=in_box or not stays_out_by_default,
            hosts=patterns,
            git_only=git_only,
            query=query,
            updated_at=self._clock(),
        )
        async with self._store.transaction():
            if in_box and name in MODEL_CREDENTIALS and await self._store.caps.of(who.user_id):
                raise RefusedError(
                    f"a spending cap cannot be kept while {name} is in the box", "leave out --in-box, or see cap ls"
                )
            await self._store.secrets.put(secret)
            await self._secrets.reload(who.user_id)
        info = self._describe(secret)
        warnings = warnings_for(name, value, in_box=secret.in_box)
        if info.payer not in (None, name):
            warnings.append(f"{info.payer} is set too, and is the one that pays; secret rm removes it")
        if len(value) < SHORTEST:
            warnings.append(f"a value of under {SHORTEST} characters is not masked in transcripts")
        return info, warnings

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, name: str, *, workspace: str | None) -> None:
        workspace = _workspace_name(workspace)
        async with self._store.transaction():
            if VARIABLE_NAME.fullmatch(name) and await self._store.secrets.delete(who.user_id, workspace, name):
                await self._secrets.reload(who.user_id)
                return
        stored = self._secrets.of(who.user_id)
        hint = suggest(name, [secret.name for secret in stored], "secret ls lists them")
        if elsewhere := [secret.workspace for secret in stored if secret.name == name]:
            hint = f"add -w {elsewhere[0]}" if elsewhere[0] else "leave out -w"
        owner = f"the workspace {workspace}" if workspace else "the account"
        raise NotFoundError(f"{owner} has no secret {name!r}", hint)


def check_secret_name(name: str) -> str:
    # The name is never quoted back: it may be a value typed in the wrong place.
    if not VARIABLE_NAME.fullmatch(name):
        raise UsageError(
            "a secret's name is letters, digits and _, and does not start with a digit",
            'give the value on stdin: printf %s "$VALUE" | ssh cli@HOST secret set NAME',
        )
    if name in RESERVED_VARIABLES:
        raise UsageError(f"{name} is set by hopd in every box", "choose another name")
    if name not in MODEL_CREDENTIALS and name.upper() in MODEL_CREDENTIALS:
        raise UsageError(f"under the name {name} the credential would enter the box", f"write {name.upper()}")
    return name


def _checked_hosts(hosts: Sequence[str], value: bytes) -> list[str]:
    """Returns the patterns that were given with --host, sorted. If there are any, `value` must fit in a header."""
    patterns = set()
    for entry in hosts:
        # An entry with no host in it is passed on as it is, for `parse_pattern` to refuse.
        for host in entry.replace(",", " ").split() or [entry]:
            patterns.add(parse_pattern(host))
    if len(patterns) > _MAX_HOSTS:
        raise UsageError(f"a secret may have {_MAX_HOSTS} hosts", "cover more with a wildcard, as in *.example.org")
    if patterns and (re.search(rb"[\x00-\x1f\x7f]", value) or value != value.strip()):
        raise UsageError("this value cannot go in a request's header", "remove its line breaks and outer spaces")
    return sorted(patterns)


def _workspace_name(workspace: str | None) -> str:
    """Returns the workspace as it is stored, where "" stands for the whole account."""
    return "" if workspace is None else check_name(workspace, "workspace")
