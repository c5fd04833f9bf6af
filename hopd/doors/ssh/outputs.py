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
    """A read-only SFTP server.

    Each operation that is not overridden here goes through `map_path`, which refuses, so nothing reaches the host.
    """

    def __init__(
        self,
        channel: asyncssh.SSHServerChannel[bytes],
        box_name: str,
        outputs: Mapping[str, tuple[SavedOutput, int]],
        read_attempt: Callable[[int], Awaitable[dict[str, memoryview]]],
    ) -> None:
        """`outputs` maps each path, from the home folder, to its output and the attempt that saved it.

        `read_attempt` takes an attempt's number, and returns the contents of that attempt's outputs.
        """
        super().__init__(channel)
        self._box_name = box_name
        self._files = {f"{HOME}/{name}": (output, attempt) for name, (output, attempt) in outputs.items()}
        self._read_attempt = read_attempt
        self._loaded_attempt = 0
        self._loaded_contents: dict[str, memoryview] = {}
        """The contents of `_loaded_attempt`'s outputs. Only one attempt's are held at a time."""
        self._folders: dict[str, set[str]] = {}
        """The names in each folder."""
        latest_inside: dict[str, int] = {}
        for name, (_, attempt) in self._files.items():
            path = name
            while path != "/":
                path, entry = posixpath.split(path)
                self._folders.setdefault(path, set()).add(entry)
                latest_inside[path] = max(attempt, latest_inside.get(path, 0))
        # Where one attempt had a file and another had a folder, the later attempt wins.
        for path in self._files.keys() & self._folders.keys():
            _, attempt = self._files[path]
            if attempt > latest_inside[path]:
                del self._folders[path]
            else:
                del self._files[path]

    def map_path(self, path: bytes) -> bytes:
        raise asyncssh.SFTPPermissionDenied(f"{self._box_name} has no machine, and its outputs can only be read")

    def _absolute(self, path: bytes, start: str = HOME) -> str:
        name = path.decode(errors="replace")
        if name == "~" or name.startswith("~/"):
            name = HOME + name[1:]
        return "/" + posixpath.normpath(posixpath.join(start, name)).lstrip("/")

    async def _content(self, path: str) -> memoryview:
        output, attempt = self._files[path]
        if self._loaded_attempt != attempt:
            try:
                self._loaded_contents = await self._read_attempt(attempt)
            except HopdError as error:
                raise asyncssh.SFTPFailure(error.message) from None
            self._loaded_attempt = attempt
        return self._loaded_contents[output.path]

    def _is_a_link(self, path: str) -> bool:
        if path not in self._files:
            return False
        output, _ = self._files[path]
        return stat.S_ISLNK(output.mode)

    async def _link_target(self, path: str) -> bytes:
        content = await self._content(path)
        return bytes(content[:4096])

    async def _resolved(self, path: bytes) -> str:
        """Returns the absolute path. If that names a link, the link is followed, but only among the outputs."""
        absolute = self._absolute(path)
        for _ in range(_MOST_LINKS):
            if not self._is_a_link(absolute):
                break
            target = await self._link_target(absolute)
            absolute = self._absolute(target, posixpath.dirname(absolute))
        return absolute

    def _attributes(self, path: str) -> SFTPAttrs:
        if path in self._folders:
            return _FOLDER
        if path not in self._files:
            raise asyncssh.SFTPNoSuchFile("there is no such output")
        output, _ = self._files[path]
        kind = stat.S_IFLNK if self._is_a_link(path) else stat.S_IFREG
        return SFTPAttrs(
            permissions=kind | (output.mode & 0o777), size=output.size, atime=output.time, mtime=output.time
        )

    def realpath(self, path: bytes) -> bytes:
        return self._absolute(path).encode()

    def lstat(self, path: bytes) -> SFTPAttrs:
        return self._attributes(self._absolute(path))

    async def stat(self, path: bytes) -> SFTPAttrs:
        return self._attributes(await self._resolved(path))

    async def readlink(self, path: bytes) -> bytes:
        absolute = self._absolute(path)
        if not self._is_a_link(absolute):
            raise asyncssh.SFTPFailure("that path is not a link")
        return await self._link_target(absolute)

    async def scandir(self, path: bytes) -> AsyncIterator[SFTPName[bytes]]:
        folder = await self._resolved(path)
        if folder not in self._folders:
            raise asyncssh.SFTPNoSuchFile("there is no such folder among the outputs")
        for name in sorted(self._folders[folder]):
            yield SFTPName(name.encode(), attrs=self._attributes(posixpath.join(folder, name)))

    async def open(self, path: bytes, pflags: int, attrs: SFTPAttrs) -> _OpenFile:
        if pflags & _WRITING:
            self._refuse()
        resolved = await self._resolved(path)
        if not stat.S_ISREG(self._attributes(resolved).permissions or 0):
            raise asyncssh.SFTPFailure("that path is not a file")
        return _OpenFile(resolved)

    async def read(self, file_obj: object, offset: int, size: int) -> bytes:
        await anyio.lowlevel.checkpoint()
        content = await self._content(cast(_OpenFile, file_obj).path)
        return bytes(content[offset : offset + size])

    def fstat(self, file_obj: object) -> SFTPAttrs:
        return self._attributes(cast(_OpenFile, file_obj).path)

    def close(self, file_obj: object) -> None:
        pass

    def _refuse(self, *_: object) -> Any:
        return self.map_path(b"")

    write = fsetstat = fsync = fstatvfs = _refuse  # type: ignore[assignment]
