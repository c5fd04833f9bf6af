"""Asks an owner about a spending cap, once for the cap and its period, and carries out the answer.

The question is shown on one of the boxes that wait. When that box stops waiting, the same question moves to another.
"""

import secrets
from dataclasses import dataclass
from functools import partial

from hopd.core.concurrency import Background
from hopd.core.errors import NotPermittedError, RefusedError
from hopd.fleet.accounts.principal import Action, Principal
from hopd.fleet.base.clock import Clock
from hopd.fleet.billing.cap_standing import Standing, in_dollars
from hopd.fleet.billing.caps import check_may_lift
from hopd.fleet.inbox.notifications import Notifier
from hopd.fleet.tasks.stopping import WorkStopper
from hopd.store.cap_records import Cap, CapQuestion, Hold
from hopd.store.queries import Store
from hopd.store.records import ABOUT_A_CAP, Ask, Box

_WAIT = "wait"
_STOP = "stop"


@dataclass(frozen=True)
class Waiter:
    """A box that waits, with the cap that it waits at."""

    box: Box
    hold: Hold
    standing: Standing


def _is_current(question: CapQuestion, standing: Standing) -> bool:
    return (question.first_day, question.limit_usd) == (standing.first_day, standing.limit)


def _text(waiter: Waiter) -> str:
    standing = waiter.standing
    if waiter.hold.is_about_price:
        model = waiter.hold.unpriced_model
        text = f"The model {model!r} has no known price, so the {standing.in_words} cannot be kept."
    else:
        text = f"The {standing.in_words} has been reached. Work goes on by itself at {standing.reset_in_words}."
    if standing.cap.set_by_admin:
        text += " An admin set this cap, and only an admin can lift it."
    return f"{text} To stop is to cancel all the work that waits for it now."


def _options(question: CapQuestion, cap: Cap) -> list[str]:
    if cap.set_by_admin:
        return [_WAIT, _STOP]
    period = "today" if cap.per == "day" else "this month"
    if question.offer:
        return [f"raise it to {in_dollars(question.offer)} for {period}", _WAIT, _STOP]
    return [f"allow models with no price {period}", _WAIT, _STOP]


@dataclass
class CapQuestions:
    _store: Store
    _notifier: Notifier
    _stopper: WorkStopper
    _background: Background
    _clock: Clock

    async def put_to_owners(self, waiters: list[Waiter]) -> None:
        """Keeps one question open for each cap that holds work up, and withdraws the rest. Call it in a transaction."""
        groups: dict[tuple[str, bool], list[Waiter]] = {}
        for waiter in waiters:
            groups.setdefault((waiter.hold.cap_id, waiter.hold.is_about_price), []).append(waiter)
        open_asks = {ask.id: ask for ask in await self._store.asks.open_about(ABOUT_A_CAP)}
        for group in groups.values():
            first = group[0]
            question = await self._store.caps.question(first.hold.cap_id, is_about_price=first.hold.is_about_price)
            if question is None or not _is_current(question, first.standing):
                question = await self._ask_anew(first)
            if question.is_answered:
                continue
            ask = open_asks.pop(question.ask_id, None)
            if ask is None or all(waiter.box.id != ask.box_id for waiter in group):
                await self._show(question, first)
        for ask_id in open_asks:
            await self._store.asks.withdraw(ask_id, self._clock())

    async def _ask_anew(self, waiter: Waiter) -> CapQuestion:
        """Stores a new question, and sends the only notices that there will be about it."""
        standing = waiter.standing
        cap = standing.cap
        offer = None
        if standing.is_reached and not cap.set_by_admin:
            offer = float(f"{2 * standing.spent:.2g}")  # The offer is rounded to two significant digits.
        question = CapQuestion(
            cap_id=cap.id,
            is_about_price=waiter.hold.is_about_price,
            first_day=standing.first_day,
            limit_usd=standing.limit,
            ask_id=f"q{secrets.token_hex(4)}",
            text=_text(waiter),
            offer=offer,
            asked_at=self._clock(),
        )
        await self._store.caps.put_question(question)
        title = "a spending cap needs you"
        await self._notifier.notify_user(cap.user_id, title, question.text, ask_id=question.ask_id, urgent=True)
        if cap.set_by_admin:
            await self._tell_admins(waiter)
        return question

    async def _tell_admins(self, waiter: Waiter) -> None:
        cap = waiter.standing.cap
        users = {user.id: user for user in await self._store.users.present()}
        owner = users.pop(cap.user_id, None)
        if owner is None:
            return
        text = f"Their work waits at the cap of {in_dollars(cap.dollars)} a {cap.per}"
        if waiter.hold.is_about_price:
            text += f", since the model {waiter.hold.unpriced_model!r} has no known price. --prices-file gives it one."
        else:
            text += f". To raise it: cap set DOLLARS --per {cap.per} --user {owner.name}"
        for user in users.values():
            if user.admin:
                await self._notifier.notify_user(user.id, f"{owner.name} is held up by a spending cap", text)

    async def _show(self, question: CapQuestion, waiter: Waiter) -> None:
        # The question is about the work of many boxes, so no one task's --answer-within applies to it.
        ask = Ask(
            id=question.ask_id,
            box_id=waiter.box.id,
            run_id=None,
            host=ABOUT_A_CAP,
            kind="choice",
            question=question.text,
            options=_options(question, waiter.standing.cap),
            created_at=question.asked_at,
        )
        await self._store.asks.put(ask)

    async def carry_out(self, who: Principal, ask: Ask, answer: str) -> None:
        """Does what the answer says, or refuses it. Call it in the transaction that stores the answer."""
        if not who.may(Action.ACCOUNT):
            raise NotPermittedError("this credential may not decide about a spending cap", "use your SSH key")
        caps = self._store.caps
        question = await caps.question_with_ask(ask.id)
        cap = await caps.get(question.cap_id) if question else None
        if not (question and cap and _is_current(question, await Standing.of(self._store, cap, self._clock()))):
            raise RefusedError(f"the cap has changed since {ask.id} was asked", "cap ls shows how it stands")
        if answer in (_WAIT, _STOP):
            await caps.mark_answered(question)
            if answer == _STOP:
                await self._stop_waiting_work(question)
            return
        check_may_lift(who, cap)
        if question.offer:
            await caps.raise_for_a_period(cap.id, question.offer, question.first_day)
        else:
            await caps.allow_unpriced(cap.id, question.first_day)
        await caps.delete_question(question)

    async def _stop_waiting_work(self, question: CapQuestion) -> None:
        """Marks the work as stopping, so that any later daemon stops it too, and begins to stop it."""
        store = self._store
        boxes = await store.holds.boxes()
        stopped = {}
        for hold in await store.holds.open():
            box = boxes.get(hold.box_id)
            if box and (hold.cap_id, hold.is_about_price) == (question.cap_id, question.is_about_price):
                await store.holds.end(hold.id, self._clock(), stopped=True)
                await store.delegations.cancel(box.id)
                await store.runs.mark_stopping(box.id, None)
                stopped[box.id] = box
        self._background.start_with_retry(partial(self._stopper.stop_all, list(stopped.values())))
