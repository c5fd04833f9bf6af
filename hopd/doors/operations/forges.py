"""Handles the operations on forges. No reply ever holds a token."""

from hopd.api import forges
from hopd.api.fields import Removed
from hopd.doors.operations.call import Call, handler
from hopd.fleet.views.models import view_forge


@handler
async def set_forge(call: Call, request: forges.SetForge) -> forges.ForgeView:
    forge = await call.fleet.forges.set(
        call.who, request.host, request.token, kind=request.kind, api=request.api, workspace=request.workspace
    )
    call.subject.append(forge.host)
    if forge.last_failure:
        call.tell(f"the token is stored, but could not be tried: {forge.last_failure.message}")
    return view_forge(forge)


@handler
async def list_forges(call: Call, request: forges.ListForges) -> list[forges.ForgeView]:
    return [view_forge(forge) for forge in await call.fleet.forges.all(call.who)]


@handler
async def remove_forge(call: Call, request: forges.RemoveForge) -> Removed:
    forge = await call.fleet.forges.remove(call.who, request.host, workspace=request.workspace)
    call.subject.append(forge.host)
    return Removed(removed=[forge.host])
