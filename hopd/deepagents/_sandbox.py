"""The sandbox backend. Errors that the agent can work around are returned to it, and the others are raised."""

import asyncio
import errno
import json
import posixpath
import shlex
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Self, TypedDict, TypeVar, Unpack

from deepagents.backends.protocol import (
    DeleteResult,
    ExecuteResponse,
    FileDownloadResponse,
    FileUploadResponse,
    LsResult,
)
from deepagents.backends.sandbox import BaseSandbox

from hopd.client import (
    AsyncBox,
    AsyncHopd,
    AuthenticationError,
    Box,
    Hopd,
    HopdError,
    InvalidRequestError,
    TimedOutError,
)
from hopd.client._box import EXEC_TIMEOUT, READY_TIMEOUT
from hopd.client._control import check_seconds
from hopd.client._portal import await_in_loop, run_blocking, run_shielded, shared_loop
from hopd.client._process import from_home

T = TypeVar("T")
HOME = "/home/dev"
_SHELL = "/bin/bash"
_MAX_OUTPUT = 16 * 1024 * 1024
_COULD_NOT_RUN = 125
_INVALID_PATH = "invalid_path"
_FILE_ERRORS = {
    errno.ENOENT: "file_not_found",
    errno.EISDIR: "is_directory",
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "permission_denied"),
    **dict.fromkeys((errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL), _INVALID_PATH),
}
# Deep Agents takes it for granted that a sandbox has `python`, and Debian has only `python3`.
_PREPARE = """
command -v python >/dev/null || sudo ln -s /usr/bin/python3 /usr/local/bin/python
mkdir -p -- "$1" 2>/dev/null || sudo install -d -o dev -g dev -- "$1"
"""
# The agent may have removed its workdir. If that cannot be made again, the command runs at home, where it can mend it.
_CD_AND_EXEC = """
{ [ -e "$1" ] || mkdir -p -- "$1" || sudo -n install -d -o dev -g dev -- "$1"; cd -- "$1"; } 2>/dev/null
shift; exec "$@"
"""
_LIST = """
import errno, json, os, sys
try:
    entries = os.scandir(sys.argv[1])
    print(json.dumps([{"path": entry.path, "is_dir": entry.is_dir(follow_symlinks=False)} for entry in entries]))
except OSError as error:
    names = {errno.ENOENT: "path_not_found", errno.ENOTDIR: "not_a_directory", errno.EACCES: "permission_denied"}
    sys.exit(names.get(error.errno, error.strerror))
"""


class _Options(TypedDict, total=False):
    client: Hopd | AsyncHopd | None
    name: str | None
    image: str | None
    workspace: str | None
    size: str | None
    egress: str | None
    from_snapshot: str | None
    labels: Mapping[str, str] | None
    env: Mapping[str, str] | None
    pip: Sequence[str]
    delete_after: float | None
    ready_timeout: float
    workdir: str
    timeout: float
    shell: str


class HopdSandbox(BaseSandbox):
    """Runs an agent's commands in `box`, which it never deletes. `create` makes a sandbox that has a box of its own.

    Commands run as `shell -c` in `workdir`, for `timeout` seconds unless the agent says otherwise; 0 is for ever.
    """

    def __init__(
        self, box: Box | AsyncBox, *, workdir: str = HOME, timeout: float = EXEC_TIMEOUT, shell: str = _SHELL
    ) -> None:
        self._box = box._inner if isinstance(box, Box) else box
        self._workdir = posixpath.join(".", from_home(workdir))
        self._timeout = check_seconds(timeout, "timeout")
        self._shell = shell

    @classmethod
    @contextmanager
    def create(cls, **options: Unpack[_Options]) -> Iterator[Self]:
        """Makes a box, and deletes it at the end of the block. Raises TimeoutError if it is not ready in time."""
        if isinstance(options.get("client"), AsyncHopd):
            raise TypeError("create takes a Hopd; with an AsyncHopd, use acreate")
        stack = AsyncExitStack()
        try:
            yield run_blocking(cls._open(stack, **options))
        finally:
            run_blocking(stack.aclose())

    @classmethod
    @asynccontextmanager
    async def acreate(cls, **options: Unpack[_Options]) -> AsyncIterator[Self]:
        """Makes a box, and deletes it at the end of the block. This is the form of `create` for `async with`."""
        stack = AsyncExitStack()
        client = options.get("client")
        loop = asyncio.get_running_loop() if isinstance(client, AsyncHopd) else shared_loop()
        try:
            yield await await_in_loop(cls._open(stack, **options), loop)
        finally:
            await run_shielded(await_in_loop(stack.aclose(), loop))

    @classmethod
    async def _open(
        cls,
        stack: AsyncExitStack,
        *,
        client: Hopd | AsyncHopd | None = None,
        from_snapshot: str | None = None,
        ready_timeout: float = READY_TIMEOUT,
        workdir: str = HOME,
        timeout: float = EXEC_TIMEOUT,
        shell: str = _SHELL,
        **box_options: Any,
    ) -> Self:
        """Creates the box and its sandbox. All cleanup is pushed on `stack`, even if this fails."""
        check_seconds(timeout, "timeout")
        if isinstance(client, Hopd):
            hopd = client._inner
        elif client:
            hopd = client
        else:
            hopd = await stack.enter_async_context(AsyncHopd())
        box = await hopd.boxes.create(snapshot=from_snapshot, ready_timeout=ready_timeout, **box_options)
        await stack.enter_async_context(box)
        prepared = await box.exec(["sh", "-c", _PREPARE, "sh", workdir], timeout=ready_timeout)
        if prepared.timed_out:
            raise TimedOutError(f"{box.name} was not ready within {ready_timeout:g}s", "give a longer ready_timeout")
        if prepared.exit_code != 0:
            raise InvalidRequestError(f"the workdir {workdir!r} could not be made", "name another", prepared.output)
        return cls(box, workdir=workdir, timeout=timeout, shell=shell)

    def _loop(self, otherwise: Callable[[], asyncio.AbstractEventLoop] = shared_loop) -> asyncio.AbstractEventLoop:
        """Returns the client's event loop, or `otherwise()` if that has closed."""
        loop = self._box._control.connection.loop
        return loop if loop and not loop.is_closed() else otherwise()

    @property
    def id(self) -> str:
        return self._box.id

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return run_blocking(self._execute(command, timeout), self._loop())

    async def aexecute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        return await await_in_loop(self._execute(command, timeout), self._loop(asyncio.get_running_loop))

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return run_blocking(self._upload(files), self._loop())

    async def aupload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return await await_in_loop(self._upload(files), self._loop(asyncio.get_running_loop))

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return run_blocking(self._download(paths), self._loop())

    async def adownload_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return await await_in_loop(self._download(paths), self._loop(asyncio.get_running_loop))

    def ls(self, path: str) -> LsResult:
        return run_blocking(self.als(path), self._loop())

    async def als(self, path: str) -> LsResult:
        """Lists a folder. The inherited method is replaced because it reports a failed command as an empty folder."""
        result = await self.aexecute(shlex.join(["python3", "-ISc", _LIST, path]))
        if result.truncated:
            return LsResult(error=f"Path '{path}': too many entries")
        if result.exit_code != 0:
            return LsResult(error=f"Path '{path}': {result.output.strip()}")
        _, _, last_line = result.output.rstrip().rpartition("\n")
        try:
            return LsResult(entries=json.loads(last_line))
        except ValueError:
            return LsResult(error=f"Path '{path}': unexpected output: {result.output[:200]}")

    def delete(self, file_path: str) -> DeleteResult:
        return run_blocking(self.adelete(file_path), self._loop())

    async def adelete(self, file_path: str) -> DeleteResult:
        """Deletes a file or a folder. The inherited method is replaced because it blocks a thread."""
        path = shlex.quote(file_path)
        command = f"[ -e {path} ] || [ -L {path} ] || {{ echo not found; exit 1; }}; rm -rf -- {path}"
        result = await self.aexecute(command)
        if result.exit_code == 0:
            return DeleteResult(path=file_path)
        return DeleteResult(error=f"Error: '{file_path}' was not deleted: {result.output.strip()}")

    async def _execute(self, command: str, timeout: float | None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else check_seconds(timeout, "timeout")
        argv = ["sh", "-c", _CD_AND_EXEC, "sh", self._workdir, self._shell, "-c", f"exec 2>&1; {command}"]
        output = bytearray()
        size = 0
        try:
            async with self._box.stream(argv, timeout=seconds) as process:
                async for chunk in process:
                    output += chunk.data[: _MAX_OUTPUT - len(output)]
                    size += len(chunk.data)
            exit_code = process.exit_code
            note = f"The command was killed after {seconds:g} seconds." if process.timed_out else ""
        except AuthenticationError:
            raise
        except HopdError as error:
            # The exit code must not be None, which the inherited file tools would take for success.
            exit_code = _COULD_NOT_RUN
            note = f"The sandbox could not run the command: {error}"
        text = output.decode(errors="replace")
        if note:
            if text and not text.endswith("\n"):
                text += "\n"
            text += f"[{note}]"
        return ExecuteResponse(output=text, exit_code=exit_code, truncated=size > _MAX_OUTPUT)

    async def _upload(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        responses = []
        for path, data in files:  # Files go one at a time, since a later one may replace an earlier one.
            _, error = await _transfer(path, self._box.files.write, data)
            responses.append(FileUploadResponse(path=path, error=error))
        return responses

    async def _download(self, paths: list[str]) -> list[FileDownloadResponse]:
        responses = []
        for path in paths:
            content, error = await _transfer(path, self._box.files.read)
            responses.append(FileDownloadResponse(path=path, content=content, error=error))
        return responses


async def _transfer(path: str, move: Callable[..., Awaitable[T]], *data: bytes) -> tuple[T | None, str | None]:
    """Reads or writes one file with `move`. Returns (result, None), or (None, the error as Deep Agents names it)."""
    if not path.startswith("/"):
        return None, _INVALID_PATH
    try:
        return await move(path, *data), None
    except AuthenticationError:
        raise
    except ValueError:
        return None, _INVALID_PATH
    except HopdError as error:
        return None, str(error)
    except OSError as error:
        return None, _FILE_ERRORS.get(error.errno or 0, error.strerror)
