"""An owner's side of the questions: listing and answering them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from hopd.core.errors import NotFoundError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.inbox.asks import Asks
from hopd.store.queries import Store
from hopd.store.records import Ask, AskState, Box

MAX_ANSWER = 64 * 1024
_WHY_CLOSED = {AskState.EXPIRED: "timed out", AskState.WITHDRAWN: "was withdrawn"}


@dataclass
class Inbox(Operations):
    _store: Store
    _asks: Asks
    _follow_up: Callable[[Principal, Box, str], Awaitable[None]]

    @operation(Action.READ)
    async def open(self, who: Principal) -> list[Ask]:
        return await self._store.asks.open(who.boxes)

    @operation(Action.READ)
    async def find(self, who: Principal, ask_id: str) -> Ask:
        if ask := await self._store.asks.find(who.boxes, ask_id.lower()):
            return ask
        raise NotFoundError(f"there is no ask {ask_id!r}", "asks lists the open ones, with their ids")

    @operation(Action.ANSWER)
    async def answer(self, who: Principal, ask_id: str, text: str, option: int | None = None) -> Ask:
        """`option` picks one by its index, in place of `text`. The first answer is the one that counts."""
        while (ask := await self.find(who, ask_id)).state is AskState.OPEN:
            if ask.host:
                who.require(Action.APPROVE)
                if await self._store.batches.shares_a_budget_beyond(who.boxes, ask.box_id):
                    raise RefusedError("this credential does not reach all of the box's batch", "use your SSH key")
            if box := await self._store.boxes.get(ask.box_id):
                options = self._asks.exact_options(box, ask)
                answer = dict(enumerate(options)).get(-1 if option is None else option) or match_answer(
                    ask, options, text
                )
                if ask.is_closing and (owner := await self._store.users.get(box.user_id)):
                    # Whoever may answer steers the agent anyway, and is given nothing else of the owner's by this.
                    await self._follow_up(Principal.of_user(owner, None), box, answer)
                    return await self._asks.record_closing_answer(box, ask, answer)
                if answered := await self._asks.record_answer(box, ask, answer):
                    return answered
        why = _WHY_CLOSED.get(ask.state) or f"was already answered {ask.answer!r:.80}"
        raise RefusedError(f"{ask.id} {why}", "asks lists the open ones")


def match_answer(ask: Ask, options: list[str], text: str) -> str:
    """For a choice: the option as the box wrote it or as it is shown, else in any letter case, else by its number."""
    text = text.strip()
    if ask.kind == "text":
        if not text or len(text) > MAX_ANSWER:
            raise UsageError("an answer is 1 to 65536 characters", f"write it after the id: answer {ask.id} TEXT")
        return text
    if text in options:
        return text
    wanted = _folded(text)
    if ask.kind == "approve":
        wanted = {"y": "yes", "n": "no"}.get(wanted, wanted)
    alike = [it for it, shown in zip(options, ask.options, strict=True) if wanted in (_folded(it), _folded(shown))]
    numbered = {str(number): option for number, option in enumerate(options, 1)}
    if len(alike) == 1:
        return alike[0]
    if not alike and wanted in numbered:
        return numbered[wanted]
    listing = ", ".join(f"{number}) {shown}" for number, shown in enumerate(ask.options, 1))
    raise RefusedError(f"{text[:80]!r} is not one of the options", f"answer with one of: {listing}")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
