"""The steps of an upgrade that need the sealing key, which the schema's own steps do not have.

The schema lists the steps that a state folder still lacks. Each is taken once, when the daemon starts, and is safe to
interrupt. A numbered format, below, is a version of the state folder's schema.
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
"""Stands in for the description of a save of the first releases, which had patches but no `work.sealed`."""


@dataclass
class Upgrades:
    _store: Store
    _layout: Layout
    _sealer: Sealer
    _secrets: SecretStore
    _typed: TypedText
    _saves: SaveFiles

    async def finish(self) -> None:
        """Takes each pending step. A step that is left incomplete is taken again at the next start."""
        steps = {"saves": self._convert_saves, "typed text": self._seal_typed_text}
        for name in await self._store.upgrades.pending():
            log.info("upgrading the state folder", step=name)
            is_complete = await steps[name]()
            if is_complete:
                await self._store.upgrades.finish(name)

    async def _convert_saves(self) -> bool:
        """Converts old saves to the present format, and returns whether all were converted.

        Up to format 7, a task had one save, in `diff.sealed` and `work.sealed`.
        """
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
        """Converts one task's save, and deletes the old files.

        A save with no row in the database is only deleted: the daemon was in the middle of making it, and makes it
        again. So is one that an interrupted upgrade has already converted.
        """
        saves = await self._store.delegations.saves(box.id)
        first = next(iter(saves), None)  # The old files are the task's oldest save. Any later one is in the new format.
        if first and diff_file.exists() and not self._saves.has(box, first.attempt):
            work = self._open(box, work_file) if work_file.exists() else None
            diff = self._open(box, diff_file)
            await self._saves.write(box, first.attempt, _converted(diff, work), None)
        for path in (diff_file, work_file):
            path.unlink(missing_ok=True)
        sync(diff_file.parent)

    def _open(self, box: Box, path: Path) -> bytes:
        return self._sealer.open(path.read_bytes(), file_place(box.user_id, box.id, path))

    async def _seal_typed_text(self) -> bool:
        """Seals as much of the original of each masked text as can be worked out.

        Up to format 2, a prompt, a command or an answer was stored only with masks in place of its secrets. Now the
        original is sealed beside it, so that the box gets the text as it was typed. This step is always complete.
        """
        for text in await self._store.upgrades.unsealed_texts(MASK_START):
            if box := await self._store.boxes.get_even_if_removed(text.box_id):
                if text.is_a_list:
                    exact = json.dumps([self._unmask(box, item) for item in json.loads(text.masked)])
                else:
                    exact = self._unmask(box, text.masked)
                await self._store.upgrades.seal_text(text, self._typed.seal(box, exact))
        return True

    def _unmask(self, box: Box, text: str) -> str:
        """Puts secrets' values back in place of their masks, but only values that the box has anyway.

        The text will be sent to the box, which must not learn a secret that is kept outside it. A value of several
        lines is left masked, since its mask may stand for just one of those lines.
        """
        for name, value in self._secrets.in_box_values(box).items():
            if len(value.strip().splitlines()) == 1:
                text = text.replace(mask(name), value.decode(errors="replace"))
        return text


def _converted(diff: bytes, work: bytes | None) -> WholeSave:
    """Returns an old save in the present format.

    `diff` holds the first patch's size in 8 bytes, then the patch of the work, and then the patch of the ignored files.
    `work` holds a line of JSON that describes the save, and then its other parts: the files that no branch has, the
    agent's conversation, and a pack for each branch. `save_format.py` has the present order of the parts.
    """
    old_line, _, other_parts = (work or b"").partition(b"\n")
    old: dict[str, Any] = json.loads(old_line) if work else _ONLY_A_PATCH
    patch_size = int.from_bytes(diff[:8])
    patches = diff[8:]
    # The first two sizes are the patches'. Those are taken from `diff`, which a save has even without a description.
    _, _, loose_size, conversation_size, *pack_sizes = old["sizes"]
    # The old format had no outputs, and no pack had an index, so those sizes are 0.
    sizes = [patch_size, len(patches) - patch_size, loose_size, conversation_size, 0]
    for pack_size in pack_sizes:
        sizes += [pack_size, 0]
    added = {
        "sizes": sizes,
        "outputs": [],
        "leftovers": [],
        "has_only_a_patch": work is None,
        "changed": [file["path"] for file in old["files"]],
    }
    line = json.dumps(old | added).encode()
    return WholeSave(line, Description.parse(line), patches + other_parts)
