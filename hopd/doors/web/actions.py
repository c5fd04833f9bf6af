"""What the dashboard's forms do. Each returns the path to go on to."""

import textwrap
from typing import Literal

from pydantic import BaseModel, TypeAdapter, ValidationError

from hopd.core.errors import NotFoundError, RefusedError
from hopd.doors.web.forms import Form, number_in
from hopd.doors.web.live import Visit
from hopd.doors.web.wording import FormError, TooLateError
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.task_options import TaskOptions
from hopd.store.records import AskState, Box, Options

_WHY_CLOSED = {AskState.EXPIRED: "this question has timed out", AskState.WITHDRAWN: "this question was withdrawn"}


def _text(form: Form, what: str) -> str:
    if not (text := form.get("text", "")).strip():
        raise FormError(f"the {what} is empty", "write something first")
    return text


async def _page_of(visit: Visit, boxes: list[Box]) -> str:
    delegation = await visit.fleet.delegations.of(visit.who, boxes[0]) if len(boxes) > 1 else None
    batch_id = delegation.task.batch_id if delegation else None
    return f"/batches/{batch_id}" if batch_id else f"/boxes/{boxes[0].id}"


async def answer(visit: Visit, form: Form) -> str:
    # An option goes by its index, since its words may have been masked or escaped for showing.
    inbox, option = visit.fleet.inbox, number_in(form, "option")
    ask = await inbox.find(visit.who, visit["ask"])
    text = _text(form, "answer") if ask.kind == "text" else form.get("text", "")
    try:
        await inbox.answer(visit.who, ask.id, text, option)
    except RefusedError:
        if (ask := await inbox.find(visit.who, ask.id)).state is AskState.OPEN:
            raise
        if ask.state in _WHY_CLOSED:
            raise TooLateError(_WHY_CLOSED[ask.state]) from None
        if ask.answer != dict(enumerate(ask.options)).get(-1 if option is None else option, text.strip()):
            raise TooLateError(f"this question was already answered: {ask.answer:.200}") from None
    return f"/asks/{ask.id}"


async def delegate(visit: Visit, form: Form) -> str:
    given = {name: form.get(name, "").strip() or None for name in ("repo", "fork", "image", "model", "check", "name")}
    copies = number_in(form, "copies")
    options = TaskOptions.model_validate(
        given
        | {"image": None if given["fork"] else given["image"], "max_cost": form.get("budget", "").strip() or None}
        | {"agent": True, "keep": "keep" in form, "copies": 1 if copies is None else copies}
    )
    (accepted,) = await visit.fleet.delegations.delegate(
        visit.who, [options.request(_text(form, "task"))], ignore_progress
    )
    visit.subject += [box.name for box in accepted.boxes]
    return await _page_of(visit, accepted.boxes)


async def run_schedule(visit: Visit, form: Form) -> str:
    accepted = await visit.fleet.schedules.run(visit.who, visit["name"], ignore_progress)
    return await _page_of(visit, [box for it in accepted for box in it.boxes])


async def send_turn(visit: Visit, form: Form) -> str:
    _, session = await visit.fleet.sessions.find(visit.who, visit["session"])
    if session.state != "active":
        raise TooLateError("this session has ended", "send it again, to start another")
    await visit.fleet.sessions.send(visit.who, session.id, _text(form, "message"))
    return f"/boxes/{session.box_id}"


async def cancel_turn(visit: Visit, form: Form) -> str:
    session = await visit.fleet.sessions.cancel_turn(visit.who, visit["session"], number_in(form, "turn") or 0)
    return f"/boxes/{session.box_id}"


async def end_session(visit: Visit, form: Form) -> str:
    return f"/boxes/{(await visit.fleet.sessions.stop(visit.who, visit['session'])).box_id}"


async def start_session(visit: Visit, form: Form) -> str:
    await visit.fleet.sessions.start(visit.who, box := await visit.box(), Options(), _text(form, "message"))
    return f"/boxes/{box.id}"


async def follow_up(visit: Visit, form: Form) -> str:
    await visit.fleet.work.follow_up(visit.who, box := await visit.box(), _text(form, "message"), ignore_progress)
    return f"/boxes/{box.id}"


async def continue_run(visit: Visit, form: Form) -> str:
    await visit.fleet.work.continue_run(visit.who, box := await visit.box(), None, ignore_progress)
    return f"/boxes/{box.id}"


class _Comment(BaseModel):
    path: str
    kind: Literal["added", "removed", "same"]
    number: int
    quote: str
    text: str

    def __str__(self) -> str:
        place = f"{self.path}, removed line {self.number}" if self.kind == "removed" else f"{self.path}:{self.number}"
        return f"{place}\n{textwrap.indent(self.quote[1:], '> ')}\n{self.text.strip()}"


_COMMENTS = TypeAdapter(list[_Comment])


async def review(visit: Visit, form: Form) -> str:
    """All the comments on lines go to the agent as one follow-up."""
    box = await visit.box()
    try:
        comments = sorted(_COMMENTS.validate_json(form.get("comments") or "[]"), key=lambda it: (it.path, it.number))
    except ValidationError:
        raise FormError("the comments could not be read", "reload the page") from None
    told = [form.get("text", "").strip(), *["Comments on your changes:"] * bool(comments), *map(str, comments)]
    if not any(told):
        raise FormError("there are no comments yet", "tap a line to comment on it, or write here")
    await visit.fleet.work.follow_up(visit.who, box, "\n\n".join(filter(None, told)), ignore_progress)
    return f"/boxes/{box.id}"


async def stop(visit: Visit, form: Form) -> str:
    box = await visit.box()
    try:
        await visit.fleet.work.stop(visit.who, box)
    except NotFoundError:
        raise NotFoundError(f"nothing is running in {box.name} now") from None
    return f"/boxes/{box.id}"


async def retry(visit: Visit, form: Form) -> str:
    box = await visit.box()
    await visit.fleet.work.retry(visit.who, [box], [], Changes(), ignore_progress, are_named=True)
    return f"/boxes/{box.id}"


async def push(visit: Visit, form: Form) -> str:
    await visit.fleet.work.push(visit.who, box := await visit.box(), ignore_progress)
    return f"/boxes/{box.id}"


async def fork(visit: Visit, form: Form) -> str:
    box, name = await visit.box(), form.get("name", "").strip()
    (copy,) = await visit.fleet.snapshots.fork(visit.who, box.id, [name], ignore_progress)
    visit.subject.append(copy.name)
    return f"/boxes/{copy.id}"


async def suspend(visit: Visit, form: Form) -> str:
    await visit.fleet.boxes.suspend(visit.who, box := await visit.box())
    return f"/boxes/{box.id}"


async def remove(visit: Visit, form: Form) -> str:
    box = await visit.box()
    await visit.fleet.trash.put(visit.who, [box])
    visit.subject.append(box.name)
    return "/"


async def stop_batch(visit: Visit, form: Form) -> str:
    boxes = await visit.fleet.delegations.batch(visit.who, visit["batch"])
    visit.subject += [box.name for box in await visit.fleet.work.stop_all(visit.who, boxes)]
    return f"/batches/{visit['batch']}"


async def remove_batch(visit: Visit, form: Form) -> str:
    boxes = await visit.fleet.delegations.batch(visit.who, visit["batch"])
    await visit.fleet.trash.put(visit.who, boxes)
    visit.subject += [box.name for box in boxes]
    return "/"


async def add_event(visit: Visit, form: Form) -> str:
    surface = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    await visit.fleet.surfaces.add_event(visit.who, surface, form.get("data", ""), number_in(form, "version"))
    return f"/surfaces/{surface.id}"
