"""Which hosts a box may ask for. Whether an address is safe to dial is addresses.py's business."""

import ipaddress
import re
import socket
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from box_guest.protocol.text import nearest
from hopd.core.errors import UsageError

IPAddress = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"(?!.{254})[a-z0-9_][a-z0-9_-]{0,62}(\.[a-z0-9_-]{1,63})*")
_KEYWORDS = ("open", "none", "ask")
_MAX_PATTERNS = 500


def as_address(host: str) -> IPAddress | None:
    """Reads every spelling that a resolver would, such as 0x7f.1 and 2130706433."""
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]").partition("%")[0])
    with suppress(OSError, ValueError):
        return ipaddress.IPv4Address(socket.inet_aton(host)) if _NAME.fullmatch(host) else None
    return None


def normal_host(host: str) -> str:
    """The one spelling in which a host is compared, shown and dialled. Raises ValueError."""
    name = host.lower().removesuffix(".")
    if address := as_address(name):
        return str(address)
    name = name if name.isascii() else name.encode("idna").decode()
    if not _NAME.fullmatch(name):
        raise ValueError(f"{host[:80]!r} is not a host name")
    return str(as_address(name) or name)


def parse_pattern(text: str) -> str:
    """A host, or `*.` and a name for all the hosts below it."""
    wild = text.startswith("*.")
    try:
        host = normal_host(text.removeprefix("*."))
        if wild and as_address(host):
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{text[:80]!r} is not a host", "write hosts as github.com or *.example.org, with no scheme, port or path"
        ) from None
    return f"*.{host}" if wild else host


def matches(host: str, patterns: tuple[str, ...] | list[str]) -> bool:
    below = () if as_address(host) else [pattern[1:] for pattern in patterns if pattern[0] == "*"]
    return host in patterns or host.endswith(tuple(below))


@dataclass(frozen=True)
class Policy:
    mode: Literal["open", "none", "ask", "hosts"]
    hosts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Policy":
        match words := text.lower().replace(",", " ").split():
            case ["open" | "none" | "ask" as mode]:
                return cls(mode)
        usage = "a policy is open, none, ask, or hosts with commas"
        if not 0 < len(words) <= _MAX_PATTERNS or set(words) & set(_KEYWORDS):
            raise UsageError(f"{text[:80]!r} is not a policy", f"{usage}, up to {_MAX_PATTERNS}")
        if len(words) == 1 and words[0].isalpha() and "," not in text:
            guess = nearest(words[0], _KEYWORDS)
            hint = f"did you mean {guess}?" if guess else f"{usage}; for a host of that name, write {words[0]},"
            raise UsageError(f"there is no policy {words[0]!r}", hint)
        hosts = tuple(dict.fromkeys(map(parse_pattern, words)))
        if set(hosts) & set(_KEYWORDS):  # Such as "open.", which would be stored as the policy open.
            raise UsageError(f"{text[:80]!r} is not a policy", usage)
        return cls("hosts", hosts)

    def is_within(self, limit: "Policy") -> bool:
        """Whether it admits nothing that `limit` would not, and nothing unasked that `limit` would ask about."""
        if self.mode == limit.mode == "hosts":
            return all(matches(pattern, limit.hosts) for pattern in self.hosts)
        return self.mode in ("none", limit.mode) or limit.mode == "open"

    def narrowed_to(self, limit: "Policy") -> "Policy":
        """The widest policy that is within both."""
        if self.is_within(limit) or limit.is_within(self):
            return self if self.is_within(limit) else limit
        common = [it for it in (*self.hosts, *limit.hosts) if matches(it, self.hosts) and matches(it, limit.hosts)]
        return Policy("hosts", tuple(dict.fromkeys(common))) if common else Policy("none")

    def __str__(self) -> str:
        listed = ",".join(self.hosts)
        return f"{listed}," if listed.isalpha() else listed or self.mode
