"""A box's files."""

import asyncio
import errno
import os
import posixpath
import stat
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path

from hopd.client._connection import Connection
from hopd.client._errors import HopdError, InvalidRequestError
from hopd.client._process import CHUNK_SIZE, AsyncProcess, Data, from_home, pieces, start

_MAX_STDERR = 8192
# This finds hopd's own Python if the box has the tools disk, and else the image's.
_PYTHON = ("sh", "-c", 'PATH=/run/hopd-tools/bin:/usr/bin; exec python3 "$@"', "sh")
_PROGRAM = Path(__file__).with_name("_in_box.py").read_text(encoding="utf-8")


class AsyncFiles:
    """Paths are absolute, or from the home folder. What the box's file system refuses is raised as that OSError."""

    def __init__(self, connection: Connection, box: str) -> None:
        self._connection = connection
        self._box = box

    async def read(self, path: str) -> bytes:
        return b"".join([piece async for piece in self.stream(path)])

    async def stream(self, path: str) -> AsyncGenerator[bytes, None]:
        """Yields the file in pieces, for one that is too large to hold."""
        stderr_output = b""
        async with self._start(_checked(path)) as process:
            async for chunk in process:
                if chunk.stream == "stdout":
                    yield chunk.data
                else:
                    stderr_output = (stderr_output + chunk.data)[:_MAX_STDERR]
        _raise_for(process.exit_code, stderr_output)

    async def write(self, path: str, data: Data, *, mode: int | None = None) -> None:
        """Makes its folders, and replaces the file in one step or not at all. It keeps its mode unless one is given."""
        if mode is not None and not 0 <= mode <= 0o7777:
            raise InvalidRequestError(f"{mode} is not a file's mode", "give one such as 0o755")
        header = _entry_header("file", _checked(path), mode)

        async def fields() -> AsyncIterator[bytes]:
            yield header
            async for piece in pieces(data):
                yield _field(piece)
            yield _field(b"") + _field(b"")  # One empty field ends the file, and another ends the input.

        await self._send(fields())

    async def upload(self, source: str | os.PathLike[str], path: str) -> None:
        """Copies a local file or folder to `path`, with its files' modes. Links inside a folder stay links."""
        resolved = await asyncio.to_thread(Path(source).resolve, strict=True)
        await self._send(_in_batches(_entries(resolved, _checked(path))))

    async def _send(self, fields: Data) -> None:
        async with self._start(stdin=fields) as process:
            result = await process.wait(max_output=_MAX_STDERR)
        _raise_for(result.exit_code, result.stderr)

    def _start(self, *arguments: str, stdin: Data | None = None) -> AbstractAsyncContextManager[AsyncProcess]:
        return start(self._connection, self._box, [*_PYTHON, "-ISc", _PROGRAM, *arguments], stdin=stdin)


def _checked(path: str) -> str:
    path = from_home(path)
    if not path or "\0" in path:
        raise InvalidRequestError(f"{path!r} is not a valid path", "give one that is not empty and has no NUL")
    return path


def _raise_for(exit_code: int | None, stderr_output: bytes) -> None:
    if exit_code == 0:
        return
    name, _, path = stderr_output.decode(errors="surrogateescape").partition(" ")
    # The box sends the errno's name, since the numbers differ between systems.
    number = getattr(errno, name, None)
    if isinstance(number, int):
        raise OSError(number, "Not a regular file" if number == errno.EINVAL else os.strerror(number), path)
    hint = "check that python3 still works in the box"
    raise HopdError(f"the transfer ended with status {exit_code}", hint, stderr_output.decode(errors="replace"))


def _field(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _entry_header(kind: str, path: str, mode: int | None = None) -> bytes:
    words = (kind, path, "" if mode is None else str(mode))
    return b"".join(_field(word.encode(errors="surrogateescape")) for word in words)


def _entries(source: Path, path: str, prefix: str = "") -> Iterator[bytes]:
    mode = source.lstat().st_mode
    if stat.S_ISLNK(mode):
        yield _entry_header("link", path) + _field(os.fsencode(os.readlink(source)))
    elif stat.S_ISDIR(mode):
        yield _entry_header(f"{prefix}folder", path)
        for child in sorted(source.iterdir()):
            yield from _entries(child, posixpath.join(path, child.name), "inner ")
    elif stat.S_ISREG(mode):
        with source.open("rb") as file:
            yield _entry_header(f"{prefix}file", path, mode & 0o777)
            yield from map(_field, iter(partial(file.read, CHUNK_SIZE), b""))
        yield _field(b"")
    else:
        raise InvalidRequestError(f"{source} is not a file, a folder or a link", "move it away, and upload again")


def _in_batches(fields: Iterator[bytes]) -> Iterator[bytes]:
    """Joins fields into batches, since each costs a trip to a thread. The last ends with the empty field."""
    batch = bytearray()
    for field in fields:
        batch += field
        if len(batch) >= CHUNK_SIZE:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch) + _field(b"")
