"""How `hopd backup` gets a box's disk from a live daemon, as of one instant.

It sends the box's id on a socket in the state folder, and is told a folder, which stays still until it hangs up.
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

from hopd.drivers.sockets import connect_to, listen_at
from hopd.errors import HopdError, UnavailableError
from hopd.fleet.machines import unheard
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.tasks import background

if TYPE_CHECKING:
    from hopd.fleet.fleet import Fleet

_GONE = (anyio.EndOfStream, anyio.BrokenResourceError, anyio.IncompleteRead)


class NotLentError(HopdError):
    pass


@asynccontextmanager
async def lend_disks(fleet: "Fleet") -> AsyncIterator[None]:
    async def accept(listener: SocketListener) -> None:
        while True:
            tasks.start(partial(_lend, fleet, await listener.accept()))

    async with await SocketListener.from_socket(listen_at(fleet.layout.control)) as listener, background() as tasks:
        tasks.keep_going(partial(accept, listener))
        yield
    fleet.layout.control.unlink(missing_ok=True)


async def _lend(fleet: "Fleet", stream: SocketStream) -> None:
    async def tell(**reply: str) -> None:
        with suppress(*_GONE):
            await stream.send(json.dumps(reply).encode() + b"\n")
            await stream.receive()

    async def lend_if_still(box: Box) -> bool:
        if is_still := box.id not in fleet.machines.attendants:
            await tell(folder=os.fspath(fleet.layout.box(box.id)))
        return is_still

    async with stream:
        with suppress(*_GONE):
            box = await fleet.database.first(Box, "id = ? AND NOT removing", (await stream.receive()).decode())
            try:
                if box and not await fleet.boxes.with_lock(box, lend_if_still):
                    snapshot = await fleet.copies.take(box, None, unheard, durable=False, charged=False)
                    await tell(folder=os.fspath(fleet.layout.snapshot(snapshot.id)))
                    await fleet.copies.drop(snapshot)
                elif box is None:
                    await tell()
            except HopdError as error:
                await tell(**({} if error.code == "not_found" else {"error": error.message}))


@asynccontextmanager
async def borrow_disk(layout: Layout, box: Box) -> AsyncIterator[Path | None]:
    """None if the box has been removed."""
    lost = UnavailableError("the daemon went away during the backup", "start it again")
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
            await stream.send(b"done")  # It fails if the daemon has not held the folder still throughout.
        except _GONE:
            raise lost from None
