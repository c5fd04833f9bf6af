"""A task's attempts, as its owner sees them."""

from dataclasses import replace

from hopd.api.receipts import AttemptView
from hopd.api.vocabulary import Status
from hopd.fleet.billing.budgets import Bill
from hopd.fleet.saves.history import History
from hopd.fleet.views.results import view_check
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Snapshot, Usage
from hopd.store.task_records import Attempt, Phase


def view_attempts(history: History, usages: list[Usage], disks: list[Snapshot]) -> list[AttemptView]:
    snapshots = {disk.attempt: disk.name for disk in disks}
    return [_view(history, attempt, usages, snapshots.get(attempt.number)) for attempt in history.attempts]


def _usages_of(history: History, attempt: Attempt, usages: list[Usage]) -> list[Usage]:
    own_runs = {run.id for run in history.runs if run.attempt == attempt.number}
    return [usage for usage in usages if usage.run_id in own_runs]


def _view(history: History, attempt: Attempt, usages: list[Usage], snapshot: str | None) -> AttemptView:
    work, save = history.work_of(attempt), history.save_of(attempt)
    check = next((run for run in reversed(history.steps_of(attempt)) if run.role == "check"), None)
    bill = Bill.of(_usages_of(history, attempt, usages))
    head_commit = save.head_commit if save else None
    return AttemptView(
        **attempt.model_dump(
            include={"number", "kind", "parent", "prompt", "timeout", "reason", "created_at", "ended_at"}
        ),
        model=attempt.options.model,
        status=attempt.outcome or Status.WORKING,
        run=work.number if work else None,
        result=work.result if work else None,
        conversation=work.conversation if work else None,
        cost_usd=bill.cost_usd,
        tokens=bill.tokens._asdict(),
        check=view_check(attempt, save, work, check),
        review=attempt.review,
        saved=save is not None and not save.has_failed,
        base_commit=save.base_commit if save else None,
        head_commit=head_commit,
        snapshot=snapshot,
        ref=f"refs/attempts/{attempt.number}" if head_commit else None,
    )


def as_of_attempt(facts: BoxFacts, history: History, attempt: Attempt) -> BoxFacts:
    """Returns the box's facts with only that attempt's runs, bill and save, and with its outcome as the task's."""
    assert facts.delegation
    errand = facts.delegation.errand
    is_under_way = attempt.outcome is None
    if not is_under_way:
        ending = attempt.model_dump(include={"outcome", "reason", "ended_at"})
        errand = errand.model_copy(update={"phase": Phase.FINISHED, "changed_nothing": False, **ending})
    facts = replace(
        facts,
        runs=history.steps_of(attempt),
        earlier_seconds=0,
        usages=_usages_of(history, attempt, facts.usages),
        delegation=replace(facts.delegation, errand=errand, attempt=attempt, save=history.save_of(attempt)),
    )
    if is_under_way:
        return facts
    # What the box has said or asked since is no part of how the attempt went.
    box = facts.box.model_copy(update={"reported_at": 0, "noted_at": 0, "off_reason": ""})
    return replace(facts, box=box, busy=False, ask=None)
