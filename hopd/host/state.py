"""The state folder, as the operator's commands use it: beside a daemon, or with none running."""

import fcntl
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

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
    """Keeps out a daemon, and whatever else needs there to be none."""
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
    if not (layout := Layout(settings.state_dir)).database.exists():
        raise NotFoundError(f"there is no state in {layout.root}", "check --state-dir")
    return layout


def check_owner(layout: Layout) -> None:
    """Files that root made there would be closed to the daemon."""
    if (owner := layout.root.stat().st_uid) != os.geteuid():
        raise RefusedError(
            f"{layout.root} belongs to another user", f"run this as that user: sudo -u '#{owner}' hopd …"
        )


@asynccontextmanager
async def operating(layout: Layout, action: str, *subject: str, migrate: bool = True) -> AsyncIterator[Database]:
    """The block is audited, unless there is no action. Without `migrate`, the state keeps its format."""
    version = format_of(layout)
    steps = MIGRATIONS if migrate or version == 0 else MIGRATIONS[:version]
    layout.create()
    async with open_database(layout.database, steps) as database:
        audited = action and steps == MIGRATIONS
        async with (
            Audit(Store(database), time.time).recording(OPERATOR, "host", action, list(subject))
            if audited
            else nullcontext()
        ):
            yield database
