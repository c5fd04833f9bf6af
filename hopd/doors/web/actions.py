"""What the dashboard's forms do. Each returns the path to go on to.

A form that matches an operation of the table runs that operation's handler, as every other door does.
"""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from hopd.api import boxes, copies, runs, steering, tasks
from hopd.api.boxes import BoxView
from hopd.api.fields import Door, Request
from hopd.core.errors import NotFoundError, RefusedError
from hopd.doors.operations import Call, read_request
from hopd.doors.operations.call import HANDLERS
from hopd.doors.web.forms import Form, key_of, number_in
from hopd.doors.web.live import Visit
from hopd.doors.web.wording import FormError, TooLateError
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.saves.attachments import Attachment, attachment_of
from hopd.store.records import AskState
from hopd.store.task_records import Comment

_WHY_CLOSED = {AskState.EXPIRED: "this question has timed out", AskState.WITHDRAWN: "this question was withdrawn"}


async def perform(visit: Visit, kind: type[Request], *, once: str | None = None, **values: object) -> Any:
    """Returns the operation's reply. The dashboard has already begun the audit entry, under the form's name.

    `once` is the key that the form was sent under. It is stored with the tasks that the form makes, so that a repeat
    is known even after a restart.
    """
    call = Call(visit.fleet, visit.who, Door.DASHBOARD, subject=visit.subject, idempotency_key=once)
    return await HANDLERS[kind](call, read_request(kind, values, Door.DASHBOARD))


async def _perform_on_the_box(visit: Visit, kind: type[Request], **values: Any) -> str:
    box = await visit.box()
    await perform(visit, kind, box=box.id, **values)
    return f"/boxes/{box.id}"


def _text(form: Form, what: str) -> str:
    text = form.get("text", "")
    if not text.strip():
        raise FormError(f"the {what} is empty", "write something first")
    return text


def _attached(form: Form) -> dict[str, str | None]:
    return {"attach": form.get("attach"), "attachment": form.get("attachment")}


async def _attachment(form: Form) -> Attachment | None:
    return await attachment_of(read_request(steering.WithAnAttachment, _attached(form), Door.DASHBOARD))


async def page_of(visit: Visit, views: list[BoxView]) -> str:
    """Returns the page of the boxes' batch, or of the one box."""
    first = await visit.fleet.boxes.find(visit.who, views[0].id)
    delegation = await visit.fleet.delegations.of(visit.who, first)
    if len(views) > 1 and delegation and delegation.task.batch_id:
        return f"/batches/{delegation.task.batch_id}"
    return f"/boxes/{first.id}"


async def answer(visit: Visit, form: Form) -> str:
    # An option goes by its index, since its words may have been masked or escaped for showing.
    inbox = visit.fleet.inbox
    option = number_in(form, "option")
    ask = await inbox.find(visit.who, visit["ask"])
    text = _text(form, "answer") if ask.kind == "text" and option is None else form.get("text", "")
    if option is not None and text.strip():
        raise FormError("that would leave out what you have written", "send it with Answer, or clear it first")
    try:
        await inbox.answer(visit.who, ask.id, text, option)
    except RefusedError:
        ask = await inbox.find(visit.who, ask.id)
        if ask.state is AskState.OPEN:
            raise
        if ask.state in _WHY_CLOSED:
            raise TooLateError(_WHY_CLOSED[ask.state]) from None
        is_an_option = option is not None and option < len(ask.options)
        meant = ask.options[option or 0] if is_an_option else text.strip()
        if ask.answer != meant:
            raise TooLateError(f"this question was already answered: {ask.answer:.200}") from None
    return f"/asks/{ask.id}"


async def delegate(visit: Visit, form: Form) -> str:
    names = ("project", "repo", "fork", "image", "model", "check", "name")
    values = {name: form.get(name, "").strip() or None for name in names}
    if values["fork"]:
        values["image"] = None  # A fork has the image of its source.
    count = number_in(form, "copies")
    views = await perform(
        visit,
        tasks.Delegate,
        once=key_of(form),
        **values,
        task=_text(form, "task"),
        agent=True,
        **({"keep": True} if "keep" in form else {}),  # An empty box leaves the choice to the project.
        **({"pr": True} if "pr" in form else {}),
        **({"plan": True} if "plan" in form else {}),
        **_attached(form),
        copies=1 if count is None else count,
        max_cost=form.get("budget", "").strip() or None,
    )
    return await page_of(visit, views)


async def send_turn(visit: Visit, form: Form) -> str:
    _, session = await visit.fleet.sessions.find(visit.who, visit["session"])
    if session.state != "active":
        raise TooLateError("this session has ended", "send it again, to start another")
    if attachment := await _attachment(form):
        box = await visit.fleet.boxes.find(visit.who, session.box_id)
        await visit.fleet.work.follow_up(visit.who, box, _text(form, "message"), ignore_progress, attachment)
    else:
        await perform(visit, runs.SendTurn, session=session.id, text=_text(form, "message"))
    return f"/boxes/{session.box_id}"


async def cancel_turn(visit: Visit, form: Form) -> str:
    session = await visit.fleet.sessions.cancel_turn(visit.who, visit["session"], number_in(form, "turn") or 0)
    return f"/boxes/{session.box_id}"


async def end_session(visit: Visit, form: Form) -> str:
    box, session = await visit.fleet.sessions.find(visit.who, visit["session"])
    await perform(visit, runs.StopSession, session=session.id)
    return f"/boxes/{box.id}"


async def start_session(visit: Visit, form: Form) -> str:
    await visit.box()  # A box that is not there is reported before an empty message.
    return await _perform_on_the_box(visit, runs.StartSession, prompt=_text(form, "message"))


async def follow_up(visit: Visit, form: Form) -> str:
    box = await visit.box()
    await visit.fleet.work.follow_up(visit.who, box, _text(form, "message"), ignore_progress, await _attachment(form))
    return f"/boxes/{box.id}"


async def say(visit: Visit, form: Form) -> str:
    await visit.box()
    return await _perform_on_the_box(
        visit, steering.Say, text=_text(form, "message"), now="now" in form, **_attached(form)
    )


async def rewind(visit: Visit, form: Form) -> str:
    box = await visit.box()
    step = number_in(form, "step")
    name = form.get("name", "").strip() or None
    going_on = await perform(visit, steering.Rewind, box=box.id, step=step, name=name, text=form.get("text"))
    return f"/boxes/{going_on.id}"


async def continue_run(visit: Visit, form: Form) -> str:
    return await _perform_on_the_box(visit, tasks.Continue)


_COMMENTS = TypeAdapter(list[Comment])


async def review(visit: Visit, form: Form) -> str:
    box = await visit.box()
    try:
        comments = _COMMENTS.validate_json(form.get("comments") or "[]")
    except ValidationError:
        raise FormError("the comments could not be read", "reload the page") from None
    if remark := form.get("text", "").strip():
        comments.append(Comment(text=remark))
    if not comments:
        raise FormError("there are no comments yet", "tap a line to comment on it, or write here")
    await visit.fleet.comments.send(visit.who, box, number_in(form, "attempt") or 0, comments)
    return f"/boxes/{box.id}"


async def stop(visit: Visit, form: Form) -> str:
    box = await visit.box()
    try:
        return await _perform_on_the_box(visit, runs.Stop)
    except NotFoundError:
        raise NotFoundError(f"nothing is running in {box.name} now") from None


async def retry(visit: Visit, form: Form) -> str:
    return await _perform_on_the_box(visit, tasks.Retry)


async def push(visit: Visit, form: Form) -> str:
    return await _perform_on_the_box(visit, tasks.Push, pr="pr" in form)


async def fork(visit: Visit, form: Form) -> str:
    (copy,) = await perform(visit, copies.Fork, box=visit["box"], names=form.get("name", "").strip())
    visit.subject.append(copy.name)
    return f"/boxes/{copy.id}"


async def suspend(visit: Visit, form: Form) -> str:
    return await _perform_on_the_box(visit, boxes.Suspend)


async def resume(visit: Visit, form: Form) -> str:
    return await _perform_on_the_box(visit, boxes.Resume)


async def add_event(visit: Visit, form: Form) -> str:
    surface = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    await visit.fleet.surfaces.add_event(visit.who, surface, form.get("data", ""), number_in(form, "version"))
    return f"/surfaces/{surface.id}"


async def add_problem(visit: Visit, form: Form) -> str:
    surface = await visit.fleet.surfaces.with_id(visit.who, visit["surface"])
    await visit.fleet.surfaces.add_problem(visit.who, surface, form.get("text", ""), number_in(form, "version"))
    return f"/surfaces/{surface.id}"
