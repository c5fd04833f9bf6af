"""The server's side of HTTP/1.1, on a stream from a box."""

import json
from collections.abc import Iterable

import h11

from box_guest.streams import Stream

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    (b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade")
)


class BodyTooLargeError(Exception):
    pass


class HttpServer:
    """Raises h11.ProtocolError on anything that is not HTTP."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.SERVER)

    async def next_request(self) -> h11.Request | None:
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self._http.start_next_cycle()
        if self._http.our_state is not h11.IDLE:
            return None
        event = await self._next_event()
        return event if isinstance(event, h11.Request) else None

    async def read_body(self, limit: int) -> bytes:
        if self._http.they_are_waiting_for_100_continue:
            await self._send(h11.InformationalResponse(status_code=100, headers=[]))
        body = bytearray()
        while isinstance(event := await self._next_event(), h11.Data):
            body += event.data
            if len(body) > limit:
                raise BodyTooLargeError
        return bytes(body)

    async def hung_up(self) -> None:
        """For use while a reply is awaited. It returns if the client leaves."""
        if data := await self._stream.read():
            self._http.receive_data(data)
            await self._stream.closed.wait()

    async def start_reply(self, status: int, headers: Iterable[tuple[bytes, bytes]]) -> None:
        await self._send(h11.Response(status_code=status, headers=list(headers)))

    async def write(self, data: bytes) -> None:
        await self._send(h11.Data(data=data))

    async def end_reply(self) -> None:
        await self._send(h11.EndOfMessage())

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self.start_reply(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body)
        await self.end_reply()

    async def reply_json(self, status: int, content: object, headers: Headers) -> None:
        await self.reply(status, [*headers, (b"content-type", b"application/json")], json.dumps(content).encode())

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._stream.read())
        return event

    async def _send(self, event: h11.Event) -> None:
        await self._stream.write(self._http.send(event) or b"")
