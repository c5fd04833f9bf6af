"""The client's and the server's side of HTTP/1.1, on a stream. Input that is not HTTP raises h11.ProtocolError."""

import json
from collections.abc import AsyncGenerator

import anyio
import h11

from hopd.egress.streams import Peekable

Headers = list[tuple[bytes, bytes]]

HOP_BY_HOP = frozenset(
    (b"connection", b"keep-alive", b"proxy-authenticate", b"proxy-connection", b"te", b"transfer-encoding", b"upgrade")
)


class BodyTooLargeError(Exception):
    pass


class HttpPeer:
    """One end of an HTTP connection, which sends and receives h11's events."""

    def __init__(self, stream: Peekable, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.stream = stream
        self._http = h11.Connection(role)

    async def next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            try:
                self._http.receive_data(await self.stream.receive())
            except anyio.EndOfStream:
                self._http.receive_data(b"")
        return event

    async def send(self, event: h11.Event) -> None:
        if data := self._http.send(event):
            await self.stream.send(data)

    def next_exchange(self) -> bool:
        """Gets ready for another request, and returns whether the connection can carry one."""
        if self._http.states == {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
            self.return_unread_data()
            self._http = h11.Connection(self._http.our_role)
        return self._http.our_state is h11.IDLE

    def return_unread_data(self) -> None:
        """Puts the bytes that h11 read beyond the last message back on the stream."""
        self.stream.ahead = self._http.trailing_data[0] + self.stream.ahead


class HttpServer(HttpPeer):
    def __init__(self, stream: Peekable) -> None:
        super().__init__(stream, h11.SERVER)

    async def next_request(self) -> h11.Request | None:
        """Returns the head of the next request, or None if the connection will carry no more."""
        if not self.next_exchange():
            return None
        event = await self.next_event()
        return event if isinstance(event, h11.Request) else None

    async def body(self) -> AsyncGenerator[bytes, None]:
        if self._http.they_are_waiting_for_100_continue:
            await self.send(h11.InformationalResponse(status_code=100, headers=[]))
        while isinstance(event := await self.next_event(), h11.Data):
            yield event.data

    async def hung_up(self) -> None:
        """Returns if the client disconnects. Use it while the reply to that client is being prepared."""
        if await self.stream.peek_more():
            await anyio.sleep_forever()

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self.send(h11.Response(status_code=status, headers=[*headers, (b"content-length", b"%d" % len(body))]))
        await self.send(h11.Data(data=body))
        await self.send(h11.EndOfMessage())

    async def reply_json(self, status: int, content: object, headers: Headers) -> None:
        await self.reply(status, [*headers, (b"content-type", b"application/json")], json.dumps(content).encode())
