"""Handles the operations that correct a run."""

from hopd.api import steering
from hopd.api.boxes import BoxView
from hopd.doors.operations.call import Call, handler
from hopd.fleet.saves.attachments import attachment_of


@handler
async def say(call: Call, request: steering.Say) -> steering.Said:
    box = await call.find(request.box)
    attachment = await attachment_of(request)
    delivery = await call.fleet.steering.say(call.who, box, request.text, attachment, call.tell, interrupts=request.now)
    return steering.Said(box=box.name, delivery=delivery)


@handler
async def list_steps(call: Call, request: steering.ListSteps) -> list[steering.ToolCallView]:
    return await call.fleet.steps.listed(call.who, await call.find(request.box))


@handler
async def rewind(call: Call, request: steering.Rewind) -> BoxView:
    box = await call.find(request.box)
    going_on = await call.fleet.rewinding.rewind(call.who, box, request.step, request.text, request.name, call.tell)
    call.tell(
        "only the working folder and the conversation go back; packages that the agent installed and files that git "
        "ignores are not in the new machine, and nothing that was sent over the network is undone"
    )
    return await call.fleet.reports.view_one(call.who, going_on)


@handler
async def read_conversation(call: Call, request: steering.ReadConversation) -> steering.SessionFile:
    return await call.fleet.steps.session_file(call.who, await call.find(request.box))
