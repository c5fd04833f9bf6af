"""Questions from a box to its owner. The daemon holds them, so they outlive whatever asked."""

import secrets
import time
from collections import Counter
from dataclasses import dataclass

import anyio

from hopd.errors import NotFoundError, RefusedError, UsageError
from hopd.fleet.changes import SCHEDULE, Changes
from hopd.fleet.notices import Notices
from hopd.fleet.secrets import Secrets
from hopd.store.database import Database
from hopd.store.records import Ask, AskKind, AskState, Box, Status, User

MAX_QUESTION = 8000
MAX_ANSWER = 64 * 1024
MAX_OPTIONS = 32
MAX_OPTION = 200
MAX_OPEN = 32
_APPROVAL_LIFE = 3600
_HISTORY = 1000
TOPIC = "asks"
_OWNED = "box_id IN (SELECT id FROM boxes WHERE user_id = ? AND NOT removing)"
_OPEN = f"state = '{AskState.OPEN}'"


@dataclass(frozen=True)
class Question:
    text: str
    kind: AskKind
    options: list[str]
    deadline: float | None = None
    run_id: str | None = None
    host: str | None = None
    """Only the daemon sets it, so a box can neither forge nor join a question about its egress."""


class Asks:
    def __init__(self, database: Database, secrets: Secrets, changes: Changes, notices: Notices) -> None:
        self._db = database
        self._secrets = secrets
        self._changes = changes
        self.notices = notices
        self._waiting: Counter[str] = Counter()

    async def pose(self, box: Box, question: Question) -> Ask:
        """The same question again rejoins the first, until an asker has collected its answer."""
        redact = self._secrets.redactor(box.user_id).text
        text, options = redact(question.text.strip()), _checked_options(question)
        options = [redact(option) for option in options]
        expires_at = question.deadline
        async with self._db.transaction():
            same = "box_id = ? AND kind = ? AND question = ? AND options = ? AND host IS ? AND state IN (?, ?)"
            values = (box.id, question.kind, text, options, question.host, AskState.OPEN, AskState.ANSWERED)
            ask = await self._db.first(Ask, f"{same} ORDER BY created_at DESC", *values)
            if ask and not _is_stale_approval(ask):
                if self._waiting[ask.id]:  # It stays open for whichever asker is the more patient.
                    expires_at = expires_at and ask.expires_at and max(expires_at, ask.expires_at)
                if expires_at != ask.expires_at:
                    await self._db.update(Ask, "id = ?", ask.id, expires_at=expires_at)
            else:
                await self._make_room(box, question)
                # A run that has ended can no longer withdraw it.
                live = await self._db.rows(
                    "SELECT 1 FROM runs WHERE id = ? AND box_id = ? AND outcome IS NULL", question.run_id, box.id
                )
                ask = Ask(
                    id=f"q{secrets.token_hex(4)}",
                    box_id=box.id,
                    run_id=question.run_id if live else None,
                    host=question.host,
                    kind=question.kind,
                    question=text,
                    options=options,
                    expires_at=expires_at,
                )
                await self._db.insert(ask)
                await self.notices.tell(box, Status.NEEDS_YOU, text, ask)
        self._changes.announce(TOPIC)
        return ask

    async def _make_room(self, box: Box, question: Question) -> None:
        # The daemon's questions about egress are counted apart, so that they cannot silence the box.
        alike = f"SELECT 1 FROM asks WHERE box_id = ? AND {_OPEN} AND (host IS NULL) = ?"
        if len(await self._db.rows(alike, box.id, question.host is None)) >= MAX_OPEN:
            raise RefusedError(f"this box already has {MAX_OPEN} open questions", "wait for an answer to one of them")
        over = f"NOT {_OPEN} AND (host IS NULL OR state != '{AskState.ANSWERED}')"
        old = f"SELECT id FROM asks WHERE box_id = ? AND {over} ORDER BY created_at DESC LIMIT -1 OFFSET ?"
        await self._db.delete(Ask, f"id IN ({old})", box.id, _HISTORY)

    async def wait(self, box: Box, ask_id: str, deadline: float | None = None) -> str | None:
        """The answer, or None if the time runs out first."""
        self._waiting[ask_id] += 1
        try:
            with anyio.move_on_after(deadline and deadline - time.time()):
                return self._answer_of(box, await self._closed(box, ask_id))
        finally:
            self._waiting -= Counter([ask_id])
        await self._close("id = ? AND box_id = ? AND expires_at <= ?", ask_id, box.id, deadline, state=AskState.EXPIRED)
        return self._answer_of(box, await self._db.first(Ask, "id = ? AND box_id = ?", ask_id, box.id))

    def _answer_of(self, box: Box, ask: Ask | None) -> str | None:
        return self._secrets.unmask(box, ask.answer) if ask and ask.answer else None

    async def _closed(self, box: Box, ask_id: str) -> Ask:
        while True:
            changed = self._changes.watch(ask_id)
            ask = await self._db.first(Ask, "id = ? AND box_id = ?", ask_id, box.id)
            if ask is None or ask.state is AskState.WITHDRAWN:
                raise RefusedError("the question was withdrawn", "ask again")
            if ask.state is not AskState.OPEN:
                return ask
            await changed.wait()

    async def collect(self, box: Box, ask_id: str) -> None:
        where = "id = ? AND box_id = ? AND host IS NULL AND state = ?"
        await self._db.update(Ask, where, ask_id, box.id, AskState.ANSWERED, state=AskState.COLLECTED)

    async def open(self, user: User) -> list[Ask]:
        return await self._db.select(Ask, f"{_OPEN} AND {_OWNED} ORDER BY created_at", user.id)

    async def find(self, user: User, ask_id: str) -> Ask:
        if ask := await self._db.first(Ask, f"id = ? AND {_OWNED}", ask_id.lower(), user.id):
            return ask
        raise NotFoundError(f"there is no ask {ask_id!r}", "asks lists the open ones, with their ids")

    async def answer(self, user: User, ask_id: str, text: str) -> Ask:
        """The first answer is the one that counts."""
        ask = await self.find(user, ask_id)
        if ask.state is AskState.OPEN:
            answer = match_answer(ask, self._secrets.redactor(user.id).text(text))
            if answered := await self._close("id = ?", ask.id, state=AskState.ANSWERED, answer=answer):
                return answered[0]
            return await self.answer(user, ask_id, text)
        fate = {AskState.EXPIRED: "timed out", AskState.WITHDRAWN: "was withdrawn"}
        raise RefusedError(
            f"{ask.id} {fate.get(ask.state) or f'was already answered {ask.answer!r:.80}'}", "asks lists the open ones"
        )

    async def withdraw(self, run_id: str) -> None:
        """An answer given to one run, above all an approval, is not left for the next to find."""
        await self._close("run_id = ?", run_id, state=AskState.WITHDRAWN)
        await self._db.update(Ask, "run_id = ? AND state = ?", run_id, AskState.ANSWERED, state=AskState.COLLECTED)

    async def withdraw_all(self, box: Box, *, only_the_daemons: bool) -> None:
        await self._close(
            "box_id = ? AND (host IS NOT NULL OR NOT ?)", box.id, only_the_daemons, state=AskState.WITHDRAWN
        )

    async def collect_all(self, box: Box, host: str) -> None:
        """Lets the daemon ask one of its own questions afresh."""
        where = "box_id = ? AND host = ? AND state = ?"
        await self._db.update(Ask, where, box.id, host, AskState.ANSWERED, state=AskState.COLLECTED)

    async def forget_hosts(self, box: Box) -> None:
        """Withdraws the questions about a box's egress, and lets the answers lapse."""
        await self._close("box_id = ? AND host IS NOT NULL", box.id, state=AskState.WITHDRAWN)
        answered = "box_id = ? AND host IS NOT NULL AND state = ?"
        await self._db.update(Ask, answered, box.id, AskState.ANSWERED, state=AskState.COLLECTED)

    async def expire_forever(self) -> None:
        while True:
            changed = self._changes.watch(TOPIC)
            await self._close("expires_at <= ?", time.time(), state=AskState.EXPIRED)
            (soonest,) = (await self._db.rows(f"SELECT min(expires_at) FROM asks WHERE {_OPEN}"))[0]
            with anyio.move_on_after(None if soonest is None else soonest - time.time()):
                await changed.wait()

    async def _close(self, where: str, *values: object, **changes: object) -> list[Ask]:
        async with self._db.transaction():
            closed = await self._db.update(Ask, f"{_OPEN} AND {where}", *values, closed_at=time.time(), **changes)
            if closed:
                if changes["state"] is not AskState.WITHDRAWN:
                    boxes = [ask.box_id for ask in closed]
                    await self._db.update(Box, "id IN (SELECT value FROM json_each(?))", boxes, wake=True)
                self._changes.announce(*(ask.id for ask in closed), TOPIC, SCHEDULE)
        return closed


def _is_stale_approval(ask: Ask) -> bool:
    """A yes that nobody came for must not approve the same words next week."""
    waited = time.time() - (ask.closed_at or time.time())
    return ask.kind == "approve" and ask.host is None and ask.run_id is None and waited > _APPROVAL_LIFE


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


def match_answer(ask: Ask, text: str) -> str:
    """For a choice: the option as written, else in any letter case, else by its number."""
    text = text.strip()
    if ask.kind == "text":
        if not text or len(text) > MAX_ANSWER:
            raise UsageError("an answer is 1 to 65536 characters", f"write it after the id: answer {ask.id} TEXT")
        return text
    if text in ask.options:
        return text
    wanted = " ".join(text.casefold().split())
    if ask.kind == "approve":
        wanted = {"y": "yes", "n": "no"}.get(wanted, wanted)
    alike = [option for option in ask.options if " ".join(option.casefold().split()) == wanted]
    numbered = {str(number): option for number, option in enumerate(ask.options, 1)}
    if len(alike) == 1:
        return alike[0]
    if not alike and wanted in numbered:
        return numbered[wanted]
    listing = ", ".join(f"{number}) {option}" for number, option in numbered.items())
    raise RefusedError(f"{text[:80]!r} is not one of the options", f"answer with one of: {listing}")
