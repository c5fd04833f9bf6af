"""How `hopd backup` gets a box's disk from a live daemon, as of one instant.

The command connects to a socket in the state folder, and sends the box's id. The daemon replies with one line of JSON:
`{"folder": ...}`, `{"error": ...}`, or `{}` if the box has been removed. The disk in that folder does not change until
the command says that it is done, or hangs up.
"""

import json
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import anyio
from anyio.abc import SocketListener, SocketStream, UNIXSocketStream
from anyio.streams.buffered import BufferedByteReceiveStream

from hopd.core.concurrency import background
from hopd.core.errors import HopdError, UnavailableError
from hopd.drivers.sockets import connect_to, listen_at
from hopd.fleet.accounts.principal import OPERATOR
from hopd.store.layout import Layout
from hopd.store.records import Box

if TYPE_CHECKING:
    from hopd.fleet.fleet import Fleet

_PEER_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.IncompleteRead)


class NotLentError(HopdError):
    """The daemon could not lend one box's disk."""


@asynccontextmanager
async def lend_disks(fleet: "Fleet", layout: Layout) -> AsyncIterator[None]:
    """Serves the daemon's side of the socket for as long as the block runs."""

    async def accept(listener: SocketListener) -> None:
        while True:
            stream = await listener.accept()
            workers.start(partial(_lend, fleet, stream))

    async with await SocketListener.from_socket(listen_at(layout.control)) as listener, background() as workers:
        workers.start_with_retry(partial(accept, listener))
        yield
    layout.control.unlink(missing_ok=True)


async def _lend(fleet: "Fleet", stream: SocketStream) -> None:
    async def reply_and_wait(reply: dict[str, str]) -> None:
        with suppress(*_PEER_GONE):
            await stream.send(json.dumps(reply).encode() + b"\n")
            await stream.receive()

    async with stream:
        with suppress(*_PEER_GONE):
            try:
                box_id = (await stream.receive()).decode()
                async with fleet.snapshots.lend_disk(OPERATOR, box_id) as folder:
                    await reply_and_wait({"folder": os.fspath(folder)})
            except HopdError as error:
                await reply_and_wait({} if error.code == "not_found" else {"error": error.message})


@asynccontextmanager
async def borrow_disk(layout: Layout, box: Box) -> AsyncIterator[Path | None]:
    """Yields a folder that holds the box's disk, unchanged during the block, or None if the box has been removed."""
    try:
        connection = connect_to(layout.control)
    except OSError:
        raise UnavailableError("the daemon does not lend disks yet", "wait for it to start, or restart it") from None
    async with await UNIXSocketStream.from_socket(connection) as stream:
        try:
            await stream.send(box.id.encode())
            reply = json.loads(await BufferedByteReceiveStream(stream).receive_until(b"\n", 65536))
            if "error" in reply:
                raise NotLentError(f"{box.name} could not be copied: {reply['error']}")
            yield Path(reply["folder"]) if reply else None
            await stream.send(b"done")  # This fails if the daemon has gone, and so has not kept the folder unchanged.
        except _PEER_GONE:
            raise UnavailableError("the daemon went away during the backup", "start it again") from None
