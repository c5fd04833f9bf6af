"""An owner's side of the questions: listing and answering them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from hopd.core.errors import NotFoundError, NotPermittedError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.inbox.asks import Asks
from hopd.store.queries import Store
from hopd.store.records import ABOUT_A_CAP, Ask, AskState, Box

MAX_ANSWER = 64 * 1024
_WHY_CLOSED = {AskState.EXPIRED: "timed out", AskState.WITHDRAWN: "was withdrawn"}


@dataclass
class Inbox(Operations):
    _store: Store
    _asks: Asks
    _follow_up: Callable[[Principal, Box, str], Awaitable[None]]
    """A function that continues a box's task with a text. The answer to a closing question is sent this way."""
    _decide_cap: Callable[[Principal, Ask, str], Awaitable[None]]
    """A function that carries out, or refuses, the answer to a question about a spending cap."""

    @operation(Action.READ)
    async def open(self, who: Principal) -> list[Ask]:
        return await self._store.asks.open(who.boxes)

    @operation(Action.READ)
    async def find(self, who: Principal, ask_id: str) -> Ask:
        if ask := await self._store.asks.find(who.boxes, ask_id.lower()):
            return ask
        raise NotFoundError(f"there is no ask {ask_id!r}", "asks lists the open ones, with their ids")

    @operation(Action.ANSWER)
    async def answer(
        self, who: Principal, ask_id: str, text: str, option: int | None = None, *, is_over_mcp: bool = False
    ) -> Ask:
        """Answers a question, and returns its new record. The first answer is the one that counts.

        `option` picks one of the question's options by its index, in place of `text`.
        """
        # If the question is closed meanwhile, the next round finds out how, and refuses this answer.
        while True:
            ask = await self.find(who, ask_id)
            if ask.state is not AskState.OPEN:
                why = _WHY_CLOSED.get(ask.state) or f"was already answered {ask.answer!r:.80}"
                raise RefusedError(f"{ask.id} {why}", "asks lists the open ones")
            if ask.host == ABOUT_A_CAP and is_over_mcp:
                raise NotPermittedError("MCP may not decide about a spending cap", "leave that question to your user")
            if ask.host:  # The daemon asked this, about egress or a budget.
                who.require(Action.APPROVE)
                if await self._store.batches.shares_a_budget_beyond(who.boxes, ask.box_id):
                    raise RefusedError("this credential does not reach all of the box's batch", "use your SSH key")
            box = await self._store.boxes.get(ask.box_id)
            if box is None:
                continue
            options = self._asks.exact_options(box, ask)
            if option is not None and 0 <= option < len(options):
                answer = options[option]
            else:
                answer = match_answer(ask, options, text)
            if ask.is_closing:
                owner = await self._store.users.get(box.user_id)
                if owner:
                    # The follow-up is sent as the owner. Whoever may answer steers the agent anyway, and gains nothing
                    # else of the owner's by this.
                    as_owner = replace(Principal.of_user(owner, None), tokens=who.tokens)
                    await self._follow_up(as_owner, box, answer)
                    return await self._asks.record_closing_answer(box, ask, answer)
            async with self._store.transaction():
                answered = await self._asks.record_answer(box, ask, answer)
                if answered and ask.host == ABOUT_A_CAP:
                    await self._decide_cap(who, ask, answer)
            if answered:
                return answered


def match_answer(ask: Ask, options: list[str], text: str) -> str:
    """Returns the answer that the user's text stands for. `options` are the question's options, unmasked.

    For a choice, the text is first matched exactly. Failing that, it is matched in any letter case against each option
    as the box wrote it or as it is shown. Failing that, it is taken as an option's number.
    """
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
    alike = [
        exact for exact, shown in zip(options, ask.options, strict=True) if wanted in (_folded(exact), _folded(shown))
    ]
    numbered = {str(number): option for number, option in enumerate(options, 1)}
    if len(alike) == 1:
        return alike[0]
    if not alike and wanted in numbered:
        return numbered[wanted]
    listing = ", ".join(f"{number}) {shown}" for number, shown in enumerate(ask.options, 1))
    raise RefusedError(f"{text[:80]!r} is not one of the options", f"answer with one of: {listing}")


def _folded(text: str) -> str:
    return " ".join(text.casefold().split())
