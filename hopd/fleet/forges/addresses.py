"""Reads a forge's address, and finds a repository's place on a forge from its git URL."""

import re
from dataclasses import dataclass
from urllib.parse import SplitResult, unquote, urlsplit

from hopd.api.forges import ForgeKind
from hopd.core.errors import OptionError, UsageError
from hopd.egress.policy import normal_host
from hopd.forges.protocol import Repository
from hopd.store.forge_records import StoredForge
from hopd.store.records import forge_address

_KNOWN_KINDS: dict[str, ForgeKind] = {"github.com": "github", "gitlab.com": "gitlab", "codeberg.org": "gitea"}
_API_PATHS = {"github": "/api/v3", "gitlab": "/api/v4", "gitea": "/api/v1"}
_LONGEST_URL = 2000
_SCP_STYLE = re.compile(r"(?P<login>[\w.-]+@[\w.-]+):/?(?P<path>.*)")
"""Matches git's short form of an SSH URL, such as git@github.com:me/app."""
_PATH_SEGMENT = re.compile(r"(?!\.+\Z)[\w.+-]+")
"""Matches the name of an owner, a group or a repository. A name of only dots, such as "..", does not match."""


@dataclass(frozen=True)
class Address:
    """The host and port at which a forge serves HTTPS."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        """Reads HOST or HOST:PORT. An error never quotes the text, since it may be a token in the wrong place."""
        try:
            parts = urlsplit("//" + text.removeprefix("https://").removesuffix("/"))
            if parts.path or parts.query or parts.fragment or parts.username is not None:
                raise ValueError
            return cls.of(parts)
        except ValueError:
            raise UsageError(
                "that is not a forge's host", "write it as github.com or git.example.org:3000", field="host"
            ) from None

    @classmethod
    def of(cls, url: SplitResult) -> "Address":
        """Returns the URL's host and port, which defaults to 443. Raises ValueError if either is not valid."""
        if url.port == 0:
            raise ValueError
        return cls(normal_host(url.hostname or ""), url.port or 443)

    def __str__(self) -> str:
        return forge_address(self.host, self.port)


def kind_of(address: Address, given: ForgeKind | None) -> ForgeKind:
    """Returns the kind that was given with --kind, or else the kind of a well-known host."""
    if kind := given or _KNOWN_KINDS.get(str(address)):
        return kind
    raise OptionError("--kind", "is needed for this host", "give github, gitlab or gitea; Forgejo is gitea")


def api_of(address: Address, kind: ForgeKind, given: str | None) -> str:
    """Returns the base URL of the forge's API: the one given with --api, or else the usual one for its kind."""
    if given is not None:
        return _checked_api(given)
    # GitHub's hosted services have their API on a subdomain. Only a self-hosted GitHub has it under a path.
    if kind == "github" and (str(address) == "github.com" or address.host.endswith(".ghe.com")):
        return f"https://api.{address}"
    return f"https://{address}{_API_PATHS[kind]}"


def _checked_api(url: str) -> str:
    """Returns the value of --api in its normal spelling. Raises OptionError if it is not a plain HTTPS URL."""
    try:
        parts = urlsplit(url)
        is_plain = parts.username is None and not parts.query and re.fullmatch(r"[\w./~-]*", parts.path, re.ASCII)
        if parts.scheme != "https" or not is_plain or len(url) > _LONGEST_URL:
            raise ValueError
        return f"https://{Address.of(parts)}{parts.path.rstrip('/')}"
    except ValueError:
        raise OptionError(
            "--api", "is not an https:// URL without a login or a query", "write it as https://example.org/git/api/v1"
        ) from None


@dataclass(frozen=True)
class GitUrl:
    address: Address
    is_https: bool
    path: str
    """The URL's path, without ".git" or a slash at either end, such as me/app."""

    @classmethod
    def parse(cls, url: str) -> "GitUrl":
        """Reads an HTTPS or SSH URL. An error never quotes it, since it may hold a login."""
        if scp_style := _SCP_STYLE.fullmatch(url):
            url = f"ssh://{scp_style['login']}/{scp_style['path']}"
        try:
            parts = urlsplit(url)
            if parts.scheme not in ("https", "ssh") or len(url) > _LONGEST_URL:
                raise ValueError
            path = unquote(parts.path).strip("/").removesuffix(".git").rstrip("/")
            return cls(Address.of(parts), parts.scheme == "https", path)
        except ValueError:
            raise UsageError(
                "the repository is not on a forge", "give its URL, as in https://github.com/me/app"
            ) from None

    def is_on(self, forge: StoredForge) -> bool:
        """Returns whether the URL leads to this forge.

        For an SSH URL only the host is compared, since its port says nothing of the forge's HTTPS port.
        """
        address = Address.parse(forge.host)
        return self.address == address if self.is_https else self.address.host == address.host

    def repository_on(self, forge: StoredForge) -> Repository:
        """Returns the repository that the URL names on this forge. Raises UsageError if it names none."""
        path = self.path
        # A forge that is served under a folder, such as /git, has that folder in its HTTPS URLs too.
        api = urlsplit(forge.api)
        if self.is_https and Address.of(api) == self.address and api.path.endswith(_API_PATHS[forge.kind]):
            folder = api.path.removesuffix(_API_PATHS[forge.kind])
            path = f"/{path}".removeprefix(f"{folder}/").lstrip("/")
        names = path.split("/")
        # Only GitLab nests groups. It puts "/-/" before a page of a repository, as in me/app/-/issues.
        has_right_depth = len(names) >= 2 if forge.kind == "gitlab" else len(names) == 2
        if not has_right_depth or "-" in names or not all(_PATH_SEGMENT.fullmatch(name) for name in names):
            raise UsageError(
                f"that URL does not name a repository on {forge.host}", f"write it as https://{forge.host}/OWNER/NAME"
            )
        return Repository(path)
