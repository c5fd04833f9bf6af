"""Which of the operator's proxies a connection goes through. The gateway and the dialer both ask here."""

import ipaddress
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Literal
from urllib.parse import SplitResult, urlsplit

from hopd.core.errors import UsageError
from hopd.egress.policy import IPAddress, as_address

Scheme = Literal["http", "https"]
SCHEMES: tuple[Scheme, ...] = ("http", "https")
_KINDS = {"http": "http", "socks": "socks5", "socks5": "socks5", "socks5h": "socks5"}
_USUAL_PORTS = {"http": 80, "socks5": 1080}


class Proxies:
    def __init__(self, settings: Mapping[str, str]) -> None:
        """`settings` is what urllib reads from the environment. Raises UsageError for a proxy that cannot be used."""
        self._by_scheme: dict[Scheme, SplitResult] = {}
        for scheme in SCHEMES:
            source = scheme if settings.get(scheme) else "all"
            if settings.get(source):
                self._by_scheme[scheme] = _parse(settings[source], f"{source.upper()}_PROXY")
        self._exempt = settings.get("no", "").lower().replace(",", " ").split()

    def choose(self, scheme: Scheme, host: str, port: int, addresses: Iterable[IPAddress] = ()) -> SplitResult | None:
        """Returns the proxy, whose scheme is http or socks5, or None if the host is to be reached directly.

        A range in NO_PROXY exempts a host that is written as an address in it, or has one of `addresses` there.
        """
        literal = as_address(host)
        known = [literal] if literal else list(addresses)
        if any(_exempts(entry, host.lower(), port, known) for entry in self._exempt):
            return None
        return self._by_scheme.get(scheme)


def _parse(url: str, variable: str) -> SplitResult:
    with suppress(ValueError):
        proxy = urlsplit(url if "://" in url else f"http://{url}")
        if proxy.scheme in _KINDS and proxy.hostname and proxy.port != 0:
            kind = _KINDS[proxy.scheme]
            netloc = proxy.netloc if proxy.port else f"{proxy.netloc.removesuffix(':')}:{_USUAL_PORTS[kind]}"
            return proxy._replace(scheme=kind, netloc=netloc)
    raise UsageError(f"boxes cannot use the proxy in {variable}", f"set {variable} to an http:// or socks5:// URL")


def _exempts(entry: str, host: str, port: int, addresses: list[IPAddress]) -> bool:
    """Returns whether one entry of NO_PROXY covers the host. A name covers its subdomains too."""
    entry = entry.rpartition("://")[2].removesuffix("/")
    name, _, entry_port = entry.rpartition(":")
    if entry_port.isdecimal() and (":" not in name or name.endswith("]")):
        if entry_port != str(port):
            return False
        entry = name
    entry = entry.replace("[", "").replace("]", "")
    with suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return any(address in network for address in addresses)
    pattern = entry.removeprefix("*.").strip(".")
    return fnmatchcase(host, pattern) or fnmatchcase(host, f"*.{pattern}")
