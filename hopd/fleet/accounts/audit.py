"""Who did what. It holds the names of things, and never a task, a command, an answer or a secret."""

from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import anyio

from hopd.core.errors import HopdError, UnavailableError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.clock import Clock
from hopd.store.queries import Store
from hopd.store.records import AuditEntry

KEPT_PER_USER = 100_000
_FLUSH_DELAY = 1
_MOST_UNWRITTEN = 10_000
_TRIM_EVERY = 1000
# The arguments, of commands, tools and routes alike, that only name a thing or a setting.
_NAMES = ("box", "name", "names", "id", "ask", "session", "surface", "port", "node", "policy", "fingerprint")
_SETTINGS = (
    "admin",
    "purge",
    "in_box",
    "git_only",
    "host",
    "workspace",
    "egress",
    "fork",
    "boxes",
    "memory",
    "disk",
    "wrk",
)


def subject_of(arguments: Mapping[str, object]) -> list[str]:
    def words(name: str) -> str:
        value = arguments.get(name)
        items = value if isinstance(value, list | tuple) else [value]
        return " ".join(str(item) for item in items if isinstance(item, str | int) and item is not False)

    return [*filter(None, map(words, _NAMES)), *(f"{name}={words(name)}" for name in _SETTINGS if words(name))]


@dataclass
class Audit:
    _store: Store
    _clock: Clock
    _mask: Callable[[int, str], str] = lambda _, text: text
    """Takes a user's secrets out of a text."""

    def __post_init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        """By door and outcome, since the daemon started."""
        self._unwritten: list[AuditEntry] = []
        self._noted = anyio.Event()
        self._since_trim: Counter[str] = Counter()

    def note(self, who: Principal, door: str, action: str, subject: str, outcome: str = "ok") -> None:
        """The entry is written within a second rather than now, so that no command in a box waits for the disk."""
        self.counts[door, outcome] += 1
        if len(self._unwritten) < _MOST_UNWRITTEN:
            what = {"door": door, "action": action, "subject": self._mask(who.user_id, subject)[:500]}
            self._unwritten.append(AuditEntry(at=self._clock(), user=who.name, key=who.key, outcome=outcome, **what))
        self._noted.set()

    @asynccontextmanager
    async def recording(
        self, who: Principal, door: str, action: str, subject: list[str], *, read_only: bool = False
    ) -> AsyncIterator[None]:
        """The block may add to `subject`. A `read_only` action is recorded only if it is refused."""
        outcome = "interrupted"
        try:
            yield
            outcome = "ok"
        except HopdError as error:
            outcome = error.code
            raise
        finally:
            # A mistyped command did nothing, and may hold a secret in the wrong place.
            if outcome != "usage" and (outcome == "refused" or not read_only):
                doubtful = action.startswith("secret") and outcome != "ok"
                self.note(who, door, action, "" if doubtful else " ".join(dict.fromkeys(subject)), outcome)
                await self.flush()

    async def flush(self) -> None:
        """On a full disk the entries stay in memory, since an error would keep users from removing boxes."""
        if not self._unwritten:
            return
        with anyio.CancelScope(shield=True), suppress(UnavailableError):
            batch: list[AuditEntry] = []
            try:
                async with self._store.transaction():
                    batch, self._unwritten = self._unwritten, []
                    for entry in batch:
                        await self._store.audit.add(entry)
                        await self._trim(entry.user)
                batch = []
            finally:
                self._unwritten[:0] = batch

    async def _trim(self, name: str) -> None:
        """Each user's entries are capped apart, so that nobody can push out another's."""
        if self._since_trim[name] % _TRIM_EVERY == 0:
            await self._store.audit.trim(name, KEPT_PER_USER)
        self._since_trim[name] += 1

    async def flush_forever(self) -> None:
        while True:
            await self._noted.wait()
            await anyio.sleep(_FLUSH_DELAY)
            self._noted = anyio.Event()
            await self.flush()
