"""Keeps each attempt's save on the daemon's disk. A save must be exact, so it is sealed, not masked.

    saves/N-description.sealed   the box's description of attempt N's save
    saves/N-content.sealed       the number of an earlier attempt or 0, in 4 bytes, and then the compressed parts

A save holds all the work so far, so it is mostly the same as the one before. zstd is given that one as its prefix, and
stores only what differs.
"""

from dataclasses import dataclass
from pathlib import Path

import anyio
import pyzstd

from hopd.core.errors import NotFoundError, host_faults
from hopd.fleet.saves.save_format import Description, WholeSave
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.store.sealing import Sealer, file_place
from hopd.system.files import make_folder, write_atomically

_WINDOW_LOG = 28
"""zstd can refer back 2 to the power of this many bytes, which spans the largest save and the one before it."""
_SHORTEST_PREFIX = 8


@dataclass
class SaveFiles:
    _layout: Layout
    _sealer: Sealer

    def _path(self, box: Box, attempt: int, part: str) -> Path:
        return self._layout.saves(box.id) / f"{attempt}-{part}.sealed"

    def has(self, box: Box, attempt: int) -> bool:
        return self._path(box, attempt, "description").exists()

    async def write(self, box: Box, attempt: int, save: WholeSave, earlier: int | None) -> None:
        """Stores the save, which is on the disk when this returns.

        `earlier` is the attempt whose save it is likeliest to resemble.
        """

        def write() -> None:
            base = earlier if earlier and self.has(box, earlier) else 0
            prefix = self._content(box, base) if base else b""
            options: dict[int, int] = {
                pyzstd.CParameter.enableLongDistanceMatching: True,
                pyzstd.CParameter.windowLog: _WINDOW_LOG,
            }
            packed = pyzstd.compress(save.content, options, _as_prefix(prefix))
            make_folder(self._layout.saves(box.id))
            self._write(box, self._path(box, attempt, "content"), base.to_bytes(4) + packed)
            self._write(box, self._path(box, attempt, "description"), pyzstd.compress(save.line))

        with host_faults("the task's changes could not be saved"):
            await anyio.to_thread.run_sync(write)

    async def describe(self, box: Box, attempt: int) -> Description:
        return await anyio.to_thread.run_sync(lambda: Description.parse(self._line(box, attempt)))

    async def read(self, box: Box, attempt: int) -> WholeSave:
        def read() -> WholeSave:
            line = self._line(box, attempt)
            return WholeSave(line, Description.parse(line), self._content(box, attempt))

        return await anyio.to_thread.run_sync(read)

    def _line(self, box: Box, attempt: int) -> bytes:
        """Returns the save's description, as the line of JSON that the box wrote."""
        return pyzstd.decompress(self._read(box, self._path(box, attempt, "description")))

    def _content(self, box: Box, attempt: int) -> bytes:
        """Returns the save's parts. Each save is a difference from an earlier one, so the whole chain is unpacked."""
        chain = []
        while attempt:
            stored = self._read(box, self._path(box, attempt, "content"))
            attempt = int.from_bytes(stored[:4])
            chain.append(memoryview(stored)[4:])
        content = b""
        for packed in reversed(chain):
            content = pyzstd.decompress(packed, _as_prefix(content), {pyzstd.DParameter.windowLogMax: _WINDOW_LOG})
        return content

    def _write(self, box: Box, path: Path, content: bytes) -> None:
        write_atomically(path, self._sealer.seal(content, file_place(box.user_id, box.id, path)))

    def _read(self, box: Box, path: Path) -> bytes:
        try:
            return self._sealer.open(path.read_bytes(), file_place(box.user_id, box.id, path))
        except FileNotFoundError:
            raise NotFoundError(
                f"the saved work of {box.name} is gone", "it was removed, or sealed with a key that has been lost"
            ) from None


def _as_prefix(content: bytes) -> tuple[pyzstd.ZstdDict, int] | None:
    return pyzstd.ZstdDict(content, is_raw=True).as_prefix if len(content) >= _SHORTEST_PREFIX else None
