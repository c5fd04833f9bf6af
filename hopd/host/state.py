"""The state folder, as the operator's commands use it: beside a daemon, or with none running."""

import fcntl
import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from hopd.errors import NotFoundError, UnavailableError
from hopd.fleet.audit import Audit
from hopd.settings import Settings
from hopd.store.database import Database, open_database
from hopd.store.layout import Layout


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


@asynccontextmanager
async def operating(layout: Layout, action: str, *subject: str) -> AsyncIterator[Database]:
    """The block is audited, unless there is no action."""
    layout.create()
    async with open_database(layout.database) as database:
        async with Audit(database).recording(None, "host", action, list(subject), looking=not action):
            yield database
