"""The operations whose MCP tool answers in a shape of its own, mostly so that the answer fits a model's page.

Every other tool gives its operation's reply, with long strings cut.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, TypeVar

from pydantic import Field

from hopd.api import batches, boxes, runs, tasks
from hopd.api.fields import Amount, Count, Request
from hopd.api.table import operation_of
from hopd.core.concurrency import until
from hopd.core.errors import TimedOutError
from hopd.doors import operations
from hopd.doors.mcp.paging import MAX_TEXT, brief, marked_if_cut, start_that_fits
from hopd.doors.operations.call import Call, Handler, request_type_of
from hopd.fleet.base.durations import seconds

_MOST_LISTED = 100
_ITEMS_IN_ALL_RECEIPTS = 200

AnyHandler = TypeVar("AnyHandler", bound=Handler)
ADAPTERS: dict[type[Request], Handler] = {}
Offset = Annotated[Count, Field(description="The character to start at.")]


def adapter(function: AnyHandler) -> AnyHandler:
    """Registers the function for the operation of its `request`, which may be a subclass with further fields."""
    ADAPTERS[operation_of(request_type_of(function)).request] = function
    return function


@adapter
async def new(call: Call, request: boxes.NewBox) -> object:
    """Gives the box in full, since that has the URLs of its ports."""
    box = await operations.boxes.new(call, request)
    return await operations.boxes.show(call, boxes.ShowBox(box=box.id))


@adapter
async def execute(call: Call, request: boxes.Execute) -> boxes.Executed:
    executed = await operations.boxes.execute(call, request, MAX_TEXT)
    shown = start_that_fits(executed.output)
    is_cut = executed.truncated or shown != executed.output
    return boxes.Executed(output=marked_if_cut(shown, is_cut), exit_code=executed.exit_code, truncated=is_cut)


@adapter
async def list_trash(call: Call, request: boxes.ListTrash) -> object:
    return (await operations.boxes.list_trash(call, request))[:_MOST_LISTED]


@adapter
async def list_sessions(call: Call, request: runs.ListSessions) -> object:
    return brief((await operations.runs.list_sessions(call, request))[-_MOST_LISTED:], 200)


@adapter
async def read_digest(call: Call, request: batches.ReadDigest) -> object:
    return brief(await operations.batches.read_digest(call, request), 300)


@adapter
async def read_usage(call: Call, request: batches.ReadUsage) -> object:
    spending = await operations.batches.read_usage(call, request)
    del spending.rows[_MOST_LISTED:]
    return brief(spending, 200)


@adapter
async def stop(call: Call, request: runs.Stop) -> object:
    """Gives the box as it is afterwards, if one was named."""
    notices: list[str] = []
    stopped = await operations.runs.stop(replace(call, tell=notices.append), request)
    if len(request.box) != 1:
        return stopped
    view = brief(await call.fleet.reports.view_one(call.who, await call.find(request.box[0])))
    if notices:
        view["notice"] = notices[-1]
    return view


class WaitAWhile(tasks.Wait):
    timeout: Amount = "50"
    """Return after this long, with `finished` false. Seconds, or text such as 10m."""


@adapter
async def wait(call: Call, request: WaitAWhile) -> object:
    fleet = call.fleet
    chosen = await call.select(request)
    names = {box.name for box in chosen}

    async def one_has_a_question() -> None:
        async for asks in fleet.reports.follow_asks(call.who):
            if any(ask.box in names for ask in asks):
                return

    finished = False
    async with until(one_has_a_question):
        with suppress(TimedOutError):
            await fleet.work.wait(call.who, chosen, seconds(request.timeout, "--timeout"))
            finished = True
    receipts = await fleet.reports.receipts(call.who, chosen)
    share = max(3, _ITEMS_IN_ALL_RECEIPTS // len(chosen))
    for receipt in receipts:
        receipt.attempts = []  # box_attempts has them.
        if run := receipt.run:
            run.outputs = run.outputs[:share]
            run.denials = run.denials[:share]
            run.hosts = run.hosts[:share]
            run.files = run.files and run.files[:share]
            run.commits = run.commits[-share:]
            run.asks = run.asks[-share:]
    return {"finished": finished, "boxes": brief(receipts, max(100, MAX_TEXT // 10 // len(chosen)))}


class DiffPage(tasks.Diff):
    offset: Offset = 0


@adapter
async def diff(call: Call, request: DiffPage) -> object:
    patch = await operations.tasks.diff(call, request)
    if isinstance(patch, tasks.Patch):
        return _page_of(patch.diff, "diff", request.offset)
    summary = "".join(f"+{file.added} -{file.removed} {file.path}\n" for file in patch.files)
    return _page_of(summary, "diff", request.offset)


class OutputPage(tasks.ReadOutput):
    offset: Offset = 0


@adapter
async def read_output(call: Call, request: OutputPage) -> object:
    output = await operations.tasks.read_output(call, request)
    return _page_of(output.content.decode(errors="replace"), "text", request.offset)


def _page_of(text: str, key: str, offset: int) -> dict[str, object]:
    page = start_that_fits(text[offset : offset + MAX_TEXT])
    end = offset + len(page)
    return {key: page, "next": end if end < len(text) else None}
