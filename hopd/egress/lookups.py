"""Looks up MX, SRV and TXT records for a box.

The box's resolver makes up addresses itself, but cannot make up these.
"""

import re

import dns.asyncresolver
import dns.exception
import dns.resolver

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


async def look_up(name: str, kind: RecordKind) -> list[bytes] | None:
    """Returns each record's data in DNS wire format, or None if there is no such name."""
    try:
        answer = await dns.asyncresolver.Resolver().resolve(
            f"{name}.", kind, raise_on_no_answer=False, lifetime=_TIMEOUT
        )
    except dns.resolver.NXDOMAIN:
        return None
    except dns.exception.DNSException:
        raise UnavailableError("the host's resolver gave no answer") from None
    records = [record.to_wire() or b"" for record in answer.rrset or ()]
    if sum(len(record) + 12 for record in records) > _MAX_SIZE:
        raise UnavailableError("the name's DNS records are too large for one answer")
    return records
