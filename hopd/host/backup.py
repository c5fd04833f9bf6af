"""hopd backup"""

import json
import os
import sys
import tempfile
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from hopd.catalog.recipes import TOOLS
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import HopdError, RefusedError, UnavailableError, UsageError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.drivers.nomad import location
from hopd.host import archive
from hopd.host.lending import NotLentError, borrow_disk
from hopd.host.parameters import Configured
from hopd.host.state import alone_in, existing, operating
from hopd.store.database import open_database
from hopd.store.inspection import check_state, copy_database
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot, State
from hopd.store.sealing import Sealer, successor_of
from hopd.system.files import sync

# What of a box's folder is its disk. The rest is memory, which can hold secrets, or is made again at each start.
_DISK_FILES = {"vm": ("*.qcow2",), "container": ("disk",)}


async def backup(
    file: Path,
    /,
    *,
    disks: Annotated[
        bool, Parameter(help="Include the disks of boxes, snapshots and images.", show_default=False)
    ] = False,
    with_key: Annotated[bool, Parameter(help="Include the key to the secrets.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Save the records, work, transcripts and /wrk. The daemon may be running."""
    layout, file = existing(settings), file.expanduser().absolute()
    check_state(layout)
    if successor_of(layout.sealing_key).exists():
        raise RefusedError("a rotation of the key was cut short", "finish it first: hopd rotate-key")
    if (
        (file.exists() and not file.is_file())
        or not file.parent.is_dir()
        or file.resolve().is_relative_to(layout.root.resolve())
    ):
        raise UsageError(f"cannot write a backup as {file}", "name a file in a folder outside the state folder")
    async with operating(layout, "backup", *["disks=True"] * disks, *["with_key=True"] * with_key, migrate=False):
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch:
            draft = _Draft(layout, Layout(Path(scratch)))
            draft.add_records(with_key)
            await draft.add_disks(settings.image_dir, everything=disks)
            draft.finish(file)
    for complaint in draft.left_out[:20]:
        sys.stderr.write(rendering.news_text(f"not saved whole: {complaint[-300:]}"))
    key = "it holds the sealing key, so guard it" if with_key else f"restoring its secrets needs {layout.sealing_key}"
    print(f"saved {file} ({format_size(file.stat().st_size)}); {key}")
    if draft.failures:
        raise HopdError(
            "the backup lacks some disks", "restart those boxes, and try again", detail="\n".join(draft.failures)
        )


@dataclass
class _Draft:
    live: Layout
    scratch: Layout
    disks: list[str] = field(default_factory=list)
    builds: set[tuple[str, str]] = field(default_factory=set)
    failures: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)

    def _add(self, source: Path, names: list[str], under: str = "") -> None:
        self.left_out += archive.append(self.scratch.root / "draft", source, names, under) if names else []

    def add_records(self, with_key: bool) -> None:
        """The database comes first, so that every run which it has as ended has its whole transcript."""
        live, scratch = self.live, self.scratch
        copy_database(live, scratch.database)
        keys = {path.name: path.read_text() for path in (live.host_key, live.authority) if path.exists()}
        sealed = Sealer(live.sealing_key, create=True).seal(json.dumps(keys).encode(), archive.KEYS_PLACE)
        (scratch.root / archive.KEYS).write_bytes(sealed)
        self._add(scratch.root, [scratch.database.name, archive.KEYS])
        for record in (*live.root.glob("boxes/*"), *live.root.glob("snapshots/*")):
            # The disks of a cluster stay on its nodes, where a restored daemon finds them.
            if location.copy_for_backup(record, scratch.root / (name := record.relative_to(live.root))):
                self._add(scratch.root, [str(name)])
                self.disks.append(record.name)
        # A transcript's mark goes before its lines, which may then run past it but never fall short.
        pieces = (path for path in live.root.glob("runs/*/*/**/*") if not path.is_dir())
        transcripts = sorted(pieces, key=lambda path: (path.parent, path.name != "mark"))
        files = [
            *transcripts,
            *live.root.glob("runs/*/*.sealed"),
            live.root / "drives",
            *live.root.glob(f"drivers/nomad/{location.JOB_PREFIX}"),
            *[live.sealing_key] * with_key,
        ]
        self._add(live.root, [str(path.relative_to(live.root)) for path in files])

    async def add_disks(self, image_dir: Path, *, everything: bool) -> None:
        """Otherwise only those that hold the only copy of a task's work, with the images that they stand on."""
        async with open_database(self.scratch.database) as records:
            store = Store(records)
            boxes = await (store.boxes.to_back_up() if everything else store.boxes.with_the_only_copy_of_work())
            snapshots = [it for it in await store.snapshots.ready() if everything or it.has_unsaved_work]
            images = await store.images.all() if everything else []
        if not everything:
            # The disks that are listed by now stay on their nodes.
            boxes = [box for box in boxes if box.id not in self.disks]
            snapshots = [snapshot for snapshot in snapshots if snapshot.id not in self.disks]
            if not (boxes or snapshots):
                return
        async with AsyncExitStack() as stack:
            is_alone = False
            with suppress(UnavailableError):
                stack.enter_context(alone_in(self.live, ""))
                is_alone = True
            for box in (box for box in boxes if self._knows_disk(box)):
                if is_alone and box.state in (State.STARTING, State.RUNNING):
                    raise UnavailableError(f"{box.name} may be running with no daemon", "start the daemon first")
                try:
                    async with (
                        nullcontext(self.live.box(box.id)) if is_alone else borrow_disk(self.live, box) as folder
                    ):
                        if folder:
                            self._add_disk(box, folder, "boxes")
                except NotLentError as error:  # One box must not cost everyone their backup.
                    self.failures.append(error.message)
        for snapshot in filter(self._knows_disk, snapshots):
            self._add_disk(snapshot, self.live.snapshot(snapshot.id), "snapshots")
        self._add_images(image_dir, [it.id for it in images])

    def _add_images(self, image_dir: Path, users_images: list[str]) -> None:
        """Without what the container driver has unpacked, which it makes again."""
        folders = set()
        for name, build in self.builds:
            if own := UserBuild.parse(build):
                users_images.append(own.image_id)
                folders |= {f"{TOOLS}/{own.tools}", f"{TOOLS}/{own.tools}/{own.agent}"}
            else:
                link = image_dir / name / build / TOOLS
                folders |= {f"{name}/{build}", *([f"{TOOLS}/{link.readlink().name}"] if link.is_symlink() else [])}
        files = (f"{folder}/{name}" for folder in sorted(folders) for name in ("root.ext4", "boot", TOOLS))
        self._add(image_dir, [it for it in files if (image_dir / it).exists() or it.endswith("ext4")], "images")
        disks = (path for it in sorted(set(users_images)) for path in self.live.image(it).glob("root.*"))
        self._add(self.live.root, [str(path.relative_to(self.live.root)) for path in disks])

    def _knows_disk(self, owner: Box | Snapshot) -> bool:
        if owner.id in self.disks:  # It is on a node, which gets its image from the daemon.
            self.builds.add((owner.image, owner.build))
        if owner.driver not in _DISK_FILES:
            self.left_out.append(f"the disk of {owner.name}, which stays with the {owner.driver} driver")
        return owner.driver in _DISK_FILES

    def _add_disk(self, owner: Box | Snapshot, folder: Path, kind: str) -> None:
        print(f"copying the disk of {_name_of(owner)}", file=sys.stderr)
        names = [path.name for pattern in _DISK_FILES[owner.driver] for path in folder.glob(pattern)]
        self._add(folder, names, f"{kind}/{owner.id}")
        if names and all((folder / name).exists() for name in names):  # Or it was removed meanwhile.
            self.disks.append(owner.id)
            self.builds.add((owner.image, owner.build))

    def finish(self, file: Path) -> None:
        manifest = archive.Manifest(release=version("hopd"), disks=self.disks)
        (self.scratch.root / archive.MANIFEST).write_text(manifest.model_dump_json())
        self._add(self.scratch.root, [archive.MANIFEST])
        sync(draft := self.scratch.root / "draft")
        os.chmod(draft, 0o600)
        draft.replace(file)
        sync(file.parent)


def _name_of(owner: Box | Snapshot) -> str:
    return f"{owner.former_name}, in the trash" if isinstance(owner, Box) and owner.trashed_at else owner.name
