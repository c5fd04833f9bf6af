"""The audit log of who did what. It holds the names of things, and never a task, a command, an answer or a secret."""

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
# Only these arguments of commands, tools and routes are logged, because each just names a thing or a setting.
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
    """Returns the arguments that may be logged: each name as it is, and each setting as NAME=VALUE."""

    def words(name: str) -> str:
        value = arguments.get(name)
        items = value if isinstance(value, list | tuple) else [value]
        return " ".join(str(item) for item in items if isinstance(item, str | int) and item is not False)

    names = [words(name) for name in _NAMES if words(name)]
    settings = [f"{name}={words(name)}" for name in _SETTINGS if words(name)]
    return names + settings


@dataclass
class Audit:
    _store: Store
    _clock: Clock
    _mask: Callable[[int, str], str] = lambda _, text: text
    """A function that takes a user's id and a text, and returns the text with that user's secrets masked."""

    def __post_init__(self) -> None:
        self.counts: Counter[tuple[str, str]] = Counter()
        """The number of entries since the daemon started, by door and outcome."""
        self._unwritten: list[AuditEntry] = []
        self._noted = anyio.Event()
        self._since_trim: Counter[str] = Counter()

    def note(self, who: Principal, door: str, action: str, subject: str, outcome: str = "ok") -> None:
        """Queues an entry, to be written within a second, so that no command in a box waits for the disk."""
        self.counts[door, outcome] += 1
        if len(self._unwritten) < _MOST_UNWRITTEN:
            masked = self._mask(who.user_id, subject)[:500]
            entry = AuditEntry(
                at=self._clock(), user=who.name, key=who.key, door=door, action=action, subject=masked, outcome=outcome
            )
            self._unwritten.append(entry)
        self._noted.set()

    @asynccontextmanager
    async def recording(
        self, who: Principal, door: str, action: str, subject: list[str], *, read_only: bool = False
    ) -> AsyncIterator[None]:
        """Records the action when the block ends, with how it ended.

        The block may add to `subject`. A `read_only` action is recorded only if it is refused.
        """
        outcome = "interrupted"
        try:
            yield
            outcome = "ok"
        except HopdError as error:
            outcome = error.code
            raise
        finally:
            # A mistyped command is not recorded: it did nothing, and may hold a secret in the wrong place.
            is_mistyped = outcome == "usage"
            if not is_mistyped and (outcome == "refused" or not read_only):
                may_hold_a_secret = action.startswith(("secret", "forge", "endpoint")) and outcome != "ok"
                shown_subject = "" if may_hold_a_secret else " ".join(dict.fromkeys(subject))
                self.note(who, door, action, shown_subject, outcome)
                await self.flush()

    async def flush(self) -> None:
        """Writes the queued entries.

        On a full disk they stay in memory and nothing is raised, since an error would keep users from removing boxes.
        """
        if not self._unwritten:
            return
        with anyio.CancelScope(shield=True), suppress(UnavailableError):
            batch: list[AuditEntry] = []
            try:
                async with self._store.transaction():
                    batch = self._unwritten
                    self._unwritten = []
                    for entry in batch:
                        await self._store.audit.add(entry)
                        await self._trim(entry.user)
                batch = []
            finally:
                self._unwritten[:0] = batch  # If the transaction failed, its entries go back to the front of the queue.

    async def _trim(self, name: str) -> None:
        """Deletes the user's oldest entries from time to time. The cap is per user, so none can push out another's."""
        if self._since_trim[name] % _TRIM_EVERY == 0:
            await self._store.audit.trim(name, KEPT_PER_USER)
        self._since_trim[name] += 1

    async def flush_forever(self) -> None:
        while True:
            await self._noted.wait()
            await anyio.sleep(_FLUSH_DELAY)
            self._noted = anyio.Event()
            await self.flush()
