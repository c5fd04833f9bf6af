"""The `hopd restore` command."""

import json
import os
import shutil
import time
from pathlib import Path
from typing import Annotated

import anyio
from cyclopts import Parameter

from hopd.core.errors import HopdError, RefusedError, UsageError
from hopd.fleet.base.timetable import Timetable
from hopd.host import archive
from hopd.host.parameters import Configured
from hopd.host.state import alone_in, check_owner, operating
from hopd.store.inspection import check_integrity
from hopd.store.layout import WORK, Layout
from hopd.store.queries import Store
from hopd.store.restoring import settle_records
from hopd.store.rotation import drop_unopenable
from hopd.store.sealing import Sealer
from hopd.system.confinement import confined_user
from hopd.system.files import remove_tree, sync, write_atomically
from hopd.system.programs import find_program


async def restore(
    file: Path,
    /,
    *,
    key: Annotated[Path | None, Parameter(help="The sealing.key that it was made with.")] = None,
    without_secrets: Annotated[
        bool, Parameter(help="Do without the key, and drop all that it sealed.", show_default=False)
    ] = False,
    settings: Configured,
) -> None:
    """Fill an empty state folder from a backup."""
    layout = Layout(settings.state_dir)
    file = file.expanduser().absolute()
    if layout.database.exists():
        raise RefusedError(f"{layout.root} is already in use", "move it away, or name an empty --state-dir")
    if not file.is_file():
        raise UsageError(f"there is no file {file}", "name one that hopd backup made")
    layout.root.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = Layout(layout.root / "restoring")
    # This marker exists while files are being moved in, so that a restore which was cut short can be run again.
    unfinished = layout.root / "restoring.begun"
    check_owner(layout)
    with alone_in(layout, "stop it first"):
        if not unfinished.exists() and layout.holds_work():
            raise RefusedError(f"{layout.root} is not empty", "move it away, or name an empty --state-dir")
        await remove_tree(draft.root)
        draft.root.mkdir(mode=0o700)
        try:
            if too_deep := archive.extract(file, draft.root):
                print(f"left out {too_deep} files whose paths are over 4,096 bytes")
            await _prepare(draft, key or layout.sealing_key, without_secrets)
            _install_images(draft.root / "images", settings.image_dir)
            unfinished.touch()
            await _move_in(draft, layout)
            unfinished.unlink()
        finally:
            await remove_tree(draft.root)
    print(f"restored {layout.root}; start it with: hopd serve")


async def _prepare(draft: Layout, key: Path, without_secrets: bool) -> None:
    """Checks the unpacked backup, and turns it into a state folder that a daemon can start from."""
    manifest = archive.Manifest.model_validate_json((draft.root / archive.MANIFEST).read_bytes())
    if manifest.format > 1:
        raise HopdError(f"that backup is from hopd {manifest.release}, a newer release", "upgrade hopd")
    check_integrity(draft, Path("the backup's database"))
    _restore_keys(draft, key, without_secrets)
    async with operating(draft, "restore") as database:
        kept_ids = await settle_records(database, manifest.disks)
        await _pass_over_missed_times(Store(database))
    for name in ("runs", "boxes", "snapshots"):
        for folder in draft.root.glob(f"{name}/*"):
            if folder.name not in kept_ids:
                await remove_tree(folder)
    if os.geteuid() == 0:  # The backup may be of a daemon that ran as someone else.
        await _give_to_confined_user(draft)


async def _pass_over_missed_times(store: Store) -> None:
    """Moves each schedule and daily digest that has come due since the backup to its next time.

    They are not made up for, because the original daemon may have run them.
    """
    now = time.time()
    for schedule in await store.schedules.due(now):
        await store.schedules.advance(schedule, Timetable(schedule.timing).next_after(now, schedule.next_at))
    for webhook in await store.notices.with_digests():
        if webhook.digest and (webhook.digest_at or 0) <= now:
            await store.notices.advance_digest(webhook, now, Timetable(webhook.digest).next_after(now, now))


def _restore_keys(draft: Layout, key: Path, without_secrets: bool) -> None:
    """Writes out the sealing key, the host key and the certificate authority.

    If the sealing key is missing or wrong and `without_secrets` is set, drops all that it sealed instead.
    """
    if not draft.sealing_key.exists() and key.expanduser().exists():
        write_atomically(draft.sealing_key, key.expanduser().read_bytes())
    try:
        sealer = Sealer(draft.sealing_key, create=False)
        keys = sealer.open((draft.root / archive.KEYS).read_bytes(), archive.KEYS_PLACE)
    except HopdError:
        if not without_secrets:
            raise RefusedError(
                "the key that this backup was made with is not here", "name it with --key, or use --without-secrets"
            ) from None
        dropped = drop_unopenable(draft)
        print(f"dropped {len(dropped)} secrets, webhooks and diffs; the host key will be a new one")
    else:
        for path in (draft.host_key, draft.authority):
            if content := json.loads(keys).get(path.name):
                write_atomically(path, content.encode())


async def _give_to_confined_user(draft: Layout) -> None:
    """Changes the owner of the files that confined programs use: the /wrk folders and the disks of VMs."""
    paths = [
        *draft.root.glob("drives/*"),
        *draft.root.glob("boxes/*/*.qcow2"),
        *draft.root.glob("snapshots/*/*.qcow2"),
    ]
    for path in paths:
        await anyio.run_process([find_program("chown"), "-RhP", f"{confined_user()}:{confined_user()}", path])


def _install_images(source: Path, image_dir: Path) -> None:
    """Moves in the builds that `image_dir` lacks. Each has a hidden name until all of it has arrived."""
    for build in source.glob("*/*"):
        target = image_dir / build.relative_to(source)
        if target.exists():
            continue
        target.parent.mkdir(parents=True, exist_ok=True)
        arriving = target.with_name(f".{target.name}")
        shutil.rmtree(arriving, ignore_errors=True)
        Path(shutil.move(build, arriving)).chmod(0o755)
        arriving.rename(target)


async def _move_in(draft: Layout, layout: Layout) -> None:
    """Moves the draft into the state folder. The database goes last, because a folder that has one counts as in use."""
    for name in (*WORK, "drivers"):
        await remove_tree(layout.root / name)
        (draft.root / name).rename(layout.root / name)
    for path in (draft.sealing_key, draft.host_key, draft.authority):
        if path.exists():
            path.replace(layout.root / path.name)
    await anyio.run_process([find_program("sync"), "--file-system", layout.root])
    draft.database.chmod(0o600)
    draft.database.rename(layout.database)
    sync(layout.root)
