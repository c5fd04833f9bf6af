"""Looks up MX, SRV and TXT records for a box.

The box's resolver makes up addresses itself, but cannot make up these.
"""

import re
from collections.abc import Awaitable, Callable, Iterator

import dns.asyncresolver
import dns.exception
import dns.resolver
from dns.rdata import Rdata
from dns.rdtypes.ANY.MX import MX
from dns.rdtypes.ANY.SOA import SOA
from dns.rdtypes.IN.SRV import SRV

from box_guest.protocol.requests import RecordKind
from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress.policy import normal_host

_TIMEOUT = 8
_MAX_SIZE = 3500
"""The most bytes of records in an answer. A box's resolver answers in one UDP packet."""


def host_of(name: str) -> str:
    """Returns the host that the policy must admit for a query. For `_mongodb._tcp.db.example` that is `db.example`."""
    try:
        return normal_host(re.sub(r"\A(_[a-z0-9-]{1,15}\.){1,2}", "", name))
    except ValueError as error:
        raise RefusedError(str(error)) from None


async def look_up(name: str, kind: RecordKind, is_private: Callable[[str], Awaitable[bool]]) -> list[bytes] | None:
    """Returns each record's data in DNS wire format, or None if there is no such name.

    The host's resolver may know private zones, which a box must not read. A name is taken to be in one if it leads to
    a private host: by its own address, by its zone's name server, or by a server that its records name.
    """
    resolver = dns.asyncresolver.Resolver()
    try:
        answer = await resolver.resolve(f"{name}.", kind, raise_on_no_answer=False, lifetime=_TIMEOUT)
        zone = await resolver.resolve(f"{name}.", "SOA", raise_on_no_answer=False, lifetime=_TIMEOUT)
    except dns.resolver.NXDOMAIN:
        return None
    except dns.exception.DNSException:
        raise UnavailableError("the host's resolver gave no answer") from None
    records = [record.to_wire() or b"" for record in answer.rrset or ()]
    if sum(len(record) + 12 for record in records) > _MAX_SIZE:
        raise UnavailableError("the name's DNS records are too large for one answer")
    about_the_zone = [record for records in (*zone.response.answer, *zone.response.authority) for record in records]
    for host in dict.fromkeys([host_of(name), *_servers_in([*about_the_zone, *(answer.rrset or ())])]):
        if await is_private(host):
            return None
    return records


def _servers_in(records: list[Rdata]) -> Iterator[str]:
    for record in records:
        match record:
            case SOA(mname=server) | MX(exchange=server) | SRV(target=server):
                yield server.to_text(omit_final_dot=True).lower()
