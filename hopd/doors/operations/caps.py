"""Handles spending caps."""

from hopd.api import caps
from hopd.api.caps import CapView
from hopd.api.fields import Removed
from hopd.doors.operations.call import Call, handler
from hopd.fleet.billing.cap_standing import in_dollars
from hopd.fleet.billing.caps import parse_amount


def cap_in_words(cap: CapView) -> str:
    return f"the cap of {in_dollars(cap.dollars)} a {cap.per} on the {cap.kind} {cap.name}"


@handler
async def set_cap(call: Call, request: caps.SetCap) -> CapView:
    cap = await call.fleet.caps.set(call.who, request, parse_amount(request.dollars), request.per, call.tell)
    call.subject.append(cap_in_words(cap))
    return cap


@handler
async def list_caps(call: Call, request: caps.ListCaps) -> list[CapView]:
    return await call.fleet.caps.all(call.who)


@handler
async def remove_cap(call: Call, request: caps.RemoveCap) -> Removed:
    removed = [cap_in_words(cap) for cap in await call.fleet.caps.remove(call.who, request, request.per)]
    call.subject.extend(removed)
    return Removed(removed=removed)
