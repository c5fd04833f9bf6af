"""A command in a box."""

import asyncio
import io
import json
import os
import posixpath
import threading
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from functools import partial
from queue import SimpleQueue
from typing import IO, Any, Self

from hopd.client._channel import Channel
from hopd.client._connection import Connection
from hopd.client._control import check_seconds
from hopd.client._errors import InvalidRequestError, from_daemon
from hopd.client._models import Chunk, ExecResult

Data = str | bytes | bytearray | IO[bytes] | Iterable[bytes] | AsyncIterable[bytes]
CHUNK_SIZE = 256 * 1024
MAX_OUTPUT = 64 * 1024 * 1024
_MAX_ARGUMENT_SIZE = 128 * 1024 - 1
_CD_AND_EXEC = 'cd -- "$1" || exit 125; shift; exec "$@"'


class AsyncProcess:
    """A running command. Iterating gives its output as it comes."""

    def __init__(self, connection: Connection, channel: Channel) -> None:
        self._connection = connection
        self._channel = channel
        self._input_failure: Exception | None = None
        self._last = b""
        self._exit_code: int | None = None
        self._timed_out = False

    @property
    def exit_code(self) -> int | None:
        """The exit code, or None until the output has been read to its end."""
        return self._exit_code

    @property
    def timed_out(self) -> bool:
        return self._timed_out

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Chunk:
        if chunk := await self._channel.read():
            self._last = chunk.data
            return chunk
        if self._input_failure:
            raise self._input_failure
        if self._channel.exit_message is None:
            await self._connection.raise_no_result(self._last.decode(errors="replace") if self._channel.status else "")
        ending = json.loads(self._channel.exit_message)
        if "error" in ending:
            raise from_daemon(ending["error"])
        self._exit_code = ending["exit_code"]
        self._timed_out = ending["timed_out"]
        raise StopAsyncIteration

    async def signal(self, name: str) -> None:
        """Sends a signal, such as "INT" or "TERM", to the command's process group."""
        if not (name.isascii() and name.isalnum()):
            raise InvalidRequestError(f"{name!r} is not a signal's name", "give one such as INT or TERM")
        self._channel.signal(name.upper().removeprefix("SIG"))

    async def wait(self, *, max_output: int = MAX_OUTPUT) -> ExecResult:
        """Waits for the end. The result has the output that had not been read yet."""
        kept = {"stdout": bytearray(), "stderr": bytearray()}
        room = check_max_output(max_output)
        async for chunk in self:
            kept[chunk.stream] += chunk.data[: max(room, 0)]
            room -= len(chunk.data)
        assert self._exit_code is not None
        return ExecResult(self._exit_code, bytes(kept["stdout"]), bytes(kept["stderr"]), self._timed_out, room < 0)

    async def _feed(self, stdin: Data) -> None:
        try:
            async for piece in pieces(stdin):
                await self._channel.write(piece)
                await asyncio.sleep(0)  # A channel that has closed never makes its writer wait.
            self._channel.write_eof()
        except Exception as error:
            self._input_failure = error
            self._channel.close()


def check_max_output(size: int) -> int:
    if size < 0:
        raise InvalidRequestError(f"max_output cannot be {size}", "give a number of bytes")
    return size


async def pieces(data: Data) -> AsyncIterator[bytes]:
    """Yields the data in pieces, none of them empty. A source that may block is read in a thread."""
    if isinstance(data, str | bytes | bytearray):
        whole = data.encode() if isinstance(data, str) else data
        for start in range(0, len(whole), CHUNK_SIZE):
            yield bytes(whole[start : start + CHUNK_SIZE])
        return
    source = data if isinstance(data, AsyncIterable) else _in_thread(data)
    async for block in source:
        if not isinstance(block, bytes | bytearray):
            raise TypeError(f"a stream must give bytes, not {type(block).__name__}; open a file in binary mode")
        async for piece in pieces(block):
            yield piece


async def _in_thread(data: IO[bytes] | Iterable[bytes]) -> AsyncIterator[bytes]:
    source = _reads(data) if hasattr(data, "read") else iter(data)
    wanted: SimpleQueue[Future[bytes | None] | None] = SimpleQueue()

    def serve() -> None:
        while (answer := wanted.get()) and answer.set_running_or_notify_cancel():
            try:
                answer.set_result(next(source, None))
            except BaseException as error:
                answer.set_exception(error)

    # This is no pool's thread, since a few stalled sources would exhaust the loop's pool, and pools block the exit.
    threading.Thread(target=serve, name="hopd-input", daemon=True).start()
    try:
        while True:
            next_piece = Future[bytes | None]()
            wanted.put(next_piece)
            piece = await asyncio.wrap_future(next_piece)
            if piece is None:
                return
            yield piece
    finally:
        wanted.put(None)


def _reads(file: Any) -> Iterator[bytes]:
    """Yields data as soon as it is available, where `read` would wait for a whole chunk."""
    read = file.read
    if isinstance(file, io.BufferedReader) and isinstance(file.raw, io.FileIO) and not file.seekable():
        # Python aborts at exit if a thread is blocked in stdin's buffer. So drain the buffer, then read the raw file.
        blocking = os.get_blocking(file.fileno())
        os.set_blocking(file.fileno(), False)
        try:
            held = file.read1()
        finally:
            os.set_blocking(file.fileno(), blocking)
        yield held
        read = file.raw.read
    elif getattr(type(file), "read1", None) is not io.BufferedIOBase.read1:  # The base class's read1 only raises.
        read = getattr(file, "read1", read)
    yield from iter(partial(read, CHUNK_SIZE), b"")


def from_home(path: str | os.PathLike[str]) -> str:
    """Turns a leading ~ into a relative path, which works because commands start in the home folder."""
    path = os.fspath(path)
    return f".{path[1:]}" if path == "~" or path.startswith("~/") else path


def _argv(command: str | Sequence[str], cwd: str | None) -> list[str]:
    if isinstance(command, str):
        argv = ["bash", "-c", "--", command]
        if cwd is None:
            return argv
    else:
        argv = list(command)
    if not argv:
        raise InvalidRequestError("the command is an empty list", "name a program")
    # Going through the shell also gives a missing program the usual exit status, 127.
    return ["sh", "-c", _CD_AND_EXEC, "sh", posixpath.join(".", from_home(cwd or ".")), *argv]


def _check(argv: list[str], env: Mapping[str, str]) -> None:
    for name in env:
        if not (name.isascii() and name.isidentifier()):
            raise InvalidRequestError(f"{name!r} is not a valid variable name", "use letters, digits and _")
    for word in (*argv, *(f"{name}={value}" for name, value in env.items())):
        if "\0" in word or len(word.encode(errors="replace")) > _MAX_ARGUMENT_SIZE:
            message = "a command, an argument or a variable is at most 128 KiB, with no NUL"
            raise InvalidRequestError(message, "send such data as stdin, or write it to a file")


@asynccontextmanager
async def start(
    connection: Connection,
    box: str,
    command: str | Sequence[str],
    *,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Data | None = None,
    timeout: float = 0,
) -> AsyncIterator[AsyncProcess]:
    """Runs a command during the block. Leaving it closes the channel, which makes the daemon kill the command."""
    argv = _argv(command, cwd)
    env = {name: str(value) for name, value in (env or {}).items()}
    _check(argv, env)
    limit = check_seconds(timeout, "timeout") or None
    request = {"box": box, "argv": argv, "env": env, "stdin": stdin is not None, "timeout": limit}
    with closing(await connection.open("sdk-exec", json.dumps(request).encode() + b"\n")) as channel:
        process = AsyncProcess(connection, channel)
        if stdin is None:
            yield process
            return
        feeding = asyncio.create_task(process._feed(stdin))
        try:
            yield process
        finally:
            feeding.cancel()
