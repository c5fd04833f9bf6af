"""Carries one request, or one WebSocket, to a server in a box."""

from contextlib import suppress

import anyio
import h11
import wsproto
from starlette.types import Receive, Scope, Send
from wsproto import events
from wsproto.utilities import ProtocolError

from box_guest.streams import Stream
from hopd.doors.web.headers import towards_box, towards_browser
from hopd.doors.web.replies import BadGatewayError
from hopd.egress.http import Headers, HttpPeer
from hopd.egress.streams import BoxStream, Peekable
from hopd.tasks import until

MAX_SOCKET_MESSAGE = 16 * 1024 * 1024
_HANDSHAKE_TIMEOUT = 60
_TOO_BIG = 1009


def target_of(scope: Scope) -> bytes:
    return bytes(scope["raw_path"] + (b"?" + scope["query_string"] if scope["query_string"] else b""))


async def carry(stream: Stream, app_url: str, scope: Scope, receive: Receive, send: Send) -> None:
    """Raises BadGatewayError only while nothing has been sent."""
    headers = towards_box(scope["headers"], app_url)
    await (_carry_request if scope["type"] == "http" else _carry_socket)(stream, headers, scope, receive, send)


async def _carry_request(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = HttpPeer(Peekable(BoxStream(stream)), h11.CLIENT)
    if b"transfer-encoding" in dict(scope["headers"]):
        headers = [*(it for it in headers if it[0] != b"content-length"), (b"transfer-encoding", b"chunked")]

    async def upload_until_gone() -> None:
        while (message := await receive())["type"] == "http.request":
            with suppress(ConnectionError, h11.ProtocolError):  # A server may answer without reading it all.
                await server.send(h11.Data(message.get("body", b"")))
                if not message.get("more_body"):
                    await server.send(h11.EndOfMessage())

    answered = False
    with suppress(ConnectionError, h11.ProtocolError):
        headers = [*headers, (b"connection", b"close")]
        await server.send(h11.Request(method=scope["method"], target=target_of(scope), headers=headers))
        async with until(upload_until_gone):
            while isinstance(reply := await server.next_event(), h11.InformationalResponse):
                await anyio.lowlevel.checkpoint()
            if not isinstance(reply, h11.Response) or reply.status_code > 599:
                raise ConnectionResetError
            passed, answered = towards_browser(list(reply.headers)), True
            if b"transfer-encoding" in dict(reply.headers):
                passed = [header for header in passed if header[0] != b"content-length"]
            await send({"type": "http.response.start", "status": reply.status_code, "headers": passed})
            while isinstance(event := await server.next_event(), h11.Data):
                await send({"type": "http.response.body", "body": bytes(event.data), "more_body": True})
            await send({"type": "http.response.body"})
        return
    if not answered:
        raise BadGatewayError("the box's server gave no HTTP answer", "check that it speaks plain HTTP on this port")


async def _carry_socket(stream: Stream, headers: Headers, scope: Scope, receive: Receive, send: Send) -> None:
    server = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)

    async def tell(event: events.Event) -> None:
        await stream.write(server.send(event))

    async def next_event() -> events.Event:
        while (event := next(server.events(), None)) is None:
            if not (data := await stream.read()):
                raise ConnectionResetError
            server.receive_data(data)
        return event

    async def upwards() -> None:
        with suppress(ConnectionError, ProtocolError):
            while (message := await receive())["type"] != "websocket.disconnect":
                if message["type"] == "websocket.receive":
                    text = message.get("text")
                    await tell(events.BytesMessage(message["bytes"]) if text is None else events.TextMessage(text))
            await tell(events.CloseConnection(message.get("code", 1000), message.get("reason")))

    accepted = None
    with suppress(OSError, ProtocolError, h11.ProtocolError, ValueError), anyio.fail_after(_HANDSHAKE_TIMEOUT):
        host, target = headers[0][1].decode(), target_of(scope).decode()
        await tell(events.Request(host, target, extra_headers=headers[1:], subprotocols=scope["subprotocols"]))
        accepted = await next_event()
    if not isinstance(accepted, events.AcceptConnection):
        raise BadGatewayError("the box's server did not accept the WebSocket", "check its path")
    passed = towards_browser(accepted.extra_headers)
    await receive()
    with suppress(OSError, ProtocolError, RuntimeError):  # Either end has gone.
        await send({"type": "websocket.accept", "subprotocol": accepted.subprotocol, "headers": passed})
        async with until(upwards):
            held = bytearray()
            while not isinstance(event := await next_event(), events.CloseConnection):
                if isinstance(event, events.Ping):
                    await tell(event.response())
                elif isinstance(event, events.Message):
                    held += event.data.encode() if isinstance(event.data, str) else event.data
                    if len(held) > MAX_SOCKET_MESSAGE:
                        return await send({"type": "websocket.close", "code": _TOO_BIG})
                    if event.message_finished:
                        whole = {"text": held.decode()} if isinstance(event.data, str) else {"bytes": bytes(held)}
                        await send({"type": "websocket.send", **whole})
                        held.clear()
            await send({"type": "websocket.close", "code": event.code, "reason": event.reason})
    return None
