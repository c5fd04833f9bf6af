"""Works out a box's status and message from its records. They are never stored, so nothing else can set them."""

import time
from typing import NamedTuple

from hopd.api.vocabulary import State, Status
from hopd.core.errors import UsageError, suggest
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Run
from hopd.store.task_records import Phase

BAD_OUTCOMES = (Status.FAILED, Status.CANCELLED, Status.TIMED_OUT, Status.RATE_LIMITED)
_QUESTION_WITHIN = 20_000
"""How many characters at the end of a result are searched for a closing question."""


class BoxStatus(NamedTuple):
    status: Status
    message: str = ""


def parse_statuses(words: list[str]) -> list[Status]:
    """Returns the statuses that the words name. One word may name several, joined by commas."""
    names = [name.strip().lower() for word in words for name in word.split(",")]
    for name in names:
        if name not in list(Status):
            raise UsageError(f"there is no status {name[:40]!r}", suggest(name, Status, f"use {', '.join(Status)}"))
    return [Status(name) for name in names]


def status_of(facts: BoxFacts) -> BoxStatus:
    """Returns the status of the box's work, with a message that also says if its machine is stuck or lost."""
    box = facts.box
    status, message = _status_of_work(facts)
    is_off_and_idle = box.state is State.OFF and not facts.busy
    waits_to_wake = box.state is State.SUSPENDED and box.wake
    if (is_off_and_idle or waits_to_wake) and not facts.ask:
        message = join_messages(message, box.off_reason)
    if box.node_lost and box.state is not State.ARCHIVED:
        message = join_messages(f"its node {box.node} is lost", message)
    return BoxStatus(status, message)


def _status_of_work(facts: BoxFacts) -> BoxStatus:
    """Returns the first status that applies.

    What a box reports of itself cannot hide an open question, end its work, or make failed work look good.
    """
    if facts.ask:
        return BoxStatus(Status.NEEDS_YOU, facts.ask.question)
    if facts.hold:
        has_begun = facts.busy and facts.box.state is not State.QUEUED
        return BoxStatus(Status.WORKING if has_begun else Status.IDLE, facts.hold)
    if facts.box.state is State.QUEUED:
        return BoxStatus(Status.IDLE, _what_it_awaits(facts) or facts.box.note)
    for run in facts.runs:
        if run.stalled and not run.outcome:
            return BoxStatus(Status.NEEDS_YOU, run.stalled)
    if facts.errand and facts.errand.phase is Phase.PARKED:
        when = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(facts.errand.resume_at))
        return BoxStatus(Status.RATE_LIMITED, f"usage limit reached; the task goes on by itself at {when}")
    reported = current_report(facts)
    remark = _latest_remark(facts)
    if facts.busy:
        status = Status.NEEDS_YOU if reported is Status.NEEDS_YOU else Status.WORKING
        return BoxStatus(status, remark or "")
    ending = ending_of(facts) or BoxStatus(Status.IDLE)
    if ending.status in BAD_OUTCOMES:
        return BoxStatus(ending.status, join_messages(ending.message, remark))
    return BoxStatus(reported or ending.status, ending.message if remark is None else remark)


def _what_it_awaits(facts: BoxFacts) -> str:
    """Says why a queued task waits for the one that it comes after, or returns "" if it does not."""
    first = facts.awaited
    if first is None or (facts.errand and facts.errand.restores):
        return ""
    if first.outcome is None:
        return f"waiting for {first.name}"
    if first.outcome is not Status.DONE and first.is_in_the_trash:
        return f"waiting for {first.name}, which is in the trash; restore it, and then retry or continue it"
    if first.outcome is not Status.DONE:
        return f"waiting for {first.name}, which ended as {first.outcome}; it starts if a retry or a follow-up succeeds"
    if first.needs_changes:
        return f"waiting for {first.name}, whose reviewer asks for changes; it starts if a follow-up is approved"
    return f"waiting for {first.name}, which has a question" if first.has_a_question else ""


def ending_of(facts: BoxFacts) -> BoxStatus | None:
    """Returns how the box's task ended, or else how its latest run did. No other run changes how a task went."""
    errand = facts.errand
    ended = [run for run in facts.runs if run.outcome and run.role in ("own", "turn")]
    if errand and errand.outcome:
        # A task that is done gives way only to a question that the agent has since asked in the active session.
        if errand.outcome is Status.DONE and ended and _is_in_the_active_session(ended[-1], facts):
            reply = ending_of_run(ended[-1], can_reply=True)
            if reply.status is Status.NEEDS_YOU:
                return reply
        return BoxStatus(errand.outcome, errand.reason)
    if not ended:
        return None
    # When runs overlapped, the last to start and the last to end both count, and a failure wins.
    last_to_start = ended[-1]
    last_to_end = max(ended, key=lambda run: run.ended_at or 0)
    run = last_to_start if last_to_start.outcome in BAD_OUTCOMES else last_to_end
    return ending_of_run(run, can_reply=run.session_id == facts.active_session)


def _is_in_the_active_session(run: Run, facts: BoxFacts) -> bool:
    return bool(run.session_id) and run.session_id == facts.active_session


def ending_of_run(run: Run, *, can_reply: bool = False) -> BoxStatus:
    """Returns how one run ended.

    `can_reply` says that the run's session is still active. A turn that ends with a question then needs its owner.
    """
    outcome = run.outcome or Status.FAILED
    is_a_finished_turn = run.role == "turn" and outcome is Status.DONE
    question = closing_question(run.result or "") if is_a_finished_turn else None
    if question:
        if can_reply:
            return BoxStatus(Status.NEEDS_YOU, join_messages(run.last_message, question))
        return BoxStatus(Status.IDLE, run.last_message)
    return BoxStatus(outcome, join_messages(run.reason, run.last_message))


def current_report(facts: BoxFacts) -> Status | None:
    """Returns what the box last reported with `box-guest status`, unless its work has moved on since."""
    return facts.box.reported_status if facts.box.reported_at > _last_moved_on(facts) else None


def _latest_remark(facts: BoxFacts) -> str | None:
    """Returns the box's own message or the daemon's note, whichever is later, unless the work has moved on since."""
    box = facts.box
    moment, remark = max((box.reported_at, box.reported_message), (box.noted_at, box.note))
    return remark if moment > _last_moved_on(facts) else None


def _last_moved_on(facts: BoxFacts) -> float:
    """Returns when a run last started or ended, or the delegation ended, whichever is latest."""
    moments = [run.ended_at or run.started_at for run in facts.runs]
    errand_ended_at = facts.errand.ended_at if facts.errand else None
    return max([*moments, errand_ended_at or 0])


def join_messages(*messages: str | None) -> str:
    """Joins the messages with semicolons. It leaves out any that is empty, or that an earlier one already says."""
    joined = ""
    for message in messages:
        if message and message not in joined:
            joined = f"{joined}; {message}" if joined else message
    return joined


def closing_question(result: str) -> str | None:
    """Returns the last line of an agent's result that asks something, if at most a list of choices follows it."""
    last_lines = result[-_QUESTION_WITHIN:].strip().splitlines()[-20:]
    for line in reversed(last_lines):
        text = line.strip()
        if not text:
            continue
        if text.rstrip("*_`\"')").endswith(("?", "\uff1f")):
            return text[:500]
        is_a_list_item = text[0] in "-*•" or text[0].isdigit()
        if not is_a_list_item:
            break
    return None
