"""Sends an operation's replies as server-sent events."""

import anyio
from starlette.datastructures import Headers
from starlette.types import Send

from hopd.api.runs import Events
from hopd.doors import rendering
from hopd.doors.web.replies import GUARDS

HEARTBEAT = 15
# The last of these keeps nginx from holding the events back.
_HEADERS = Headers({**GUARDS, "Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})


class EventStream:
    """The response begins only with its first event or heartbeat, so that an early error still has its own status."""

    def __init__(self, send: Send) -> None:
        self.has_begun = False
        self._send = send
        self._lock = anyio.Lock()

    async def send_reply(self, reply: object) -> None:
        position = ""
        if isinstance(reply, Events):
            # A client that reconnects sends the id back, as Last-Event-ID. By then the box may have a later run.
            position = f"id: {reply.next}\n" if reply.run is None else f"id: {reply.run}.{reply.next}\n"
        await self._write(f"{position}data: {rendering.as_json(reply)}\n")

    async def send_last(self, event: str, data: object) -> None:
        """Ends the stream with a named event, so that a client can tell its end from a lost connection."""
        await self._write(f"event: {event}\ndata: {rendering.as_json(data)}\n", is_last=True)

    async def beat_forever(self) -> None:
        """Sends a comment now and then, which keeps a proxy from closing a quiet stream."""
        while True:
            await anyio.sleep(HEARTBEAT)
            await self._write(":\n\n")

    async def _write(self, text: str, *, is_last: bool = False) -> None:
        async with self._lock:
            if not self.has_begun:
                self.has_begun = True
                await self._send({"type": "http.response.start", "status": 200, "headers": _HEADERS.raw})
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
