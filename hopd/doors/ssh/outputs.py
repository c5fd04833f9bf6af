"""Serves a task's outputs to sftp and scp, at the paths that they had, when its box has no machine to ask."""

import posixpath
import stat
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import anyio
import asyncssh
from asyncssh import SFTPAttrs, SFTPName

from hopd.core.errors import HopdError
from hopd.fleet.saves.save_format import HOME, SavedOutput

_MOST_LINKS = 40
_WRITING = asyncssh.FXF_WRITE | asyncssh.FXF_APPEND | asyncssh.FXF_CREAT | asyncssh.FXF_TRUNC
_FOLDER = SFTPAttrs(permissions=stat.S_IFDIR | 0o755, size=0)


@dataclass(frozen=True)
class _OpenFile:
    path: str


class OutputServer(asyncssh.SFTPServer):
    """Read-only. What it does not override goes through `map_path`, which refuses, so nothing reaches the host."""

    def __init__(
        self,
        channel: asyncssh.SSHServerChannel[bytes],
        box_name: str,
        outputs: Mapping[str, tuple[SavedOutput, int]],
        read_attempt: Callable[[int], Awaitable[dict[str, memoryview]]],
    ) -> None:
        """`outputs` has each path from the home, with the attempt from which `read_attempt` gives its content."""
        super().__init__(channel)
        self._box_name = box_name
        self._files = {f"{HOME}/{name}": found for name, found in outputs.items()}
        self._read_attempt = read_attempt
        self._loaded: tuple[int, dict[str, memoryview]] = (0, {})
        """Only one attempt's are held at a time."""
        self._folders: dict[str, set[str]] = {}
        latest_inside: dict[str, int] = {}
        for name, (_, attempt) in self._files.items():
            path = name
            while path != "/":
                path, entry = posixpath.split(path)
                self._folders.setdefault(path, set()).add(entry)
                latest_inside[path] = max(attempt, latest_inside.get(path, 0))
        for path in self._files.keys() & self._folders.keys():  # One attempt had a file where another had a folder.
            if self._files[path][1] > latest_inside[path]:
                del self._folders[path]
            else:
                del self._files[path]

    def map_path(self, path: bytes) -> bytes:
        raise asyncssh.SFTPPermissionDenied(f"{self._box_name} has no machine, and its outputs can only be read")

    def _whole(self, path: bytes, start: str = HOME) -> str:
        name = path.decode(errors="replace")
        if name == "~" or name.startswith("~/"):
            name = HOME + name[1:]
        return "/" + posixpath.normpath(posixpath.join(start, name)).lstrip("/")

    async def _content(self, path: str) -> memoryview:
        output, attempt = self._files[path]
        if self._loaded[0] != attempt:
            try:
                self._loaded = attempt, await self._read_attempt(attempt)
            except HopdError as error:
                raise asyncssh.SFTPFailure(error.message) from None
        return self._loaded[1][output.path]

    def _is_a_link(self, path: str) -> bool:
        return path in self._files and stat.S_ISLNK(self._files[path][0].mode)

    async def _resolved(self, path: bytes) -> str:
        """A link at its end is followed, among the outputs alone."""
        whole = self._whole(path)
        for _ in range(_MOST_LINKS):
            if not self._is_a_link(whole):
                break
            whole = self._whole(bytes((await self._content(whole))[:4096]), posixpath.dirname(whole))
        return whole

    def _attributes(self, path: str) -> SFTPAttrs:
        if path in self._folders:
            return _FOLDER
        if path not in self._files:
            raise asyncssh.SFTPNoSuchFile("there is no such output")
        output = self._files[path][0]
        kind = stat.S_IFLNK if self._is_a_link(path) else stat.S_IFREG
        return SFTPAttrs(
            permissions=kind | (output.mode & 0o777), size=output.size, atime=output.time, mtime=output.time
        )

    def realpath(self, path: bytes) -> bytes:
        return self._whole(path).encode()

    def lstat(self, path: bytes) -> SFTPAttrs:
        return self._attributes(self._whole(path))

    async def stat(self, path: bytes) -> SFTPAttrs:
        return self._attributes(await self._resolved(path))

    async def readlink(self, path: bytes) -> bytes:
        if not self._is_a_link(whole := self._whole(path)):
            raise asyncssh.SFTPFailure("it is not a link")
        return bytes((await self._content(whole))[:4096])

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        if (folder := await self._resolved(path)) not in self._folders:
            raise asyncssh.SFTPNoSuchFile("there is no such folder among the outputs")
        for name in sorted(self._folders[folder]):
            yield SFTPName(name.encode(), attrs=self._attributes(posixpath.join(folder, name)))

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _OpenFile:
        if pflags & _WRITING:
            self.map_path(path)
        if not stat.S_ISREG(self._attributes(whole := await self._resolved(path)).permissions or 0):
            raise asyncssh.SFTPFailure("it is not a file")
        return _OpenFile(whole)

    async def read(self, file_obj: object, offset: int, size: int) -> bytes:
        await anyio.lowlevel.checkpoint()
        return bytes((await self._content(cast(_OpenFile, file_obj).path))[offset : offset + size])

    def fstat(self, file_obj: object) -> SFTPAttrs:
        return self._attributes(cast(_OpenFile, file_obj).path)

    def close(self, file_obj: object) -> None:
        pass

    def _refuse(self, *_: object) -> Any:
        return self.map_path(b"")

    write = fsetstat = fsync = fstatvfs = _refuse  # type: ignore[assignment]
