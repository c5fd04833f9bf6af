"""Which addresses a box may reach: the public internet, and whatever the operator adds."""

import ipaddress
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

from hopd.egress.policy import IPAddress, as_address, matches, parse_pattern

# These ranges are listed here because what Python calls private differs between its releases.
_NOT_PUBLIC = [
    ipaddress.ip_network(network)
    for network in (
        "0.0.0.0/8",
        "10.0.0.0/8",
        "100.64.0.0/10",
        "127.0.0.0/8",
        "169.254.0.0/16",
        "172.16.0.0/12",
        "192.0.0.0/24",
        "192.0.2.0/24",
        "192.88.99.0/24",
        "192.168.0.0/16",
        "198.18.0.0/15",
        "198.51.100.0/24",
        "203.0.113.0/24",
        "224.0.0.0/3",
        "2001::/23",
        "2001:db8::/32",
        "3fff::/20",
        "168.63.129.16/32",  # Azure's host agent, at a public address.
    )
]
_PUBLIC_V6 = ipaddress.ip_network("2000::/3")
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


def own_addresses() -> set[IPAddress]:
    """Returns the IP addresses of this host's network interfaces."""
    addresses = set()
    for interface in psutil.net_if_addrs().values():
        for entry in interface:
            if entry.family == psutil.AF_LINK:
                continue
            if address := as_address(entry.address):
                addresses.add(address)
    return addresses


def destination(address: IPAddress) -> IPAddress:
    """Returns the IPv4 address that a mapped, 6to4 or NAT64 address leads to, and any other address as it is."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
    return address.ipv4_mapped or address.sixtofour or translated or address


def is_public(address: IPAddress, own: Collection[IPAddress]) -> bool:
    """Returns whether the address leads to the public internet, and not to one of the host's `own` addresses."""
    real = destination(address)
    if address in own or real in own:
        return False
    if real.version == 6 and real not in _PUBLIC_V6:
        return False
    return not any(real in network for network in _NOT_PUBLIC)


class PrivateAllowlist:
    """The names and ranges of --egress-allow-private."""

    def __init__(self, entries: Iterable[str] = ()) -> None:
        self._networks = []
        self._names = []
        for entry in entries:
            with suppress(ValueError):
                self._networks.append(ipaddress.ip_network(entry, strict=False))
                continue
            self._names.append(parse_pattern(entry))

    def allows(self, host: str, address: IPAddress) -> bool:
        return matches(host, self._names) or any(destination(address) in network for network in self._networks)
