"""Carries the calls of `box-guest` commands to the daemon. Calls about services are answered in the box instead.

A call that loses its link is made again on the next one, with the latest `resume` that the daemon sent merged in.
So a command waits through a daemon restart without noticing, and every call must be safe to repeat.
"""

import asyncio
import marshal
import os
from contextlib import closing, suppress
from functools import partial

from box_guest.protocol import CALL_SOCKET
from box_guest.protocol.requests import ForwardedCall
from box_guest.protocol.streams import LinkLostError, Message
from box_guest.supervisor import tasks
from box_guest.supervisor.port import Uplink
from box_guest.supervisor.services import Services


async def listen(uplink: Uplink, services: Services) -> asyncio.Server:
    server = await asyncio.start_unix_server(partial(_serve, uplink, services), CALL_SOCKET)
    os.chmod(CALL_SOCKET, 0o666)
    return server


async def _serve(
    uplink: Uplink, services: Services, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with closing(writer), suppress(ConnectionError, EOFError):
        size = int.from_bytes(await reader.readexactly(4))
        request = marshal.loads(await reader.readexactly(size))
        if request["op"] != "services":
            # The read ends when the caller hangs up, and that cancels the call.
            return await tasks.race(_forward_call(uplink, ForwardedCall(request), writer), reader.read(1))
        try:
            reply = {"reply": await services.answer(request)}
        except OSError as error:
            hint = "remove a service, or free some disk space"
            reply = {"error": {"code": "failed", "message": error.strerror or str(error), "hint": hint}}
        return await _send(writer, reply)


async def _send(writer: asyncio.StreamWriter, message: Message) -> None:
    data = marshal.dumps(message)
    writer.write(len(data).to_bytes(4) + data)
    await writer.drain()


async def _forward_call(uplink: Uplink, request: ForwardedCall, writer: asyncio.StreamWriter) -> None:
    """Sends a call to the daemon, again after each lost link, and passes the daemon's messages to the caller."""
    send_to_caller = partial(_send, writer)
    copies_at_start = uplink.copies
    while True:
        link = await uplink.wait()
        if uplink.copies != copies_at_start:
            reason = "this box is now a copy, and the call stayed with the original"
            return await send_to_caller(
                {"error": {"code": "failed", "message": reason, "hint": "run the command again"}}
            )
        with suppress(LinkLostError), await link.open(request) as stream:
            while (message := await stream.receive()) is not None:
                request |= message.get("resume", {})
                await send_to_caller(message)
                if "reply" in message:
                    return None
            return await send_to_caller(await stream.result())
