"""Reading and answering the boxes' questions."""

import textwrap
import time
from typing import Annotated

from cyclopts import Parameter

from box_guest.protocol.durations import format_duration
from box_guest.protocol.text import block, line
from hopd.doors import rendering
from hopd.doors.cli.caller import Caller, Follow, Json, app
from hopd.fleet.views.models import AskView


@app.command
async def asks(*, follow: Follow = False, json: Json = False, caller: Caller) -> None:
    """List the questions that wait for you"""
    async for batch in caller.fleet.reports.follow_asks(caller.who):
        await caller.show(json, batch, "".join(map(_render, batch)))
        if not batch and not json:
            caller.terminal.complain("No open questions yet.\n" if follow else "No open questions.\n")
        if not follow:
            return


def _render(ask: AskView) -> str:
    # Indented, so that a question cannot pose as another box's.
    question = textwrap.indent(block(ask.question), "  | ", lambda _: True)
    options = "".join(f"  {number}) {line(option)}\n" for number, option in enumerate(ask.options, 1))
    reply = {"choice": "OPTION", "text": "TEXT", "approve": "yes|no"}[ask.kind]
    heading = f"{ask.id}  {ask.box}  {rendering.age(ask.created_at)} ago"
    if ask.expires_at:
        heading += f", for {format_duration(max(0, ask.expires_at - time.time()))} more"
        heading += f", and then: {line(ask.default, 60)}" if ask.default else ""
    return f"{heading}\n{question}\n{options * (ask.kind == 'choice')}  → answer {ask.id} {reply}\n\n"


@app.command
async def answer(
    id: Annotated[str, Parameter(help="The question's id, from asks.")],
    text: Annotated[str, Parameter(help="An option, its number, or any text. With -, it is read from stdin.")],
    /,
    *,
    json: Json = False,
    caller: Caller,
) -> None:
    """Answer a question"""
    ask = await caller.fleet.inbox.answer(caller.who, id, await caller.text(text, "the answer"))
    await caller.show(json, {"id": ask.id, "answer": ask.answer}, f"answered {ask.id}: {line(ask.answer or '', 200)}\n")
