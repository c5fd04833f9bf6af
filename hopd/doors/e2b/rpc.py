"""Connect RPC, with the JSON codec. Messages are passed between the client and the guest unread.

On HTTP a streamed message has a byte of flags and its length in front. On the link it has only the length.
"""

import base64
import json
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio
from starlette.requests import Request
from starlette.responses import JSONResponse

from box_guest.protocol.streams import MAX_MESSAGE, Stream, StreamClosedError
from hopd.core.concurrency import task_group, until
from hopd.doors.e2b.envd import Exchange, Target
from hopd.doors.e2b.errors import RPC_STATUSES, EnvdError, check_result
from hopd.doors.web.replies import GUARDS, read_body

_METHODS = {
    "process.Process": "List Connect Start Update StreamInput SendInput SendSignal CloseStdin",
    "filesystem.Filesystem": "Stat MakeDir Move ListDir Remove WatchDir CreateWatcher GetWatcherEvents RemoveWatcher",
}
PATHS = [f"/{service}/{method}" for service, methods in _METHODS.items() for method in methods.split()]
_PROCESS_KEEPALIVE = b'{"event":{"keepalive":{}}}'
_KEEPALIVES = {"Start": _PROCESS_KEEPALIVE, "Connect": _PROCESS_KEEPALIVE, "WatchDir": b'{"keepalive":{}}'}
_STREAMED = {*_KEEPALIVES, "StreamInput"}
_STREAM_TYPE = "application/connect+json"
_END = 2
"""The flag on the last message of a streamed reply."""
_LONGEST_REPLY = 64 * 1024 * 1024
_KEEPALIVE_INTERVAL = 50


def envelope(data: bytes, flags: int = 0) -> bytes:
    return bytes([flags]) + len(data).to_bytes(4) + data


async def unwrap(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Yields the messages of a streamed request, without their envelopes."""
    held = bytearray()
    async for piece in pieces:
        held += piece
        while len(held) >= 5:
            flags = held[0]
            size = int.from_bytes(held[1:5])
            if flags or size > MAX_MESSAGE:
                rule = f"a message must be uncompressed, and at most {MAX_MESSAGE >> 20} MiB"
                raise EnvdError("invalid_argument", rule)
            if len(held) < 5 + size:
                break
            yield bytes(held[5 : 5 + size])
            del held[: 5 + size]
    if held:
        raise EnvdError("invalid_argument", "the request ends within a message")


def _method(request: Request) -> str:
    return str(request.scope["path"].rpartition("/")[2])


def _user(request: Request) -> str:
    """Returns the sandbox's user that the call is for. The SDKs send that as a Basic login with no password."""
    _, _, encoded = request.headers.get("authorization", "").partition(" ")
    try:
        return base64.b64decode(encoded).decode().partition(":")[0]
    except ValueError:
        raise EnvdError("unauthenticated", "the user's name is not valid") from None


def _number(request: Request, header: str) -> int | None:
    value = request.headers.get(header, "")
    return int(value) if value.isdecimal() and len(value) < 13 else None


async def serve(target: Target, exchange: Exchange) -> None:
    request = exchange.request
    method = _method(request)
    media_type, _, _ = request.headers.get("content-type", "").partition(";")
    if not media_type.endswith("json"):
        raise EnvdError("unimplemented", "hopd speaks Connect RPC with the JSON codec only")
    if method == "Start":
        target.audit("exec")
    timeout_ms = _number(request, "connect-timeout-ms")
    timeout = timeout_ms / 1000 if timeout_ms else None
    with anyio.move_on_after(timeout):
        async with target.call(method, _user(request), timeout) as stream:
            with suppress(StreamClosedError):  # The guest has refused the call, and its result says why.
                await _pass_request(request, stream)
            async with until(exchange.client_left):
                if method in _STREAMED:
                    await _pass_stream(stream, exchange)
                else:
                    await _pass_reply(stream, exchange)
        return
    raise EnvdError("deadline_exceeded", "the call did not end within its timeout")


async def _pass_request(request: Request, stream: Stream) -> None:
    if _method(request) in _STREAMED:
        async for message in unwrap(request.stream()):
            await stream.write(len(message).to_bytes(4) + message)
    else:
        message = await read_body(request, MAX_MESSAGE, "a message")
        await stream.write(len(message).to_bytes(4) + message)
    stream.write_eof()


async def _pass_reply(stream: Stream, exchange: Exchange) -> None:
    """Passes the guest's one reply to the client. It goes a piece at a time, since a listing can be large."""
    size = await stream.receive_size(_LONGEST_REPLY)
    if size is None:
        check_result(await stream.result())
        raise StreamClosedError
    await exchange.begin(GUARDS | {"Content-Type": "application/json", "Content-Length": str(size)})
    remaining = size
    while remaining:
        data = await stream.read(remaining)
        if not data:
            break
        remaining -= len(data)
        await exchange.write(data, last=remaining == 0)


async def _pass_stream(stream: Stream, exchange: Exchange) -> None:
    """Passes each of the guest's messages to the client, with keepalives for the methods that have them."""

    async def keep_alive(message: bytes) -> None:
        while True:
            await anyio.sleep(_number(exchange.request, "keepalive-ping-interval") or _KEEPALIVE_INTERVAL)
            await exchange.write(envelope(message))

    await exchange.begin(GUARDS | {"Content-Type": _STREAM_TYPE, "X-Accel-Buffering": "no"})
    async with task_group() as group:
        if keepalive := _KEEPALIVES.get(_method(exchange.request)):
            group.start_soon(keep_alive, keepalive)
        while (message := await stream.receive_bytes()) is not None:
            await exchange.write(envelope(message))
        check_result(await stream.result())
        group.cancel_scope.cancel()
    await exchange.write(envelope(b"{}", _END), last=True)


async def send_error(exchange: Exchange, error: EnvdError) -> None:
    """Reports a failure as Connect does: in the last message of a streamed reply, or else as the whole reply."""
    code = "internal" if error.code == "no_space" else error.code
    body = {"code": code, "message": str(error)}
    if _method(exchange.request) in _STREAMED:
        if not exchange.has_begun:
            await exchange.begin(GUARDS | {"Content-Type": _STREAM_TYPE})
        await exchange.write(envelope(json.dumps({"error": body}).encode(), _END), last=True)
    elif not exchange.has_begun:
        await exchange.reply(JSONResponse(body, RPC_STATUSES[code], GUARDS))
