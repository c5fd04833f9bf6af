"""The state folder, as the operator's commands use it: beside a daemon, or with none running."""

import fcntl
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from hopd.core.errors import NotFoundError, RefusedError, UnavailableError
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.principal import OPERATOR
from hopd.settings import Settings
from hopd.store.database import Database, open_database
from hopd.store.inspection import format_of
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.schema import MIGRATIONS


@contextmanager
def alone_in(layout: Layout, hint: str) -> Iterator[None]:
    """Holds the state folder's lock, which keeps out a daemon and any command that needs the daemon to be stopped.

    If another process has the lock, raises UnavailableError with `hint`.
    """
    with open(layout.lock, "a+") as lock:
        lock.seek(0)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UnavailableError(
                f"another hopd (process {lock.read().strip()}) is serving {layout.root}", hint
            ) from None
        with suppress(OSError):  # A daemon must be able to start on a full disk.
            lock.truncate(0)
            os.write(lock.fileno(), b"%d\n" % os.getpid())
        yield


def existing(settings: Settings) -> Layout:
    """Returns the layout of the state folder, which must already have a database."""
    layout = Layout(settings.state_dir)
    if not layout.database.exists():
        raise NotFoundError(f"there is no state in {layout.root}", "check --state-dir")
    return layout


def check_owner(layout: Layout) -> None:
    """Refuses anyone but the state folder's owner, because the daemon could not open files that root made there."""
    owner = layout.root.stat().st_uid
    if owner != os.geteuid():
        raise RefusedError(
            f"{layout.root} belongs to another user", f"run this as that user: sudo -u '#{owner}' hopd …"
        )


def audited_flags(**flags: bool) -> list[str]:
    """Returns the flags that are set, as the audit log spells them: `purge=True`."""
    return [f"{name}=True" for name, is_set in flags.items() if is_set]


@asynccontextmanager
async def operating(layout: Layout, action: str, *subject: str, migrate: bool = True) -> AsyncIterator[Database]:
    """Opens the database for an operator's command, and records `action` and `subject` in the audit log.

    Without `migrate`, an existing database keeps its format. Nothing is recorded if that format is an old one, or if
    `action` is empty.
    """
    version = format_of(layout)
    steps = MIGRATIONS if migrate or version == 0 else MIGRATIONS[:version]
    layout.create()
    async with open_database(layout.database, steps) as database:
        if action and steps == MIGRATIONS:
            audit = Audit(Store(database), time.time)
            async with audit.recording(OPERATOR, "host", action, list(subject)):
                yield database
        else:
            yield database
