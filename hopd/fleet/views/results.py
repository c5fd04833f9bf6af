"""What a task's result is worth: its check, its review, and what its agent still asks."""

from hopd.api.receipts import CheckView
from hopd.api.reviews import Review
from hopd.api.vocabulary import AttemptKind, Status
from hopd.fleet.errands.verdicts import not_reviewed
from hopd.fleet.runs.status import closing_question
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Run
from hopd.store.task_records import Attempt, Save


def view_check(attempt: Attempt, save: Save | None, work: Run | None, check: Run | None) -> CheckView | None:
    if not attempt.check_command:
        return None
    own_save = save if save and save.attempt == attempt.number else None
    view = CheckView(
        command=attempt.check_command, state="not run", changed_files=own_save.check_files if own_save else []
    )
    if work is None or check is None or check.attempt != attempt.number:
        return view
    view.run = check.number
    view.in_place = check.machine_id is None
    view.notices = check.notices
    view.commit = own_save.head_commit if own_save else None
    if check.outcome is None:
        view.state = "running"
        return view
    if check.outcome is Status.CANCELLED or check.cut_short:
        view.state = "cancelled"
    else:
        view.passed = check.outcome is Status.DONE
        view.state = "passed" if view.passed else "failed"
    view.exit_code = check.exit_code
    view.output = check.result
    view.base_fails = attempt.base_fails
    return view


def view_latest_check(facts: BoxFacts) -> CheckView | None:
    if facts.delegation is None:
        return None
    return view_check(facts.delegation.attempt, facts.save, facts.latest("delegated"), facts.latest("check"))


def view_review(facts: BoxFacts) -> Review | None:
    """Returns the review of the task's latest attempt. One that was asked for and never made says so."""
    delegation = facts.delegation
    if delegation is None:
        return None
    if delegation.attempt.review or not delegation.task.plan.review or facts.busy:
        return delegation.attempt.review
    is_by_hand = delegation.attempt.kind is AttemptKind.BY_HAND
    return not_reviewed("the work was changed by hand" if is_by_hand else "the task ended before its review")


def question_of(facts: BoxFacts) -> str | None:
    """Returns the question with which the task's agent ended, if it is done and asked one."""
    run = facts.latest("delegated")
    return closing_question(run.result or "") if run and run.conversation and run.outcome is Status.DONE else None
