"""The fleet as its owner sees it. The field names are the JSON of every door."""

import socket
from typing import Any

from pydantic import BaseModel

from hopd.fleet.base.clock import Moment
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.session_log import EventPage
from hopd.fleet.runs.status import BAD_OUTCOMES, ending_of, status_of
from hopd.fleet.saves.save_format import from_home
from hopd.fleet.views.results import CheckView, question_of, view_latest_check
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import (
    Ask,
    AskKind,
    Box,
    Contact,
    Home,
    Run,
    Schedule,
    Session,
    Snapshot,
    State,
    Status,
    SurfaceKind,
)
from hopd.store.task_records import AttemptKind, Output
from hopd.store.transcripts import Page

_HOST = socket.gethostname()
STEPS = ("clone", "setup", "prepare", "refresh", "base", "hook", "push", "then")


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
    parent: str | None
    """The name of the box that made it."""


class StepView(BaseModel):
    """The latest run of one of the steps around the task and its check, such as the set-up or the push."""

    step: str
    run: int
    outcome: Status | None
    output: str | None


class AttemptView(BaseModel):
    number: int
    kind: AttemptKind
    parent: int | None
    """The attempt whose work and conversation it went on from."""
    prompt: str
    model: str | None
    timeout: float | None
    status: Status
    reason: str
    run: int | None
    """The number of its run, for `log --run`."""
    result: str | None
    conversation: str | None
    cost_usd: float | None
    tokens: dict[str, int]
    check: CheckView | None
    saved: bool
    base_commit: str | None
    head_commit: str | None
    ref: str | None
    """Where `git fetch` has its result."""
    snapshot: str | None
    """The name of the snapshot of the disk that it left, if that may hold more than its save."""
    created_at: Moment
    ended_at: Moment | None


class RunView(BaseModel):
    number: int
    attempt: int | None
    reason: str
    last_message: str
    """What the box had said that it needed its owner for, when the run ended."""
    started_at: Moment
    ended_at: Moment | None
    resets_at: Moment | None
    cwd: str | None
    tokens: dict[str, int]
    unpriced_models: list[str]
    files: list[dict[str, str]] | None
    """The first 1,000."""
    file_count: int
    """Of all the files in its `diff`."""
    left_out: list[str]
    """What was there uncommitted before the run, and is kept out of the branch although the run touched it."""
    other_repositories: list[str]
    """Those that have work too, which is neither checked nor pushed."""
    question: str | None
    """The one with which the agent's last message ends."""
    outputs: list[Output]
    """The files that it made in the home, outside any repository."""
    hosts: list[str]
    """All that the box has contacted, before the run too."""
    asks: list[dict[str, str | None]]
    check: CheckView | None
    denials: list[dict[str, str]]
    notices: list[str]
    repository: str | None
    """As `git fetch BOX@HOST:` takes it."""
    branch: str | None
    base_commit: str | None
    head_commit: str | None
    pushed: bool
    commits: list[dict[str, str]]
    retries: int
    steps: list[StepView]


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
    spawn: int
    children_cost_usd: float
    """What its own boxes have spent, removed ones too. It counts against `max_cost`."""
    ports: dict[int, str]
    run: RunView | None
    attempts: list[AttemptView] = []
    busy: bool
    """It has a run under way, an unfinished delegation, or a turn that is due."""
    batch: str | None
    """The same for all the boxes of one command."""
    failed: bool
    """Its latest work ended badly. `status` says so too, unless a question is open."""
    changed_nothing: bool = False
    """Its task is done, and has no work to show for that."""
    removed: bool = False
    """Only `wait` reports a box that is gone."""


class AppliedView(BoxView):
    key: str | None
    created: bool
    differs: bool
    """Its key was applied before to a different task, which is the one that this box has."""


class ScheduleView(BaseModel):
    name: str
    when: str
    every: float | None
    at: str | None
    tz: str | None
    tasks: int
    next_at: Moment
    last_at: Moment | None
    failure: str


class SnapshotView(BaseModel):
    name: str
    box: str
    workspace: str
    image: str
    size: str
    created_at: Moment


class HomeView(BaseModel):
    workspace: str | None
    files: list[str]
    size: int
    updated_at: Moment


class SurfaceView(BaseModel):
    id: str
    name: str
    box: str | None
    kind: SurfaceKind
    url: str
    caption: str
    updated_at: Moment
    version: int


class AskView(BaseModel):
    id: str
    box: str
    question: str
    kind: AskKind
    options: list[str]
    created_at: Moment
    expires_at: Moment | None
    """When it stops waiting, by its asker's timeout or by --answer-within."""
    default: str | None
    """What it then gets, if that is known."""


class ContactView(BaseModel):
    host: str
    port: int
    outcome: str
    reason: str
    last_at: Moment


def view_contact(contact: Contact) -> ContactView:
    return ContactView(**contact.model_dump(exclude={"box_id"}))


def _main_run(facts: BoxFacts) -> Run | None:
    return facts.latest("delegated" if facts.delegation else None)


def _bill(facts: BoxFacts) -> Bill:
    """A delegation's or a session's bill is the whole box's."""
    run = _main_run(facts)
    return Bill.of(it for it in facts.usages if run is None or run.role != "own" or it.run_id == run.id)


def view_box(facts: BoxFacts) -> BoxView:
    box, run, (status, message) = facts.box, _main_run(facts), status_of(facts)
    attempt = facts.delegation.attempt if facts.delegation else None
    if run and attempt and attempt.number != run.attempt and attempt.kind is not AttemptKind.BY_HAND:
        run = None  # The latest attempt has had no run, and must not show the result of an earlier one.
    return BoxView(
        **box.model_dump(include={"id", "name", "image", "workspace", "size", "state", "labels", "created_at"}),
        node=box.node or ("" if box.driver == "nomad" else _HOST),
        node_lost=box.node_lost and box.state is not State.ARCHIVED,
        parent=facts.parent,
        status=status,
        message=message,
        log=bool(facts.runs),
        task=facts.delegation.task.text if facts.delegation else run and run.task,
        result=run and run.result,
        exit_code=run and run.exit_code,
        cost_usd=_bill(facts).cost_usd if _main_run(facts) or facts.usages else None,
    )


def by_family(boxes: list[BoxView]) -> list[tuple[BoxView, bool]]:
    """In the same order, but with each child just after its parent, if that is among them. True marks those."""
    children: dict[str | None, list[BoxView]] = {it.name: [] for it in boxes}
    tops: list[BoxView] = []
    for box in boxes:
        children.get(box.parent, tops).append(box)
    return [(it, it is not top) for top in tops for it in (top, *children[top.name])]


def view_detail(facts: BoxFacts, asks: list[Ask], contacts: list[Contact], ports: dict[int, str]) -> BoxDetail:
    run, bill, receipt = _main_run(facts), _bill(facts), None
    delegation, save = facts.delegation, facts.save
    if run:
        receipt = RunView(
            **run.model_dump(
                include={"number", "attempt", "reason", "last_message", "started_at", "ended_at", "denials", "notices"}
            ),
            **view_branch(facts),
            commits=save.commits if save else [],
            retries=delegation.attempt.retries_used if delegation else 0,
            steps=[
                StepView(step=it.role, run=it.number, outcome=it.outcome, output=it.result)
                for it in facts.runs
                if it.role in STEPS and (it.role in ("clone", "setup") or it.number > run.number)
            ],
            resets_at=run.resets_at if run.rate_limited else None,
            cwd=run.options.cwd,
            tokens=bill.tokens._asdict(),
            unpriced_models=bill.unpriced,
            files=save and save.files,
            outputs=save.outputs if save else [],
            hosts=sorted({contact.host for contact in contacts if contact.outcome == "contacted"}),
            asks=[
                it.model_dump(include={"id", "question", "answer"}) | {"assumed": it.assumed}
                for it in asks
                if delegation or it.run_id == run.id
            ],
            check=view_latest_check(facts),
            file_count=save.file_count if save else 0,
            left_out=save.left_out if save else [],
            other_repositories=save.other_repositories if save else [],
            question=question_of(facts),
        )
    settings = facts.box.model_dump(include={"egress", "always_on", "suspend_at", "delete_at", "max_cost", "spawn"})
    settings["children_cost_usd"] = round(facts.box.children_spent, 8)
    ending = None if facts.busy else ending_of(facts)
    failed = ending is not None and ending.status in BAD_OUTCOMES
    return BoxDetail(
        **dict(view_box(facts)),
        **settings,
        ports=ports,
        run=receipt,
        failed=failed,
        changed_nothing=bool(facts.errand and facts.errand.changed_nothing),
        busy=facts.busy,
        batch=delegation and delegation.task.batch_id,
    )


def view_branch(facts: BoxFacts) -> dict[str, Any]:
    delegation, save = facts.delegation, facts.save
    if not (delegation and save and save.head_commit):
        return {**dict.fromkeys(("repository", "branch", "base_commit", "head_commit")), "pushed": False}
    return {
        **save.model_dump(include={"base_commit", "head_commit"}),
        "repository": from_home(save.repository or ""),
        "branch": delegation.task.branch,
        "pushed": delegation.errand.pushed_commit == save.head_commit,
    }


def view_schedule(it: Schedule) -> ScheduleView:
    facts = it.model_dump(include={"name", "tasks", "next_at", "last_at", "failure"})
    return ScheduleView(**facts, **it.timing.model_dump(exclude={"days"}), when=str(Timetable(it.timing)))


def view_removed(box: Box) -> BoxDetail:
    """From the record that the box had, since nothing else is left of it."""
    gone = {
        "state": State.OFF,
        "status": Status.CANCELLED,
        "message": "it was removed",
        "removed": True,
        "failed": True,
    }
    return view_detail(BoxFacts(box), [], [], {}).model_copy(update=gone)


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


def view_home(home: Home) -> HomeView:
    return HomeView(**home.model_dump(exclude={"user_id", "workspace"}), workspace=home.workspace or None)


def view_ask(ask: Ask, box_name: str) -> AskView:
    end = min(filter(None, (ask.expires_at, ask.unanswered_at)), default=None)
    default = (end == ask.unanswered_at and ask.fallback) or ask.default_answer if end else None
    facts = ask.model_dump(include={"id", "question", "kind", "options", "created_at"})
    return AskView(box=box_name, expires_at=end, default=default, **facts)


def view_events(found: EventPage | Page) -> dict[str, Any]:
    numbered = enumerate(found.lines, found.first) if isinstance(found, Page) else found.events
    events = [{"seq": number, "data": line} for number, line in numbered]
    return {"events": events, "next": found.next, "truncated": found.truncated}
