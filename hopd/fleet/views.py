"""The fleet as its owner sees it. The field names are the JSON of every door."""

import socket
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer

from hopd.store.records import Ask, AskKind, Box, Contact, Run, Snapshot, State, Status
from hopd.store.transcripts import Page


def _iso(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Moment = Annotated[float, PlainSerializer(_iso)]


class BoxView(BaseModel):
    id: str
    name: str
    image: str
    workspace: str
    size: str
    state: State
    status: Status
    message: str
    log: bool
    labels: dict[str, str]
    created_at: Moment
    task: str | None
    result: str | None
    exit_code: int | None
    cost_usd: float | None


class RunView(BaseModel):
    number: int
    reason: str
    started_at: Moment
    ended_at: Moment | None
    hosts: list[str]
    """All that the box has contacted, before the run too."""
    asks: list[dict[str, str | None]]


class BoxDetail(BoxView):
    node: str
    egress: str
    always_on: bool
    suspend_at: Moment | None
    delete_at: Moment | None
    run: RunView | None


class SnapshotView(BaseModel):
    name: str
    box: str
    workspace: str
    image: str
    size: str
    created_at: Moment


class AskView(BaseModel):
    id: str
    box: str
    question: str
    kind: AskKind
    options: list[str]
    created_at: Moment


class ContactView(BaseModel):
    host: str
    port: int
    outcome: str
    reason: str
    last_at: Moment


def view_contact(contact: Contact) -> ContactView:
    return ContactView(**contact.model_dump(exclude={"box_id"}))


def view_box(box: Box, latest: Run | None, busy: bool, ask: Ask | None) -> BoxView:
    """What a box says of itself cannot hide an open question, end a run, or turn a run's failure into success."""
    status, message = box.status, box.message
    if ask:
        status, message = Status.NEEDS_YOU, ask.question
    elif busy:
        status = status if status is Status.NEEDS_YOU else Status.WORKING
    elif status is Status.DONE and latest and latest.outcome not in (None, Status.DONE):
        status, message = latest.outcome or status, latest.reason
    elif box.state is State.OFF and box.off_reason not in message:
        message = box.off_reason
    return BoxView(
        **box.model_dump(include={"id", "name", "image", "workspace", "size", "state", "created_at"}),
        status=status,
        message=message,
        log=latest is not None,
        labels=box.labels,
        task=latest and latest.task,
        result=latest and latest.result,
        exit_code=latest and latest.exit_code,
        cost_usd=latest and latest.cost_usd,
    )


def view_detail(summary: BoxView, box: Box, run: Run | None, asks: list[Ask], contacts: list[Contact]) -> BoxDetail:
    receipt = None
    if run:
        receipt = RunView(
            **run.model_dump(include={"number", "reason", "started_at", "ended_at"}),
            hosts=sorted({contact.host for contact in contacts if contact.outcome == "contacted"}),
            asks=[ask.model_dump(include={"id", "question", "answer"}) for ask in asks if ask.run_id == run.id],
        )
    settings = box.model_dump(include={"egress", "always_on", "suspend_at", "delete_at"})
    return BoxDetail(**dict(summary), **settings, node=socket.gethostname(), run=receipt)


def view_snapshot(snapshot: Snapshot) -> SnapshotView:
    return SnapshotView(**snapshot.model_dump(include=set(SnapshotView.model_fields)))


def view_ask(ask: Ask, box_name: str) -> AskView:
    return AskView(box=box_name, **ask.model_dump(include={"id", "question", "kind", "options", "created_at"}))


def view_page(page: Page) -> dict[str, Any]:
    events = [{"seq": number, "data": line} for number, line in enumerate(page.lines, page.first)]
    return {"events": events, "next": page.next, "truncated": page.truncated}
