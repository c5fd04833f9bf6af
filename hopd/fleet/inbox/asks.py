"""Questions from a box to its owner. The daemon holds them, so they outlive whatever asked."""

import json
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from hopd.api.vocabulary import AskKind, Status
from hopd.core.errors import RefusedError, UsageError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.inbox.notifications import Notifier
from hopd.store.queries import Store
from hopd.store.records import Ask, AskState, Box
from hopd.store.task_records import Phase

MAX_QUESTION = 8000
MAX_OPTIONS = 32
MAX_OPTION = 200
MAX_OPEN = 32
_APPROVAL_LIFE = 3600
_HISTORY = 1000
"""How many finished questions are kept for each box."""
_OWN_JUDGEMENT = (
    "The owner did not answer in time. Use your own judgement, and say in your last message what you chose."
)


@dataclass(frozen=True)
class Question:
    text: str
    kind: AskKind
    options: list[str]
    deadline: float | None = None
    run_id: str | None = None
    has_default: bool = False
    """Whether the asker has an answer of its own to go on with if the owner gives none."""
    default: str | None = None
    """The asker's own answer, which is stored only to be shown."""
    host: str | None = None
    """What a question from the daemon is about: a host that the box wants to reach, or a budget.

    Only the daemon sets this, so a box can neither forge nor join a question about its egress.
    """
    is_closing: bool = False
    """Whether this is the last message of a task that changed nothing. Its answer becomes a follow-up."""


@dataclass
class Asks:
    _store: Store
    _typed: TypedText
    _notifier: Notifier
    _events: Events
    _clock: Clock

    def __post_init__(self) -> None:
        self._askers: Counter[str] = Counter()
        """The number of callers that are waiting for each question's answer, by the question's id."""

    async def pose(self, box: Box, question: Question) -> Ask:
        """Stores a question, notifies the box's owner, and returns the question's record.

        Asking the same question again returns the earlier record, until an asker has collected its answer.
        """
        options = _checked_options(question)
        stored_options = [self._typed.store(box, option) for option in options]
        options_hold_a_secret = any(option.sealed for option in stored_options)
        default = None if question.default is None else self._typed.store(box, question.default).masked[:MAX_OPTION]
        ask = Ask(
            id=f"q{secrets.token_hex(4)}",
            box_id=box.id,
            run_id=question.run_id,
            host=question.host,
            kind=question.kind,
            question=self._typed.store(box, question.text.strip()).masked,
            options=[option.masked for option in stored_options],
            sealed_options=self._typed.seal(box, json.dumps(options)) if options_hold_a_secret else None,
            blocking=question.host is None,
            is_closing=question.is_closing,
            created_at=self._clock(),
            expires_at=question.deadline,
            default_answer=default,
        )
        async with self._store.transaction():
            delegation = await self._store.delegations.of(box.id)
            if delegation and delegation.task.plan.answer_within and delegation.errand.phase is not Phase.FINISHED:
                unanswered_at = ask.created_at + delegation.task.plan.answer_within
                ask = ask.model_copy(update={"unanswered_at": unanswered_at, "fallback": _fallback(question)})
            for earlier in await self._store.asks.uncollected_like(ask):
                if self.exact_options(box, earlier) == options and not self._is_stale_approval(earlier):
                    await self._rejoin(earlier, ask)
                    return earlier
            return await self._add(box, ask)

    def _is_stale_approval(self, ask: Ask) -> bool:
        """Returns whether this is an approval, asked for outside any run, whose answer has lain uncollected too long.

        A yes that nobody came for must not approve the same words next week.
        """
        waited = self._clock() - ask.closed_at if ask.closed_at else 0
        return ask.kind == "approve" and ask.host is None and ask.run_id is None and waited > _APPROVAL_LIFE

    async def _rejoin(self, earlier: Ask, repeat: Ask) -> None:
        """Updates the earlier question's deadline, and whether it is blocking, for a repeat of that question."""
        expires_at = repeat.expires_at
        if self._askers[earlier.id]:  # With two askers waiting, the later of their deadlines applies.
            if expires_at is None or earlier.expires_at is None:
                expires_at = None
            else:
                expires_at = max(expires_at, earlier.expires_at)
        await self._store.asks.rejoin(earlier.id, expires_at, blocking=repeat.blocking)

    async def _add(self, box: Box, ask: Ask) -> Ask:
        # The daemon's questions about egress are counted apart, so that they cannot use up the box's own allowance.
        open_count = await self._store.asks.count_open(box.id, the_daemons=ask.host is not None)
        if open_count >= MAX_OPEN:
            raise RefusedError(f"this box already has {MAX_OPEN} open questions", "wait for an answer to one of them")
        # A run withdraws its questions when it ends, so one that has ended cannot own a new one.
        runs_under_way = await self._store.runs.under_way(box.id)
        if ask.run_id not in [run.id for run in runs_under_way]:
            ask = ask.model_copy(update={"run_id": None})
        await self._store.asks.add(ask, _HISTORY)
        await self._notifier.notify(box, Status.NEEDS_YOU, ask.question, ask)
        return ask

    def exact_options(self, box: Box, ask: Ask) -> list[str]:
        """Returns the question's options as the box wrote them, with no secret masked."""
        if ask.sealed_options:
            return list(json.loads(self._typed.exact(box, "", ask.sealed_options)))
        return ask.options

    async def wait(self, box: Box, ask_id: str, deadline: float | None = None) -> str | None:
        """Waits for the answer, and returns it as it was typed. Returns None if the time runs out first."""
        self._askers[ask_id] += 1
        try:
            timeout = None if deadline is None else deadline - self._clock()
            with anyio.move_on_after(timeout):
                return self._answer_of(box, await self._wait_until_closed(box, ask_id))
        finally:
            self._askers -= Counter([ask_id])  # Subtracting a Counter also drops a count that reaches zero.
        if await self._store.asks.get(box.id, ask_id):
            await self._close(lambda now: self._store.asks.expire(deadline or now, now, ask_id))
        return self._answer_of(box, await self._store.asks.get(box.id, ask_id))

    def _answer_of(self, box: Box, ask: Ask | None) -> str | None:
        return self._typed.exact(box, ask.answer, ask.sealed_answer) if ask and ask.answer else None

    async def _wait_until_closed(self, box: Box, ask_id: str) -> Ask:
        while True:
            changed = self._events.watch(Topic.rows("asks", box.id))
            ask = await self._store.asks.get(box.id, ask_id)
            if ask is None or ask.state is AskState.WITHDRAWN:
                raise RefusedError("the question was withdrawn", "ask again")
            if ask.state is not AskState.OPEN:
                return ask
            await changed.wait()

    async def record_answer(self, box: Box, ask: Ask, answer: str) -> Ask | None:
        """Stores the answer, and returns the question's new record, or None if the question is no longer open."""
        stored = self._typed.store(box, answer)
        closed = await self._close(lambda now: self._store.asks.answer(ask.id, stored.masked, stored.sealed, now))
        return closed[0] if closed else None

    async def record_closing_answer(self, box: Box, ask: Ask, answer: str) -> Ask:
        """Stores the answer to a closing question, which has already been sent to the task as a follow-up."""
        masked = self._typed.store(box, answer).masked
        updated = await self._store.asks.answer_closing(ask.id, masked, self._clock())
        return updated[0] if updated else ask

    async def _close(self, close: Callable[[float], Awaitable[list[Ask]]]) -> list[Ask]:
        """Runs a query that closes questions, giving it the time, and returns the questions that it closed.

        Their boxes are marked to be woken, since a box sleeps while it waits for an answer.
        """
        async with self._store.transaction():
            closed = await close(self._clock())
            for ask in closed:
                await self._store.boxes.set_wake(ask.box_id, True)
        return closed

    async def withdraw_of_run(self, run_id: str) -> None:
        """Withdraws the run's open questions, and drops the answers that it has not collected.

        An answer given to one run, above all an approval, must not be left for the next.
        """
        await self._store.asks.withdraw_of_run(run_id, self._clock())
        await self._store.asks.collect_of_run(run_id)

    async def withdraw_of_box(self, box: Box, *, only_the_daemons: bool) -> None:
        await self._store.asks.withdraw_of_box(box.id, self._clock(), only_the_daemons=only_the_daemons)

    async def expire_forever(self) -> None:
        """Closes each question when its asker's deadline passes, or its task's --answer-within runs out."""
        while True:
            changed = self._events.watch(Topic.rows("asks"))
            soonest = await self._store.asks.next_expiry()
            timeout = None if soonest is None else soonest - self._clock()
            with anyio.move_on_after(timeout) as waiting:
                await changed.wait()
            if waiting.cancel_called:
                await self._close(lambda now: self._store.asks.expire(now, now))
                await self._close(self._store.asks.give_up_on)


def _fallback(question: Question) -> str | None:
    """Returns the answer to give when --answer-within runs out, or None to let the asker use its own default."""
    if question.kind == "approve":
        return "no"
    if question.host:
        return question.options[-1]  # In the daemon's own questions, the last option is the refusal.
    return None if question.has_default else _OWN_JUDGEMENT


def _checked_options(question: Question) -> list[str]:
    """Checks the question, and returns the options that it offers, without duplicates."""
    if not question.text.strip():
        raise UsageError("the question is empty", 'write one, as in: box-guest ask "Which database?"')
    if len(question.text) > MAX_QUESTION:
        raise UsageError(f"the question is over {MAX_QUESTION} characters", "shorten it")
    if question.is_closing:  # Such a question takes any text, and its options are only the likely answers.
        return question.options
    if question.kind != "choice":
        return ["yes", "no"] if question.kind == "approve" else []
    options = list(dict.fromkeys(question.options))
    if not 2 <= len(options) <= MAX_OPTIONS or not all(0 < len(option) <= MAX_OPTION for option in options):
        raise UsageError(
            f"a choice needs 2 to {MAX_OPTIONS} options, of up to {MAX_OPTION} characters each",
            'join them with commas, as in --options "red,green"',
        )
    return options
