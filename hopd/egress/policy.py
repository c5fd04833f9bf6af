"""Decides which hosts a box may ask for. `addresses.py` decides whether an address is safe to dial."""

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
_PART_OF = {"github-cloud.githubusercontent.com": "github.com"}
"""Hosts that a list admits together with another. GitHub serves a clone's LFS files from this one."""


def as_address(host: str) -> IPAddress | None:
    """Returns the IP address that `host` spells, or None if it is not an address.

    It reads every spelling that a resolver would, such as 0x7f.1 and 2130706433.
    """
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]").partition("%")[0])
    with suppress(OSError, ValueError):
        return ipaddress.IPv4Address(socket.inet_aton(host)) if _NAME.fullmatch(host) else None
    return None


def normal_host(host: str) -> str:
    """Returns the one spelling in which a host is compared, shown and dialled. Raises ValueError for a bad host."""
    name = host.lower().removesuffix(".")
    if address := as_address(name):
        return str(address)
    if not name.isascii():
        name = name.encode("idna").decode()
    if not _NAME.fullmatch(name):
        raise ValueError(f"{host[:80]!r} is not a host name")
    return str(as_address(name) or name)


def parse_pattern(text: str) -> str:
    """Checks and normalises a host pattern: a host, or `*.` and a name for all the hosts below that name."""
    is_wildcard = text.startswith("*.")
    try:
        host = normal_host(text.removeprefix("*."))
        if is_wildcard and as_address(host):
            raise ValueError
    except ValueError:
        raise UsageError(
            f"{text[:80]!r} is not a host", "write hosts as github.com or *.example.org, with no scheme, port or path"
        ) from None
    return f"*.{host}" if is_wildcard else host


def matches(host: str, patterns: tuple[str, ...] | list[str]) -> bool:
    if as_address(host):
        return host in patterns
    suffixes = tuple(pattern[1:] for pattern in patterns if pattern[0] == "*")
    return host in patterns or host.endswith(suffixes)


@dataclass(frozen=True)
class Policy:
    mode: Literal["open", "none", "ask", "hosts"]
    hosts: tuple[str, ...] = ()

    @classmethod
    def parse(cls, text: str) -> "Policy":
        words = text.lower().replace(",", " ").split()
        match words:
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
        if set(hosts) & set(_KEYWORDS):  # A host such as "open." would be stored as the policy open.
            raise UsageError(f"{text[:80]!r} is not a policy", usage)
        return cls("hosts", hosts)

    def lists(self, host: str) -> bool:
        return matches(host, self.hosts) or (host in _PART_OF and matches(_PART_OF[host], self.hosts))

    def is_within(self, limit: "Policy") -> bool:
        """Returns whether this policy is no wider than `limit`.

        It must admit nothing that `limit` would refuse, and nothing unasked that `limit` would ask about.
        """
        if self.mode == limit.mode == "hosts":
            return all(matches(pattern, limit.hosts) for pattern in self.hosts)
        return self.mode in ("none", limit.mode) or limit.mode == "open"

    def narrowed_to(self, limit: "Policy") -> "Policy":
        """Returns the widest policy that is within both this one and `limit`."""
        if self.is_within(limit):
            return self
        if limit.is_within(self):
            return limit
        patterns = (*self.hosts, *limit.hosts)
        common = [pattern for pattern in patterns if matches(pattern, self.hosts) and matches(pattern, limit.hosts)]
        return Policy("hosts", tuple(dict.fromkeys(common))) if common else Policy("none")

    def __str__(self) -> str:
        listed = ",".join(self.hosts)
        if listed.isalpha():
            return f"{listed},"  # Without the comma, `parse` would take a lone word for a misspelt keyword.
        return listed or self.mode
