"""The `hopd backup` command. `archive.py` describes the file that it writes."""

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

from hopd.api.vocabulary import State
from hopd.catalog.recipes import TOOLS
from hopd.catalog.user_builds import UserBuild
from hopd.core.errors import HopdError, RefusedError, UnavailableError, UsageError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.drivers.nomad import location
from hopd.host import archive
from hopd.host.lending import NotLentError, borrow_disk
from hopd.host.parameters import Configured
from hopd.host.state import alone_in, audited_flags, existing, operating
from hopd.store.database import open_database
from hopd.store.inspection import check_state, copy_database
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.sealing import Sealer, successor_of
from hopd.system.files import sync

# For each driver, the files in a box's folder that make up its disk. The other files are not backed up: they are
# either memory, which can hold secrets, or are made again at each start.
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
    layout = existing(settings)
    file = file.expanduser().absolute()
    check_state(layout)
    # The new key has a file of its own only during a rotation.
    if successor_of(layout.sealing_key).exists():
        raise RefusedError("a rotation of the key was cut short", "finish it first: hopd rotate-key")
    if not _is_valid_destination(file, layout):
        raise UsageError(f"cannot write a backup as {file}", "name a file in a folder outside the state folder")
    async with operating(layout, "backup", *audited_flags(disks=disks, with_key=with_key), migrate=False):
        with tempfile.TemporaryDirectory(dir=file.parent, prefix=f".{file.name}.") as scratch:
            draft = _Draft(layout, Layout(Path(scratch)))
            draft.add_records(with_key)
            await draft.add_disks(settings.image_dir, everything=disks)
            draft.finish(file)
    for complaint in draft.left_out[:20]:
        sys.stderr.write(rendering.news_text(f"not saved whole: {complaint[-300:]}"))
    advice = (
        "it holds the sealing key, so guard it" if with_key else f"restoring its secrets needs {layout.sealing_key}"
    )
    print(f"saved {file} ({format_size(file.stat().st_size)}); {advice}")
    if draft.failures:
        raise HopdError(
            "the backup lacks some disks", "restart those boxes, and try again", detail="\n".join(draft.failures)
        )


def _is_valid_destination(file: Path, layout: Layout) -> bool:
    """Returns whether `file` is a new or regular file, in an existing folder outside the state folder."""
    if file.exists() and not file.is_file():
        return False
    return file.parent.is_dir() and not file.resolve().is_relative_to(layout.root.resolve())


@dataclass
class _Draft:
    """A backup that is being written in a scratch folder. `finish` moves it to its destination."""

    live: Layout
    """The state folder that is being backed up."""
    scratch: Layout
    """The scratch folder. It holds the unfinished tar, and the files that are made only to be added to it."""
    disks: list[str] = field(default_factory=list)
    """The ids of the boxes and snapshots whose disks have been copied, or are recorded as being on a cluster's node."""
    builds: set[tuple[str, str]] = field(default_factory=set)
    """The image and the build that each of those disks is based on."""
    failures: list[str] = field(default_factory=list)
    """A message for each disk that the daemon could not lend. Any of these fails the command."""
    left_out: list[str] = field(default_factory=list)
    """A warning for each file or disk that was not saved whole."""

    @property
    def _tar(self) -> Path:
        return self.scratch.root / "draft"

    def _add(self, source: Path, names: list[str], under: str = "") -> None:
        """Appends the named files of the folder `source` to the tar, inside the tar's folder `under`."""
        if names:
            self.left_out += archive.append(self._tar, source, names, under)

    def add_records(self, with_key: bool) -> None:
        """Adds the database, the keys, the transcripts, the tasks' saves and the /wrk folders.

        The database is copied first, so that every run which it records as ended has its whole transcript.
        """
        live = self.live
        scratch = self.scratch
        copy_database(live, scratch.database)
        # The SSH host key and the certificate authority are sealed, so that the backup alone does not reveal them.
        keys = {path.name: path.read_text() for path in (live.host_key, live.authority) if path.exists()}
        sealed = Sealer(live.sealing_key, create=True).seal(json.dumps(keys).encode(), archive.KEYS_PLACE)
        (scratch.root / archive.KEYS).write_bytes(sealed)
        self._add(scratch.root, [scratch.database.name, archive.KEYS])
        for folder in (*live.root.glob("boxes/*"), *live.root.glob("snapshots/*")):
            # A cluster's disks stay on its nodes, where a restored daemon finds them. Only their location is saved.
            relative = folder.relative_to(live.root)
            if location.copy_for_backup(folder, scratch.root / relative):
                self._add(scratch.root, [str(relative)])
                self.disks.append(folder.name)
        # This finds the tasks' saves as well as the transcripts. A transcript's file `mark` says how far its lines are
        # complete. It is copied before them, so the lines may run past the mark but never fall short of it.
        run_files = (path for path in live.root.glob("runs/*/*/**/*") if not path.is_dir())
        transcripts_and_saves = sorted(run_files, key=lambda path: (path.parent, path.name != "mark"))
        files = [
            *transcripts_and_saves,
            *live.root.glob("runs/*/*.sealed"),  # An earlier release kept its saves here.
            live.root / "drives",  # This holds each workspace's /wrk.
            *live.root.glob(f"drivers/nomad/{location.JOB_PREFIX}"),
        ]
        if with_key:
            files.append(live.sealing_key)
        self._add(live.root, [str(path.relative_to(live.root)) for path in files])

    async def add_disks(self, image_dir: Path, *, everything: bool) -> None:
        """Adds the disks of boxes and snapshots, with the images that they are based on.

        Without `everything`, it adds only the disks that hold the only copy of a task's work.
        """
        async with open_database(self.scratch.database) as records:
            store = Store(records)
            if everything:
                boxes = await store.boxes.to_back_up()
                snapshots = await store.snapshots.to_back_up()
                images = await store.images.all()
            else:
                boxes = await store.boxes.with_the_only_copy_of_work()
                snapshots = [snapshot for snapshot in await store.snapshots.ready() if snapshot.has_unsaved_work]
                images = []
        if not everything:
            # The disks that `add_records` has already listed stay on their nodes.
            boxes = [box for box in boxes if box.id not in self.disks]
            snapshots = [snapshot for snapshot in snapshots if snapshot.id not in self.disks]
            if not (boxes or snapshots):
                return
        if (boxes or snapshots) and not image_dir.is_dir():
            raise UsageError(f"there is no image folder {image_dir}", "give the same --image-dir as the daemon has")
        await self._add_box_disks(boxes)
        for snapshot in snapshots:
            if self._note_if_elsewhere(snapshot):
                continue
            self._add_disk(snapshot, self.live.snapshot(snapshot.id), "snapshots")
        self._add_images(image_dir, [image.id for image in images])

    async def _add_box_disks(self, boxes: list[Box]) -> None:
        """Borrows each disk from the daemon. If no daemon is running, keeps one from starting and reads the disks."""
        async with AsyncExitStack() as stack:
            is_alone = False
            with suppress(UnavailableError):  # A running daemon holds the state folder's lock.
                stack.enter_context(alone_in(self.live, hint=""))
                is_alone = True
            for box in boxes:
                if self._note_if_elsewhere(box):
                    continue
                if is_alone and box.state in (State.STARTING, State.RUNNING):
                    raise UnavailableError(f"{box.name} may be running with no daemon", "start the daemon first")
                disk = nullcontext(self.live.box(box.id)) if is_alone else borrow_disk(self.live, box)
                try:
                    async with disk as folder:
                        if folder:  # There is none if the box has been removed meanwhile.
                            self._add_disk(box, folder, "boxes")
                except NotLentError as error:  # One box must not cost everyone their backup.
                    self.failures.append(error.message)

    def _add_images(self, image_dir: Path, user_image_ids: list[str]) -> None:
        """Adds the builds that the saved disks are based on, and the users' images with these ids.

        What the container driver has unpacked is left out, because the driver unpacks it again.
        """
        # hopd's tools are a build of their own, which a box mounts beside its image. A user's image names that build,
        # and the variant of it that has the agent. The build of a built-in image has a link to it.
        folders = set()
        for image, build in self.builds:
            if user_build := UserBuild.parse(build):
                user_image_ids.append(user_build.image_id)
                folders.add(f"{TOOLS}/{user_build.tools}")
                folders.add(f"{TOOLS}/{user_build.tools}/{user_build.agent}")
            else:
                folders.add(f"{image}/{build}")
                tools_link = image_dir / image / build / TOOLS
                if tools_link.is_symlink():
                    folders.add(f"{TOOLS}/{tools_link.readlink().name}")
        candidates = (f"{folder}/{name}" for folder in sorted(folders) for name in ("root.ext4", "boot", TOOLS))
        # Only some of these folders have `boot` or a link to the tools, but each should have a `root.ext4`.
        files = [file for file in candidates if (image_dir / file).exists() or file.endswith("ext4")]
        self._add(image_dir, files, "images")
        disks = (path for image_id in sorted(set(user_image_ids)) for path in self.live.image(image_id).glob("root.*"))
        self._add(self.live.root, [str(path.relative_to(self.live.root)) for path in disks])

    def _note_if_elsewhere(self, owner: Box | Snapshot) -> bool:
        """Returns whether the disk stays with a driver whose files cannot be copied, and if so notes it as left out.

        For a disk on a cluster's node, it also notes the build that the disk is based on, for `_add_images`.
        """
        if owner.id in self.disks:
            # `add_records` found the disk on a node. A node gets its images from the daemon, so the backup needs them.
            self.builds.add((owner.image, owner.build))
        if owner.driver in _DISK_FILES:
            return False
        self.left_out.append(f"the disk of {owner.name}, which stays with the {owner.driver} driver")
        return True

    def _add_disk(self, owner: Box | Snapshot, folder: Path, kind: str) -> None:
        """Adds the disk in `folder` to the tar, under `kind`, which is "boxes" or "snapshots"."""
        print(f"copying the disk of {_name_of(owner)}", file=sys.stderr)
        names = [path.name for pattern in _DISK_FILES[owner.driver] for path in folder.glob(pattern)]
        self._add(folder, names, f"{kind}/{owner.id}")
        # If a file is missing, the box or snapshot was removed during the backup.
        if names and all((folder / name).exists() for name in names):
            self.disks.append(owner.id)
            self.builds.add((owner.image, owner.build))

    def finish(self, file: Path) -> None:
        """Adds the manifest, and moves the complete backup to `file`."""
        manifest = archive.Manifest(release=version("hopd"), disks=self.disks)
        (self.scratch.root / archive.MANIFEST).write_text(manifest.model_dump_json())
        self._add(self.scratch.root, [archive.MANIFEST])
        sync(self._tar)
        os.chmod(self._tar, 0o600)
        self._tar.replace(file)
        sync(file.parent)


def _name_of(owner: Box | Snapshot) -> str:
    """Returns the name that the user knows. A box in the trash has its id for a name, so its former one is used."""
    if isinstance(owner, Box) and owner.trashed_at:
        return f"{owner.former_name}, in the trash"
    return owner.name
