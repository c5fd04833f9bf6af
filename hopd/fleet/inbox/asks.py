"""Questions from a box to its owner. The daemon holds them, so they outlive whatever asked."""

import json
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import anyio

from hopd.core.errors import RefusedError, UsageError
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.inbox.notifications import Notifier
from hopd.store.queries import Store
from hopd.store.records import Ask, AskKind, AskState, Box, Status
from hopd.store.task_records import Phase

MAX_QUESTION = 8000
MAX_OPTIONS = 32
MAX_OPTION = 200
MAX_OPEN = 32
_APPROVAL_LIFE = 3600
_HISTORY = 1000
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
    default: str | None = None
    host: str | None = None
    """Only the daemon sets it, so a box can neither forge nor join a question about its egress."""
    is_closing: bool = False


@dataclass
class Asks:
    _store: Store
    _typed: TypedText
    _notifier: Notifier
    _events: Events
    _clock: Clock

    def __post_init__(self) -> None:
        self._askers: Counter[str] = Counter()
        """How many are waiting for each question's answer."""

    async def pose(self, box: Box, question: Question) -> Ask:
        """The same question again rejoins the first, until an asker has collected its answer."""
        options = _checked_options(question)
        stored = [self._typed.store(box, option) for option in options]
        ask = Ask(
            id=f"q{secrets.token_hex(4)}",
            box_id=box.id,
            run_id=question.run_id,
            host=question.host,
            kind=question.kind,
            question=self._typed.store(box, question.text.strip()).masked,
            options=[it.masked for it in stored],
            sealed_options=self._typed.seal(box, json.dumps(options)) if any(it.sealed for it in stored) else None,
            blocking=question.host is None,
            is_closing=question.is_closing,
            created_at=self._clock(),
            expires_at=question.deadline,
            default_answer=question.default and self._typed.store(box, question.default).masked[:MAX_OPTION],
        )
        async with self._store.transaction():
            delegation = await self._store.delegations.of(box.id)
            within = delegation.task.plan.answer_within if delegation else None
            if within and delegation and delegation.errand.phase is not Phase.FINISHED:
                ask = ask.model_copy(update={"unanswered_at": ask.created_at + within, "fallback": _fallback(question)})
            for earlier in await self._store.asks.uncollected_like(ask):
                if self.exact_options(box, earlier) == options and not self._is_stale_approval(earlier):
                    await self._rejoin(earlier, ask)
                    return earlier
            return await self._add(box, ask)

    def _is_stale_approval(self, ask: Ask) -> bool:
        """A yes that nobody came for must not approve the same words next week."""
        waited = self._clock() - ask.closed_at if ask.closed_at else 0
        return ask.kind == "approve" and ask.host is None and ask.run_id is None and waited > _APPROVAL_LIFE

    async def _rejoin(self, earlier: Ask, repeat: Ask) -> None:
        expires_at = repeat.expires_at
        if self._askers[earlier.id]:  # With two askers waiting, the later of their deadlines applies.
            expires_at = expires_at and earlier.expires_at and max(expires_at, earlier.expires_at)
        await self._store.asks.rejoin(earlier.id, expires_at, blocking=repeat.blocking)

    async def _add(self, box: Box, ask: Ask) -> Ask:
        # The daemon's questions about egress are counted apart, so that they cannot use up the box's own allowance.
        if await self._store.asks.count_open(box.id, the_daemons=ask.host is not None) >= MAX_OPEN:
            raise RefusedError(f"this box already has {MAX_OPEN} open questions", "wait for an answer to one of them")
        # A run withdraws its questions when it ends, so one that has ended cannot own a new one.
        if ask.run_id not in [run.id for run in await self._store.runs.under_way(box.id)]:
            ask = ask.model_copy(update={"run_id": None})
        await self._store.asks.add(ask, _HISTORY)
        await self._notifier.notify(box, Status.NEEDS_YOU, ask.question, ask)
        return ask

    def exact_options(self, box: Box, ask: Ask) -> list[str]:
        if ask.sealed_options:
            return list(json.loads(self._typed.exact(box, "", ask.sealed_options)))
        return ask.options

    async def wait(self, box: Box, ask_id: str, deadline: float | None = None) -> str | None:
        """The answer as it was typed, or None if the time runs out first."""
        self._askers[ask_id] += 1
        try:
            with anyio.move_on_after(deadline and deadline - self._clock()):
                return self._answer_of(box, await self._closed(box, ask_id))
        finally:
            self._askers -= Counter([ask_id])
        if await self._store.asks.get(box.id, ask_id):
            await self._close(lambda now: self._store.asks.expire(deadline or now, now, ask_id))
        return self._answer_of(box, await self._store.asks.get(box.id, ask_id))

    def _answer_of(self, box: Box, ask: Ask | None) -> str | None:
        return self._typed.exact(box, ask.answer, ask.sealed_answer) if ask and ask.answer else None

    async def _closed(self, box: Box, ask_id: str) -> Ask:
        while True:
            changed = self._events.watch(Topic.rows("asks", box.id))
            ask = await self._store.asks.get(box.id, ask_id)
            if ask is None or ask.state is AskState.WITHDRAWN:
                raise RefusedError("the question was withdrawn", "ask again")
            if ask.state is not AskState.OPEN:
                return ask
            await changed.wait()

    async def record_answer(self, box: Box, ask: Ask, answer: str) -> Ask | None:
        """None if the question is no longer open."""
        stored = self._typed.store(box, answer)
        return next(iter(await self._close(lambda now: self._store.asks.answer(ask.id, *stored, now))), None)

    async def record_closing_answer(self, box: Box, ask: Ask, answer: str) -> Ask:
        masked = self._typed.store(box, answer).masked
        return next(iter(await self._store.asks.answer_closing(ask.id, masked, self._clock())), ask)

    async def _close(self, close: Callable[[float], Awaitable[list[Ask]]]) -> list[Ask]:
        """Also marks their boxes to be woken, since a box sleeps while it waits for an answer."""
        async with self._store.transaction():
            closed = await close(self._clock())
            for ask in closed:
                await self._store.boxes.set_wake(ask.box_id, True)
        return closed

    async def withdraw_of_run(self, run_id: str) -> None:
        """Its answers are dropped too: one given to a run, above all an approval, must not be left for the next."""
        await self._store.asks.withdraw_of_run(run_id, self._clock())
        await self._store.asks.collect_of_run(run_id)

    async def withdraw_of_box(self, box: Box, *, only_the_daemons: bool) -> None:
        await self._store.asks.withdraw_of_box(box.id, self._clock(), only_the_daemons=only_the_daemons)

    async def expire_forever(self) -> None:
        while True:
            changed, soonest = self._events.watch(Topic.rows("asks")), await self._store.asks.next_expiry()
            with anyio.move_on_after(None if soonest is None else soonest - self._clock()) as waiting:
                await changed.wait()
            if waiting.cancel_called:
                await self._close(lambda now: self._store.asks.expire(now, now))
                await self._close(self._store.asks.give_up_on)


def _fallback(question: Question) -> str | None:
    """The answer that it gets if its owner gives none in time. The daemon puts its refusal last among its options."""
    if question.kind == "approve":
        return "no"
    if question.host:
        return question.options[-1]
    return None if question.has_default else _OWN_JUDGEMENT


def _checked_options(question: Question) -> list[str]:
    if not question.text.strip():
        raise UsageError("the question is empty", 'write one, as in: box-guest ask "Which database?"')
    if len(question.text) > MAX_QUESTION:
        raise UsageError(f"the question is over {MAX_QUESTION} characters", "shorten it")
    if question.kind != "choice":
        return ["yes", "no"] if question.kind == "approve" else []
    options = list(dict.fromkeys(question.options))
    if not 2 <= len(options) <= MAX_OPTIONS or not all(0 < len(option) <= MAX_OPTION for option in options):
        raise UsageError(
            f"a choice needs 2 to {MAX_OPTIONS} options, of up to {MAX_OPTION} characters each",
            'join them with commas, as in --options "red,green"',
        )
    return options
