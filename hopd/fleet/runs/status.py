"""Works out a box's status and message from its records. They are never stored, so nothing else can set them."""

import time
from typing import NamedTuple

from hopd.core.errors import UsageError, suggest
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Run, State, Status
from hopd.store.task_records import Phase

BAD_OUTCOMES = (Status.FAILED, Status.CANCELLED, Status.TIMED_OUT, Status.RATE_LIMITED)
_QUESTION_WITHIN = 20_000


class BoxStatus(NamedTuple):
    status: Status
    message: str = ""


def parse_statuses(given: list[str]) -> list[Status]:
    """Each word may be several, joined by commas."""
    names = [name.strip().lower() for words in given for name in words.split(",")]
    for name in names:
        if name not in list(Status):
            raise UsageError(f"there is no status {name[:40]!r}", suggest(name, Status, f"use {', '.join(Status)}"))
    return [Status(name) for name in names]


def status_of(facts: BoxFacts) -> BoxStatus:
    """What a box reports of itself cannot hide an open question, end its work, or make failed work look good."""
    box, ending = facts.box, ending_of(facts)
    reported, remark = current_report(facts), _latest_remark(facts)
    if facts.ask:
        status, message = Status.NEEDS_YOU, facts.ask.question
    elif box.state is State.QUEUED:
        status, message = Status.IDLE, box.note
    elif stalled := next((run.stalled for run in facts.runs if run.stalled and not run.outcome), None):
        status, message = Status.NEEDS_YOU, stalled
    elif facts.errand and facts.errand.phase is Phase.PARKED:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(facts.errand.resume_at))
        status, message = Status.RATE_LIMITED, f"usage limit reached; it goes on by itself at {when}"
    elif facts.busy:
        status, message = reported if reported is Status.NEEDS_YOU else Status.WORKING, remark or ""
    elif ending and ending.status in BAD_OUTCOMES:
        status, message = ending.status, join_messages(ending.message, remark)
    else:
        status, message = ending or BoxStatus(Status.IDLE)
        status, message = reported or status, message if remark is None else remark
    is_stuck = (box.state is State.OFF and not facts.busy) or (box.state is State.SUSPENDED and box.wake)
    if is_stuck and not facts.ask:
        message = join_messages(message, box.off_reason)
    if box.node_lost and box.state is not State.ARCHIVED:
        message = join_messages(f"its node {box.node} is lost", message)
    return BoxStatus(status, message)


def ending_of(facts: BoxFacts) -> BoxStatus | None:
    """How the box's task ended, or else its latest run. No other run changes how a task went."""
    errand = facts.errand
    ended = [run for run in facts.runs if run.outcome and run.role in ("own", "turn")]
    if errand and errand.outcome:
        turn = next((run for run in ended[-1:] if run.session_id and run.session_id == facts.active_session), None)
        reply = turn and errand.outcome is Status.DONE and ending_of_run(turn, can_reply=True)
        return reply if reply and reply.status is Status.NEEDS_YOU else BoxStatus(errand.outcome, errand.reason)
    if not ended:
        return None
    # Of runs that overlapped, the last to start and the last to end both count, and a failure wins.
    last_to_end = max(ended, key=lambda run: run.ended_at or 0)
    run = ended[-1] if ended[-1].outcome in BAD_OUTCOMES else last_to_end
    return ending_of_run(run, can_reply=run.session_id == facts.active_session)


def ending_of_run(run: Run, *, can_reply: bool = False) -> BoxStatus:
    """`can_reply` says that the run's session is still active."""
    outcome = run.outcome or Status.FAILED
    if run.role == "turn" and outcome is Status.DONE and (question := closing_question(run.result or "")):
        if can_reply:
            return BoxStatus(Status.NEEDS_YOU, join_messages(run.last_message, question))
        return BoxStatus(Status.IDLE, run.last_message)
    return BoxStatus(outcome, join_messages(run.reason, run.last_message))


def current_report(facts: BoxFacts) -> Status | None:
    """What the box last reported with `box-guest status`, unless its work has moved on since."""
    return facts.box.reported_status if facts.box.reported_at > _last_moved_on(facts) else None


def _latest_remark(facts: BoxFacts) -> str | None:
    """The box's own message or the daemon's note, whichever is later, unless the work has moved on since."""
    box = facts.box
    moment, remark = max((box.reported_at, box.reported_message), (box.noted_at, box.note))
    return remark if moment > _last_moved_on(facts) else None


def _last_moved_on(facts: BoxFacts) -> float:
    """When a run last started or ended, or the delegation ended."""
    moments = [run.ended_at or run.started_at for run in facts.runs]
    return max([*moments, (facts.errand and facts.errand.ended_at) or 0])


def join_messages(*messages: str | None) -> str:
    """Leaves out those that are empty, or that an earlier one already says."""
    joined = ""
    for message in messages:
        if message and message not in joined:
            joined = f"{joined}; {message}" if joined else message
    return joined


def closing_question(result: str) -> str | None:
    """The last line that asks something, if only a list of choices follows it."""
    for line in reversed(result[-_QUESTION_WITHIN:].strip().splitlines()[-20:]):
        words = line.strip()
        if words.rstrip("*_`\"')").endswith(("?", "\uff1f")):
            return words[:500]
        if words and not (words[0] in "-*•" or words[0].isdigit()):
            break
    return None
