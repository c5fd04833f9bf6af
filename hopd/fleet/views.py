"""The fleet as its owner sees it. The field names are the JSON of every door."""

import socket
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Annotated, Any

from pydantic import BaseModel, PlainSerializer

from hopd.fleet.session_log import Events
from hopd.fleet.spending import Bill
from hopd.store.records import (
    Ask,
    AskKind,
    Box,
    Contact,
    Delegation,
    Phase,
    Run,
    Session,
    Snapshot,
    State,
    Status,
    SurfaceKind,
    Usage,
)
from hopd.store.transcripts import Page

_HOST = socket.gethostname()


def iso_time(moment: float) -> str:
    return datetime.fromtimestamp(moment, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


Moment = Annotated[float, PlainSerializer(iso_time)]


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
    node: str
    node_lost: bool


class CheckView(BaseModel):
    command: str
    passed: bool | None
    exit_code: int | None
    output: str | None
    run: int | None


class RunView(BaseModel):
    number: int
    reason: str
    started_at: Moment
    ended_at: Moment | None
    resets_at: Moment | None
    cwd: str | None
    tokens: dict[str, int]
    unpriced_models: list[str]
    files: list[dict[str, str]] | None
    hosts: list[str]
    """All that the box has contacted, before the run too."""
    asks: list[dict[str, str | None]]
    check: CheckView | None


class SessionView(BaseModel):
    session: str
    box: str
    state: str
    reason: str
    model: str | None
    effort: str | None
    turns_waiting: int
    created_at: Moment


class BoxDetail(BoxView):
    egress: str
    always_on: bool
    suspend_at: Moment | None
    delete_at: Moment | None
    max_cost: float | None
    ports: dict[int, str]
    run: RunView | None


class SnapshotView(BaseModel):
    name: str
    box: str
    workspace: str
    image: str
    size: str
    created_at: Moment


class SurfaceView(BaseModel):
    id: str
    name: str
    box: str | None
    kind: SurfaceKind
    url: str
    caption: str
    updated_at: Moment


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


@dataclass
class Facts:
    """The records that bear on one box."""

    box: Box
    runs: list[Run] = field(default_factory=list)
    """Those under way and the latest of each role, oldest first."""
    ask: Ask | None = None
    delegation: Delegation | None = None
    usages: list[Usage] = field(default_factory=list)
    has_turn: bool = False

    def latest(self, role: str | None = None) -> Run | None:
        return next((run for run in reversed(self.runs) if role in (None, run.role)), None)

    @property
    def run(self) -> Run | None:
        return self.latest("delegated" if self.delegation else None)

    @property
    def bill(self) -> Bill:
        """A delegation's or a session's is the whole box's."""
        run = self.run
        return Bill.of(it for it in self.usages if run is None or run.role != "own" or it.run_id == run.id)


def view_box(facts: Facts) -> BoxView:
    """What a box says of itself cannot hide an open question, end a run, or turn a run's failure into success."""
    box, run, last = facts.box, facts.run, facts.latest()
    status, message = box.status, box.message
    unfinished = facts.delegation and facts.delegation.phase is not Phase.FINISHED
    if facts.ask:
        status, message = Status.NEEDS_YOU, facts.ask.question
    elif box.state is State.QUEUED:
        status = Status.IDLE
    elif unfinished or facts.has_turn or any(it.outcome is None for it in facts.runs):
        status = status if status is Status.NEEDS_YOU else Status.WORKING
    elif status is Status.DONE and last and last.outcome not in (None, Status.DONE):
        status, message = last.outcome or status, last.reason
    elif box.state is State.OFF and box.off_reason not in message:
        message = box.off_reason
    if node_lost := box.node_lost and box.state is not State.ARCHIVED:
        message = "; ".join(filter(None, (f"its node {box.node} is lost", message)))
    return BoxView(
        **box.model_dump(include={"id", "name", "image", "workspace", "size", "state", "labels", "created_at"}),
        node=box.node or ("" if box.driver == "nomad" else _HOST),
        node_lost=node_lost,
        status=status,
        message=message,
        log=last is not None,
        task=facts.delegation.task if facts.delegation else run and run.task,
        result=run and run.result,
        exit_code=run and run.exit_code,
        cost_usd=facts.bill.cost_usd if run or facts.usages else None,
    )


def view_detail(facts: Facts, asks: list[Ask], contacts: list[Contact], ports: dict[int, str]) -> BoxDetail:
    run, delegation, receipt = facts.run, facts.delegation, None
    if run:
        receipt = RunView(
            **run.model_dump(include={"number", "reason", "started_at", "ended_at"}),
            resets_at=run.resets_at if run.rate_limited else None,
            cwd=run.options.cwd,
            tokens=facts.bill.tokens._asdict(),
            unpriced_models=facts.bill.unpriced,
            files=delegation and delegation.files,
            hosts=sorted({contact.host for contact in contacts if contact.outcome == "contacted"}),
            asks=[
                it.model_dump(include={"id", "question", "answer"}) for it in asks if delegation or it.run_id == run.id
            ],
            check=_view_check(delegation.check_command if delegation else None, run, facts.latest("check")),
        )
    settings = facts.box.model_dump(include={"egress", "always_on", "suspend_at", "delete_at", "max_cost"})
    return BoxDetail(**dict(view_box(facts)), **settings, ports=ports, run=receipt)


def _view_check(command: str | None, run: Run, check: Run | None) -> CheckView | None:
    if not command:
        return None
    if check is None or check.number < run.number or check.outcome is None:
        return CheckView(command=command, passed=None, exit_code=None, output=None, run=None)
    passed = check.outcome is Status.DONE
    return CheckView(command=command, passed=passed, exit_code=check.exit_code, output=check.result, run=check.number)


def view_session(session: Session, box_name: str, waiting: int) -> SessionView:
    return SessionView(
        **session.model_dump(include={"state", "reason", "created_at"}),
        **session.options.model_dump(include={"model", "effort"}),
        session=session.id,
        box=box_name,
        turns_waiting=waiting,
    )


def view_snapshot(snapshot: Snapshot) -> SnapshotView:
    return SnapshotView(**snapshot.model_dump(include=set(SnapshotView.model_fields)))


def view_ask(ask: Ask, box_name: str) -> AskView:
    return AskView(box=box_name, **ask.model_dump(include={"id", "question", "kind", "options", "created_at"}))


def view_events(found: Events | Page) -> dict[str, Any]:
    numbered = enumerate(found.lines, found.first) if isinstance(found, Page) else found.events
    events = [{"seq": number, "data": line} for number, line in numbered]
    return {"events": events, "next": found.next, "truncated": found.truncated}
