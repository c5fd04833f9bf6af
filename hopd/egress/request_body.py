"""The body of a request to a model's API. A large one waits on disk, so that many at once take no more memory."""

from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path
from tempfile import SpooledTemporaryFile

from hopd.egress.http import BodyTooLargeError, HttpServer

MAX_REQUEST = 32 * 1024 * 1024
_MAX_IN_MEMORY = 512 * 1024
_CHUNK_SIZE = 128 * 1024


class RequestBody:
    def __init__(self, folder: Path) -> None:
        self.size = 0
        # The file has no name, so nothing of it outlasts the request or the daemon.
        self._file = SpooledTemporaryFile(_MAX_IN_MEMORY, dir=str(folder))  # noqa: SIM115

    @property
    def is_large(self) -> bool:
        return self.size > _MAX_IN_MEMORY

    async def receive(self, http: HttpServer) -> None:
        async for data in http.body():
            self.size += len(data)
            if self.size > MAX_REQUEST:
                raise BodyTooLargeError
            self._file.write(data)
        self._file.flush()

    def read(self) -> bytes:
        self._file.seek(0)
        return self._file.read()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        self._file.seek(0)
        while data := self._file.read(_CHUNK_SIZE):
            yield data

    def close(self) -> None:
        with suppress(OSError):  # Closing tries once more to write the buffer, which fails on a full disk.
            self._file.close()
