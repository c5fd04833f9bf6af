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
    path = request.query_params.get("path")
    if not path:
        raise EnvdError("invalid_argument", "the path is missing")
    return path


async def download(target: Target, exchange: Exchange) -> None:
    path = _path(exchange.request)
    target.audit("read file")
    async with target.call("download", exchange.request.query_params.get("username", "")) as stream:
        with suppress(StreamClosedError):
            await stream.send({"path": path})
        async with until(exchange.client_left):
            description = await stream.receive(_LONGEST_REPLY)
            if description is None:
                check_result(await stream.result())
                raise StreamClosedError
            stated_size = description.get("size")
            size = stated_size if isinstance(stated_size, int) and stated_size > 0 else None
            file_name = quote(posixpath.basename(path), safe="")
            headers = _AS_DATA | {"Content-Disposition": f"attachment; filename*=UTF-8''{file_name}"}
            if size:
                headers["Content-Length"] = str(size)
            await exchange.begin(headers)
            sent = 0
            while sent != size:
                data = await stream.read(size - sent if size else _PIECE)
                if not data:
                    break
                sent += len(data)
                await exchange.write(data)
            if size is None:
                check_result(await stream.result())
            # The reply for a file that has shrunk is left unfinished, which the client sees.
            if size is None or sent == size:
                await exchange.write(b"", last=True)


async def _decompressed(pieces: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Decompresses gzip data. It yields at most _PIECE bytes at a time, however much the input expands."""
    gzip = zlib.decompressobj(31)
    try:
        async for piece in pieces:
            data = b""
            while piece or (data and not gzip.eof):
                if gzip.eof:  # A gzip file may have several members.
                    gzip = zlib.decompressobj(31)
                data = gzip.decompress(piece, _PIECE)
                if data:
                    yield data
                piece = gzip.unused_data if gzip.eof else gzip.unconsumed_tail
        is_whole = gzip.eof
    except zlib.error:
        is_whole = False
    if not is_whole:
        raise EnvdError("invalid_argument", "the body is not whole gzip data")


async def _parts(request: Request) -> AsyncGenerator[FileStart | bytes, None]:
    """Yields the start of each uploaded file and then its bytes, whether the body is a form or one bare file."""
    content_type = request.headers.get("content-type", "")
    body = request.stream()
    pieces = _decompressed(body) if request.headers.get("content-encoding") == "gzip" else body
    if content_type.startswith("multipart/"):
        async for part in file_parts(content_type, pieces):
            yield part
    else:
        yield FileStart(_path(request))
        async for piece in pieces:
            yield piece


async def _finish(stream: Stream) -> bytes:
    """Ends the upload of one file, and returns the guest's JSON for it. Raises if the guest could not write it."""
    stream.write_eof()
    reply = await stream.receive_bytes(_LONGEST_REPLY)
    check_result(await stream.result())
    if reply is None:
        raise StreamClosedError
    return reply


async def upload(target: Target, exchange: Exchange) -> None:
    """Writes each file of the request into the sandbox.

    A `path` in the URL outranks the names of the parts, so a URL that is signed for one path writes no other.
    """
    request = exchange.request
    written: list[bytes] = []
    parts = _parts(request)
    metadata = {
        name.removeprefix(_METADATA): value for name, value in request.headers.items() if name.startswith(_METADATA)
    }
    target.audit("write file")
    try:
        async with AsyncExitStack() as current_file:
            stream = None
            async for part in parts:
                if isinstance(part, FileStart):
                    if stream:
                        written.append(await _finish(stream))
                    if len(written) >= MAX_FILES:
                        raise EnvdError("invalid_argument", f"an upload has at most {MAX_FILES:,} files; send fewer")
                    await current_file.aclose()
                    user = request.query_params.get("username", "")
                    stream = await current_file.enter_async_context(target.call("upload", user))
                    await stream.send({"path": request.query_params.get("path") or part.name, "metadata": metadata})
                elif stream:
                    try:
                        await stream.write(part)
                    except StreamClosedError:
                        await _finish(stream)
            if stream:
                written.append(await _finish(stream))
    finally:
        await parts.aclose()
    await target.fleet.sandboxes.write_out(target.who, target.box)
    await exchange.reply(Response(b"[%s]" % b",".join(written), headers=GUARDS, media_type="application/json"))
