"""Tells an agent how its last result was judged. That happens after its run has ended, so it cannot know by itself."""

from hopd.api.vocabulary import AttemptKind, Status
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.prompts import asking_for_a_fix, what_failed
from hopd.fleet.errands.verdicts import asking_for_changes, findings_of
from hopd.fleet.runs.exact_end import MOST_BYTES, MOST_LINES
from hopd.fleet.runs.transcripts import Transcripts
from hopd.store.records import Run
from hopd.store.task_records import Attempt


def prompt_for_a_fix(errand: ErrandUnderWay, transcripts: Transcripts) -> str:
    """Returns the prompt that hands back a review's findings, or the end of a failed check's output."""
    attempt = errand.attempt
    if attempt.review and attempt.needs_changes:
        return asking_for_changes(attempt.review)
    failed = errand.facts.judgement
    assert failed
    return asking_for_a_fix(
        errand.facts, failed, _command(errand, attempt, failed), _output(errand, transcripts, failed)
    )


def note_for_a_follow_up(errand: ErrandUnderWay, transcripts: Transcripts) -> str:
    """Returns what was wrong with the result that a follow-up goes on from. It is empty if nothing was.

    The note asks for nothing, because the owner's own words say what is to be done.
    """
    attempt = errand.attempt
    if attempt.kind is not AttemptKind.FOLLOW_UP or attempt.parent is None:
        return ""
    parent = errand.history.attempts[attempt.parent - 1]
    if parent.review and parent.needs_changes:
        return f"A note from hopd. A reviewer has read your work, and found this.\n\n{findings_of(parent.review)}"
    checks = [run for run in errand.history.steps_of(parent) if run.role in ("refresh", "check")]
    has_failed = bool(checks) and checks[-1].outcome in (Status.FAILED, Status.TIMED_OUT)
    if not has_failed or attempt.check_command != parent.check_command:
        return ""
    failed = checks[-1]
    failure = what_failed(failed, _command(errand, parent, failed))
    return f"A note from hopd. {failure} The end of its output:\n\n{_output(errand, transcripts, failed)}"


def _command(errand: ErrandUnderWay, attempt: Attempt, failed: Run) -> str:
    if failed.role == "check":
        return errand.exact(attempt.check_command, attempt.sealed_check)
    return errand.exact_plan.setup or ""


def _output(errand: ErrandUnderWay, transcripts: Transcripts, failed: Run) -> str:
    """Returns the end of the run's output, with any secrets still in it."""
    masked_output = "\n".join(transcripts.last_lines(errand.box, failed, MOST_LINES))[-MOST_BYTES:]
    return errand.exact(masked_output, failed.sealed_result or None)
