"""Makes the replies of `hopd.api` from the store's records."""

import shlex
import socket
from typing import Any, Literal

from box_guest.agents import load_adapter
from hopd.api.account import HomeView
from hopd.api.batches import ScheduleView, SkippedTask
from hopd.api.boxes import BoxView
from hopd.api.copies import SnapshotView
from hopd.api.forges import ForgeView
from hopd.api.network import ContactView
from hopd.api.pull_requests import MergedBranch, PullRequestView
from hopd.api.receipts import BoxDetail, RunView, StepView
from hopd.api.runs import AskView, Event, Events, SessionView
from hopd.api.vocabulary import AttemptKind, State, Status
from hopd.fleet.base.timetable import Timetable
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.runs.status import BAD_OUTCOMES, ending_of, status_of
from hopd.fleet.saves.save_format import from_home
from hopd.fleet.sessions.session_log import EventPage
from hopd.fleet.views.results import question_of, view_latest_check, view_review
from hopd.store.forge_records import StoredForge
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Ask, Box, Contact, Home, Run, Schedule, Session, Snapshot
from hopd.store.transcripts import Page

_HOST = socket.gethostname()
STEPS = ("clone", "setup", "prepare", "refresh", "base", "hook", "push", "then")
"""The roles of the runs around a task's own run and its check."""


def _bill(facts: BoxFacts) -> Bill:
    """Returns the bill of the main run. For a task or a session, that is the bill of the whole box."""
    run = facts.main_run
    if run and run.role == "own":
        return Bill.of(usage for usage in facts.usages if usage.run_id == run.id)
    return Bill.of(facts.usages)


def view_box(facts: BoxFacts) -> BoxView:
    box, delegation = facts.box, facts.delegation
    status, message = status_of(facts)
    run = facts.main_run
    has_a_bill = run is not None or bool(facts.usages)
    task = run.task if run else None
    if delegation:
        task = delegation.task.text
        attempt = delegation.attempt
        if run and attempt.number != run.attempt and attempt.kind is not AttemptKind.BY_HAND:
            run = None  # The latest attempt has had no run, and must not show the result of an earlier one.
    return BoxView(
        id=box.id,
        name=box.name,
        image=box.image,
        workspace=box.workspace,
        size=box.size,
        state=box.state,
        labels=box.labels,
        created_at=box.created_at,
        node=box.node or ("" if box.driver == "nomad" else _HOST),
        node_lost=box.node_lost and box.state is not State.ARCHIVED,
        parent=facts.parent,
        pull_request=view_pull_request(facts),
        status=status,
        message=message,
        log=bool(facts.runs),
        task=task,
        result=run.result if run else None,
        exit_code=run.exit_code if run else None,
        cost_usd=_bill(facts).cost_usd if has_a_bill else None,
    )


def view_pull_request(facts: BoxFacts) -> PullRequestView | None:
    pull = facts.pull
    if pull is None:
        return None
    is_its_own = pull.box_id == facts.box.id
    return PullRequestView(
        **pull.model_dump(include={"url", "number", "state"}),
        rounds=pull.rounds if is_its_own else 0,
        is_followed=is_its_own and pull.is_followed and pull.state == "open",
        notices=pull.shown_notices if is_its_own else [],
    )


def _view_merged(facts: BoxFacts) -> list[MergedBranch]:
    """Returns what has become of each branch. One counts as merged only once the task has ended with it in."""
    errand = facts.errand
    if errand is None or errand.combination is None:
        return []
    is_whole = errand.combination.is_whole and errand.combination.arranged_for is not None
    has_ended = errand.outcome is not None or errand.only_pushes
    state: Literal["merged", "pending"] = "merged" if is_whole and has_ended else "pending"
    return [
        MergedBranch(
            name=part.name, commit=part.commit, state="left out" if part.left_out else state, reason=part.left_out
        )
        for part in errand.combination.parts
    ]


def view_forge(forge: StoredForge) -> ForgeView:
    fields = forge.model_dump(include={"host", "kind", "api", "account", "last_failure"})
    return ForgeView(**fields, workspace=forge.workspace or None)


def by_family(boxes: list[BoxView]) -> list[tuple[BoxView, bool]]:
    """Moves each child to just after its parent, if that is listed. Returns each box, and whether it was so moved."""
    children: dict[str | None, list[BoxView]] = {box.name: [] for box in boxes}
    top_level: list[BoxView] = []
    for box in boxes:
        children.get(box.parent, top_level).append(box)
    ordered = []
    for parent in top_level:
        ordered.append((parent, False))
        ordered += [(child, True) for child in children[parent.name]]
    return ordered


def view_detail(facts: BoxFacts, asks: list[Ask], contacts: list[Contact], ports: dict[int, str]) -> BoxDetail:
    run = facts.main_run
    ending = None if facts.busy else ending_of(facts)
    return BoxDetail(
        **dict(view_box(facts)),
        **facts.box.model_dump(include={"egress", "always_on", "suspend_at", "delete_at", "max_cost", "spawn"}),
        children_cost_usd=round(facts.box.children_spent, 8),
        ports=ports,
        run=_view_run(facts, run, asks, contacts) if run else None,
        failed=ending is not None and ending.status in BAD_OUTCOMES,
        changed_nothing=bool(facts.errand and facts.errand.changed_nothing),
        merged=_view_merged(facts),
        busy=facts.busy,
        batch=facts.delegation.task.batch_id if facts.delegation else None,
    )


def _view_run(facts: BoxFacts, run: Run, asks: list[Ask], contacts: list[Contact]) -> RunView:
    delegation, save = facts.delegation, facts.save
    bill = _bill(facts)
    # A step after the run belongs to it only if it is the newer. Otherwise it is an earlier attempt's.
    steps = [
        StepView(step=step.role, run=step.number, outcome=step.outcome, output=step.result)
        for step in facts.runs
        if step.role in ("clone", "setup") or (step.role in STEPS and step.number > run.number)
    ]
    own_asks = asks if delegation else [ask for ask in asks if ask.run_id == run.id]
    return RunView(
        **run.model_dump(
            include={"number", "attempt", "reason", "last_message", "started_at", "ended_at", "denials", "notices"}
        ),
        **view_branch(facts),
        pull_request=view_pull_request(facts),
        commits=save.commits if save else [],
        earlier_seconds=facts.earlier_seconds,
        retries=delegation.attempt.retries_used if delegation else 0,
        steps=steps,
        resets_at=run.resets_at if run.rate_limited else None,
        cwd=run.options.cwd,
        open_command=_open_command(facts, run),
        tokens=bill.tokens._asdict(),
        unpriced_models=bill.unpriced,
        files=save.files if save else None,
        outputs=save.outputs if save else [],
        hosts=sorted({contact.host for contact in contacts if contact.outcome == "contacted"}),
        asks=[
            {"id": ask.id, "question": ask.question, "answer": ask.answer, "assumed": ask.assumed} for ask in own_asks
        ],
        check=view_latest_check(facts),
        review=view_review(facts),
        file_count=save.file_count if save else 0,
        left_out=save.left_out if save else [],
        other_repositories=save.other_repositories if save else [],
        question=question_of(facts),
    )


def _open_command(facts: BoxFacts, run: Run) -> str | None:
    steering = load_adapter(run.agent).steering
    if not (steering and run.conversation) or facts.box.state in (State.ARCHIVED, State.QUEUED):
        return None
    return f"cd {shlex.quote(run.options.cwd or '.')} && {steering.command_to_open(run.conversation)}"


def view_branch(facts: BoxFacts) -> dict[str, Any]:
    """Returns the fields of a receipt that say where the task's commits are."""
    delegation, save = facts.delegation, facts.save
    if not (delegation and save and save.head_commit):
        return {"pushed": False} | dict.fromkeys(
            ("repository", "branch", "base_commit", "head_commit", "pushed_branch")
        )
    return {
        "repository": from_home(save.repository or ""),
        "branch": delegation.task.branch,
        "base_commit": save.base_commit,
        "head_commit": save.head_commit,
        "pushed": delegation.errand.pushed_commit == save.head_commit,
        "pushed_branch": delegation.branch_on_origin if delegation.errand.pushed_commit else None,
    }


def view_removed(box: Box) -> BoxDetail:
    """Describes a box that is gone from the record that it had, since nothing else is left of it."""
    gone = {
        "state": State.OFF,
        "status": Status.CANCELLED,
        "message": "it was removed",
        "removed": True,
        "failed": True,
    }
    return view_detail(BoxFacts(box), [], [], {}).model_copy(update=gone)


def view_contact(contact: Contact) -> ContactView:
    return ContactView(**contact.model_dump(exclude={"box_id"}))


def view_schedule(schedule: Schedule) -> ScheduleView:
    return ScheduleView(
        **schedule.model_dump(include={"name", "tasks", "next_at", "last_at", "failure", "overlap", "is_paused"}),
        **schedule.timing.model_dump(exclude={"days"}),
        when=str(Timetable(schedule.timing)),
        skipped=view_skips(schedule, since=schedule.last_at or 0),
    )


def view_skips(schedule: Schedule, since: float) -> list[SkippedTask]:
    skips = [skip for skip in schedule.skips if skip.skipped_at >= since]
    return [SkippedTask(schedule=schedule.name, **skip.model_dump()) for skip in skips]


def view_session(session: Session, box_name: str, turns_waiting: int) -> SessionView:
    return SessionView(
        **session.model_dump(include={"state", "reason", "created_at"}),
        **session.options.model_dump(include={"model", "effort"}),
        session=session.id,
        box=box_name,
        turns_waiting=turns_waiting,
    )


def view_snapshot(snapshot: Snapshot) -> SnapshotView:
    return SnapshotView(**snapshot.model_dump(include=set(SnapshotView.model_fields)))


def view_home(home: Home) -> HomeView:
    return HomeView(**home.model_dump(exclude={"user_id", "workspace"}), workspace=home.workspace or None)


def view_ask(ask: Ask, box_name: str) -> AskView:
    deadlines = [moment for moment in (ask.expires_at, ask.unanswered_at) if moment]
    deadline = min(deadlines, default=None)
    facts = ask.model_dump(include={"id", "question", "kind", "options", "created_at"})
    return AskView(box=box_name, expires_at=deadline, default=_answer_at(deadline, ask), **facts)


def _answer_at(deadline: float | None, ask: Ask) -> str | None:
    """Returns what the asker gets if nobody has answered by its first deadline."""
    if deadline is None:
        return None
    if deadline == ask.unanswered_at and ask.fallback:
        return ask.fallback
    return ask.default_answer


def view_events(page: EventPage | Page) -> Events:
    numbered = enumerate(page.lines, page.first) if isinstance(page, Page) else page.events
    events = [Event(seq=number, data=line) for number, line in numbered]
    return Events(events=events, next=page.next, truncated=page.truncated)
