"""What a task's result is worth: its check, what was assumed on the way, and what its agent still asks."""

from typing import Literal

from pydantic import BaseModel

from hopd.fleet.runs.status import closing_question
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Run, Status
from hopd.store.task_records import Attempt, Save

CheckState = Literal["not run", "running", "passed", "failed", "cancelled"]


class CheckView(BaseModel):
    command: str
    state: CheckState
    passed: bool | None = None
    exit_code: int | None = None
    output: str | None = None
    run: int | None = None
    commit: str | None = None
    """The one that it ran on."""
    in_place: bool = False
    """It ran in the task's own box, and not in a clean machine."""
    base_fails: bool | None = None
    """Whether it fails without the work too. That is tried only if it has failed."""
    changed_files: list[str] = []
    """The tests, and the files that define the check, that the work has changed."""
    notices: list[str] = []


class Assumption(BaseModel):
    """A question that its owner did not answer in time."""

    question: str
    assumed: str


def view_check(attempt: Attempt, save: Save | None, work: Run | None, check: Run | None) -> CheckView | None:
    if not attempt.check_command:
        return None
    own_save = save if save and save.attempt == attempt.number else None
    view = CheckView(
        command=attempt.check_command, state="not run", changed_files=own_save.check_files if own_save else []
    )
    if work is None or check is None or check.attempt != attempt.number:
        return view
    view.run, view.in_place, view.notices = check.number, check.machine_id is None, check.notices
    view.commit = own_save.head_commit if own_save else None
    if check.outcome is None:
        view.state = "running"
        return view
    view.passed = None if check.outcome is Status.CANCELLED or check.cut_short else check.outcome is Status.DONE
    view.state = "cancelled" if view.passed is None else "passed" if view.passed else "failed"
    view.exit_code, view.output, view.base_fails = check.exit_code, check.result, attempt.base_fails
    return view


def view_latest_check(facts: BoxFacts) -> CheckView | None:
    if facts.delegation is None:
        return None
    return view_check(facts.delegation.attempt, facts.save, facts.latest("delegated"), facts.latest("check"))


def question_of(facts: BoxFacts) -> str | None:
    """That of a task's agent, once it is done."""
    run = facts.latest("delegated")
    return closing_question(run.result or "") if run and run.conversation and run.outcome is Status.DONE else None
