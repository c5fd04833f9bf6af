"""Looks up the DNS records that a box cannot make up for itself. Addresses it does make up."""

import re
from typing import Literal

import dns.asyncresolver
import dns.exception
import dns.resolver

from hopd.core.errors import RefusedError, UnavailableError
from hopd.egress.policy import normal_host

RecordKind = Literal["MX", "SRV", "TXT"]

_TIMEOUT = 8
_MAX_SIZE = 3500
"""A box's resolver answers in one UDP packet."""


def host_of(name: str) -> str:
    """The host whose policy decides. For `_mongodb._tcp.db.example` that is `db.example`."""
    try:
        return normal_host(re.sub(r"\A(_[a-z0-9-]{1,15}\.){1,2}", "", name))
    except ValueError as error:
        raise RefusedError(str(error)) from None


async def look_up(name: str, kind: RecordKind) -> list[bytes] | None:
    """Each record's data, as on the wire. None if there is no such name."""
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
        raise UnavailableError("its records are too many")
    return records
