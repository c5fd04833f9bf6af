"""Who did what. It holds the names of things, and never a task, a command, an answer or a secret."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio

from box_guest.text import well_formed
from hopd.errors import HopdError, UnavailableError
from hopd.fleet.users import require_admin
from hopd.store.database import Database
from hopd.store.records import Deed, User

KEPT_PER_USER = 100_000
OPERATOR = "(operator)"
_PAUSE = 1
_MOST_UNWRITTEN = 10_000
_TRIM_EVERY = 1000
# The arguments, of commands, tools and routes alike, that only name a thing or a setting.
_NAMES = ("box", "name", "names", "id", "ask", "session", "surface", "port", "node", "policy", "fingerprint")
_SETTINGS = ("admin", "purge", "in_box", "host", "workspace", "egress", "fork", "boxes", "memory", "disk", "wrk")


def subject_of(arguments: Mapping[str, object]) -> list[str]:
    def words(name: str) -> str:
        value = arguments.get(name)
        items = value if isinstance(value, list | tuple) else [value]
        return " ".join(str(item) for item in items if isinstance(item, str | int) and item is not False)

    return [*filter(None, map(words, _NAMES)), *(f"{name}={words(name)}" for name in _SETTINGS if words(name))]


@dataclass
class Audit:
    database: Database
    mask: Callable[[int, str], str] = lambda _, text: text
    """Takes a user's secrets out of a text."""
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    """By door and outcome, since the daemon started."""

    def __post_init__(self) -> None:
        self._unwritten: list[Deed] = []
        self._noted = anyio.Event()
        self._since_trim: Counter[str] = Counter()

    def note(self, user: User | None, door: str, action: str, subject: str, outcome: str = "ok") -> None:
        """It is written within a second, so that no command in a box waits for the disk."""
        subject = well_formed(self.mask(user.id, subject) if user else subject)[:500]
        name, key = (user.name, user.fingerprint) if user else (OPERATOR, None)
        self.counts[door, outcome] += 1
        if len(self._unwritten) < _MOST_UNWRITTEN:
            self._unwritten.append(Deed(user=name, key=key, door=door, action=action, subject=subject, outcome=outcome))
        self._noted.set()

    @asynccontextmanager
    async def recording(
        self, user: User | None, door: str, action: str, subject: list[str], *, looking: bool = False
    ) -> AsyncIterator[None]:
        """The block may add to `subject`. What is only `looking` is recorded only if it is refused."""
        outcome = "interrupted"
        try:
            yield
            outcome = "ok"
        except HopdError as error:
            outcome = error.code
            raise
        finally:
            # A mistyped command did nothing, and may hold a secret in the wrong place.
            if outcome != "usage" and (outcome == "refused" or not looking):
                doubtful = action.startswith("secret") and outcome != "ok"
                self.note(user, door, action, "" if doubtful else " ".join(dict.fromkeys(subject)), outcome)
                await self.flush()

    async def flush(self) -> None:
        """On a full disk they wait, rather than keep anyone from making room."""
        if not self._unwritten:
            return
        with anyio.CancelScope(shield=True), suppress(UnavailableError):
            batch: list[Deed] = []
            try:
                async with self.database.transaction():
                    batch, self._unwritten = self._unwritten, []
                    for deed in batch:
                        await self.database.insert(deed)
                        await self._trim(deed.user)
                batch = []
            finally:
                self._unwritten[:0] = batch

    async def _trim(self, name: str) -> None:
        """For each user apart, so that nobody can push out another's record."""
        if self._since_trim[name] % _TRIM_EVERY == 0:
            oldest = "SELECT id FROM audit WHERE user = ?1 ORDER BY id DESC LIMIT 1 OFFSET ?2"
            await self.database.delete(Deed, f"user = ?1 AND id <= ({oldest})", name, KEPT_PER_USER)
        self._since_trim[name] += 1

    async def keep_writing(self) -> None:
        while True:
            await self._noted.wait()
            await anyio.sleep(_PAUSE)
            self._noted = anyio.Event()
            await self.flush()

    async def read(self, reader: User, name: str | None, limit: int) -> list[Deed]:
        """The latest, oldest first."""
        require_admin(reader)
        await self.flush()
        where = "user = coalesce(?, user) ORDER BY id DESC LIMIT ?"
        return (await self.database.select(Deed, where, name and name.lower(), limit))[::-1]
