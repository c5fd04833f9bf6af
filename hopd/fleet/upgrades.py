"""The steps of an upgrade that need the sealing key, which the schema's own steps do not have.

The schema lists those that a state folder still lacks. Each is taken once, at the start, and can be cut short.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from hopd.core.errors import HopdError
from hopd.fleet.accounts.redaction import MASK_START, mask
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import HOME, Description, WholeSave
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.sealing import Sealer, file_place
from hopd.system.files import sync

log = structlog.get_logger()

_ONLY_A_PATCH = {"root": HOME, "files": [], "branches": [], "main": None, "stragglers": False, "sizes": [0, 0, 0, 0]}


@dataclass
class Upgrades:
    _store: Store
    _layout: Layout
    _sealer: Sealer
    _secrets: SecretStore
    _typed: TypedText
    _saves: SaveFiles

    async def finish(self) -> None:
        steps = {"saves": self._convert_saves, "typed text": self._seal_typed_text}
        for name in await self._store.upgrades.pending():
            log.info("upgrading the state folder", step=name)
            if await steps[name]():
                await self._store.upgrades.finish(name)

    async def _convert_saves(self) -> bool:
        """Up to format 7, a task had one save, in `diff.sealed` and `work.sealed`. False if one is left."""
        is_complete = True
        for folder in sorted({path.parent for path in self._layout.root.glob("runs/*/*.sealed")}):
            box = await self._store.boxes.get_even_if_removed(folder.name)
            try:
                if box:
                    await self._convert_save(box, folder / "diff.sealed", folder / "work.sealed")
            except (HopdError, ValueError) as error:  # One damaged file must not keep everyone from their boxes.
                log.error("could not convert a save, which is left as it is", folder=str(folder), cause=str(error))
                is_complete = False
        return is_complete

    async def _convert_save(self, box: Box, diff_file: Path, work_file: Path) -> None:
        """With no record of a save, the daemon was in the middle of making it, and makes it again."""
        first = next(iter(await self._store.delegations.saves(box.id)), None)
        if first and diff_file.exists() and not self._saves.has(box, first.attempt):
            work = self._open(box, work_file) if work_file.exists() else None
            await self._saves.write(box, first.attempt, _converted(self._open(box, diff_file), work), None)
        for path in (diff_file, work_file):
            path.unlink(missing_ok=True)
        sync(diff_file.parent)

    def _open(self, box: Box, path: Path) -> bytes:
        return self._sealer.open(path.read_bytes(), file_place(box.user_id, box.id, path))

    async def _seal_typed_text(self) -> bool:
        """Up to format 2, text was stored only masked. This seals what can be worked out of the original."""
        for text in await self._store.upgrades.unsealed_texts(MASK_START):
            if box := await self._store.boxes.get_even_if_removed(text.box_id):
                if text.is_a_list:
                    exact = json.dumps([self._unmask(box, item) for item in json.loads(text.masked)])
                else:
                    exact = self._unmask(box, text.masked)
                await self._store.upgrades.seal_text(text, self._typed.seal(box, exact))
        return True

    def _unmask(self, box: Box, text: str) -> str:
        """Only one-line values that the box has anyway are put back. A longer one's mask may stand for one line."""
        for name, value in self._secrets.in_box_values(box).items():
            if len(value.strip().splitlines()) == 1:
                text = text.replace(mask(name), value.decode(errors="replace"))
        return text


def _converted(diff: bytes, work: bytes | None) -> WholeSave:
    """`diff` is the first patch's size in 8 bytes, and both patches. `work` is a description's line, and the rest."""
    line, _, rest = (work or b"").partition(b"\n")
    old: dict[str, Any] = json.loads(line) if work else _ONLY_A_PATCH
    patch_size, patches = int.from_bytes(diff[:8]), diff[8:]
    _, _, loose_size, conversation_size, *pack_sizes = old["sizes"]
    # There were no outputs, and no pack had an index.
    sizes = [patch_size, len(patches) - patch_size, loose_size, conversation_size, 0]
    sizes += [size for pack_size in pack_sizes for size in (pack_size, 0)]
    added = {"sizes": sizes, "outputs": [], "leftovers": [], "has_only_a_patch": work is None}
    line = json.dumps(old | added | {"changed": [file["path"] for file in old["files"]]}).encode()
    return WholeSave(line, Description.parse(line), patches + rest)
