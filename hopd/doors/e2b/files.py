"""Downloads from a sandbox and uploads to it, streamed both ways."""

import posixpath
import zlib
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import AsyncExitStack, suppress
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from box_guest.protocol.streams import Stream, StreamClosedError
from hopd.core.concurrency import until
from hopd.doors.e2b.envd import Exchange, Target
from hopd.doors.e2b.errors import EnvdError, check_result
from hopd.doors.e2b.multipart import FileStart, file_parts
from hopd.doors.web.replies import GUARDS

MAX_FILES = 10_000
_METADATA = "x-metadata-"
_PIECE = 1024 * 1024
_LONGEST_REPLY = 128 * 1024
# A file is on the dashboard's origin, so no browser may take it for a page or a script.
_AS_DATA = GUARDS | {
    "Content-Type": "application/octet-stream",
    "Content-Security-Policy": "sandbox; default-src 'none'",
}


def _path(request: Request) -> str:
    if not (path := request.query_params.get("path")):
        raise EnvdError("invalid_argument", "the path is missing")
    return path


async def download(target: Target, exchange: Exchange) -> None:
    path = _path(exchange.request)
    target.audit("read file")
    async with target.call("download", exchange.request.query_params.get("username", "")) as stream:
        with suppress(StreamClosedError):
            await stream.send({"path": path})
        async with until(exchange.client_left):
            if (start := await stream.receive(_LONGEST_REPLY)) is None:
                check_result(await stream.result())
                raise StreamClosedError
            size = size if isinstance(size := start.get("size"), int) and size > 0 else None
            named = {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(posixpath.basename(path), safe='')}"}
            await exchange.begin(_AS_DATA | named | ({"Content-Length": str(size)} if size else {}))
            sent = 0
            while sent != size and (data := await stream.read(size - sent if size else _PIECE)):
                sent += len(data)
                await exchange.write(data)
            if size is None:
                check_result(await stream.result())
            if size in (None, sent):  # A file that has shrunk is left unfinished, which the client sees.
                await exchange.write(b"", last=True)


async def _decompressed(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """A piece at a time, however much one expands."""
    gzip = zlib.decompressobj(31)
    try:
        async for piece in pieces:
            data = b""
            while piece or (data and not gzip.eof):
                gzip = zlib.decompressobj(31) if gzip.eof else gzip  # A gzip file may have several members.
                if data := gzip.decompress(piece, _PIECE):
                    yield data
                piece = gzip.unused_data if gzip.eof else gzip.unconsumed_tail
        is_whole = gzip.eof
    except zlib.error:
        is_whole = False
    if not is_whole:
        raise EnvdError("invalid_argument", "the body is not whole gzip data")


async def _parts(request: Request) -> AsyncGenerator[FileStart | bytes, None]:
    kind, body = request.headers.get("content-type", ""), request.stream()
    pieces = _decompressed(body) if request.headers.get("content-encoding") == "gzip" else body
    if kind.startswith("multipart/"):
        async for part in file_parts(kind, pieces):
            yield part
    else:
        yield FileStart(_path(request))
        async for piece in pieces:
            yield piece


async def _finish(stream: Stream) -> bytes:
    stream.write_eof()
    reply = await stream.receive_bytes(_LONGEST_REPLY)
    check_result(await stream.result())
    if reply is None:
        raise StreamClosedError
    return reply


async def upload(target: Target, exchange: Exchange) -> None:
    """A `path` in the URL outranks the names of the parts, so a URL that is signed for one writes no other."""
    request, written, parts = exchange.request, list[bytes](), _parts(exchange.request)
    metadata = {name.removeprefix(_METADATA): it for name, it in request.headers.items() if name.startswith(_METADATA)}
    target.audit("write file")
    try:
        async with AsyncExitStack() as current:
            stream = None
            async for part in parts:
                if isinstance(part, FileStart):
                    written += [await _finish(stream)] if stream else []
                    if len(written) >= MAX_FILES:
                        raise EnvdError("invalid_argument", f"an upload has at most {MAX_FILES:,} files; send fewer")
                    await current.aclose()
                    user = request.query_params.get("username", "")
                    stream = await current.enter_async_context(target.call("upload", user))
                    await stream.send({"path": request.query_params.get("path") or part.name, "metadata": metadata})
                elif stream:
                    try:
                        await stream.write(part)
                    except StreamClosedError:
                        await _finish(stream)
            written += [await _finish(stream)] if stream else []
    finally:
        await parts.aclose()
    await target.fleet.sandboxes.write_out(target.who, target.box)
    await exchange.reply(Response(b"[%s]" % b",".join(written), headers=GUARDS, media_type="application/json"))
