"""Seals what a box has beside its saves: attachments, the records of steps, and what an attempt is to begin with."""

from dataclasses import dataclass
from pathlib import Path

import anyio
import pyzstd

from hopd.core.errors import NotFoundError, host_faults
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.store.sealing import Sealer, file_place
from hopd.system.files import make_folder, write_atomically

_OPTIONS: dict[int, int] = {pyzstd.CParameter.enableLongDistanceMatching: True, pyzstd.CParameter.windowLog: 27}
"""The steps of a run hold many versions of the same files."""


@dataclass
class TaskFiles:
    _layout: Layout
    _sealer: Sealer

    def _path(self, box: Box, name: str) -> Path:
        return self._layout.saves(box.id) / f"{name}.sealed"

    def has(self, box: Box, name: str) -> bool:
        return self._path(box, name).exists()

    def delete(self, box: Box, name: str) -> None:
        self._path(box, name).unlink(missing_ok=True)

    async def write(self, box: Box, name: str, content: bytes) -> None:
        path = self._path(box, name)

        def write() -> None:
            make_folder(path.parent)
            packed = pyzstd.compress(content, _OPTIONS)
            write_atomically(path, self._sealer.seal(packed, file_place(box.user_id, box.id, path)))

        with host_faults("a file of the task could not be stored"):
            await anyio.to_thread.run_sync(write)

    async def read(self, box: Box, name: str) -> bytes:
        path = self._path(box, name)

        def read() -> bytes:
            return pyzstd.decompress(self._sealer.open(path.read_bytes(), file_place(box.user_id, box.id, path)))

        try:
            return await anyio.to_thread.run_sync(read)
        except FileNotFoundError:
            hint = "it was removed, or sealed with a key that has been lost"
            raise NotFoundError(f"a stored file of {box.name} is gone", hint) from None
