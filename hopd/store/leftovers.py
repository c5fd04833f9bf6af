"""Finds the files that no record needs, and the archived boxes that are old enough to remove.

Folders are listed before records are read, because a record is always written before its folder is made. The record
may not be committed yet, so the read waits for whoever is writing.
"""

from pathlib import Path

from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box
from hopd.system.files import remove_tree

_OWNERS = {
    "boxes": "SELECT id FROM boxes",
    "runs": "SELECT id FROM boxes",
    "snapshots": "SELECT id FROM snapshots",
    "drives": "SELECT id FROM users",
}


async def orphans(layout: Layout, database: Database) -> list[Path]:
    """Returns the folders whose box, snapshot or user has no record."""
    orphaned = []
    for name, sql in _OWNERS.items():
        folders = sorted((layout.root / name).iterdir())
        async with database.transaction():
            owners = {str(owner) for (owner,) in await database.rows(sql)}
        orphaned += [folder for folder in folders if folder.name.partition(".")[0] not in owners]
    return orphaned


async def remove_tasks_never_stored(layout: Layout, database: Database) -> None:
    """Deletes the attachments and seeds of tasks that a daemon was storing when it ended. Call it before serving.

    A folder that has a run or a save may hold work, and so is left for the operator's `hopd gc`.
    """
    known = {box_id for (box_id,) in await database.rows(_OWNERS["runs"])}
    for folder in [folder for folder in layout.root.glob("runs/*") if folder.name not in known]:
        saves = layout.saves(folder.name)
        if list(folder.glob("*")) == [saves] and not any(saves.glob("*-description.sealed")):
            await remove_tree(folder)


async def unused_builds(image_dir: Path, database: Database) -> list[Path]:
    """Returns the builds of images and tools that are not current, and that no box or snapshot needs."""
    builds = [disk.parent for disk in sorted(image_dir.glob("*/[!.]*/root.ext4")) if not disk.parent.is_symlink()]
    current = {link.resolve() for link in image_dir.glob("*/current")}
    sql = "SELECT image, build FROM boxes WHERE state != 'archived' UNION SELECT image, build FROM snapshots"
    used = current | {(image_dir / image / build).resolve() for image, build in await database.rows(sql)}
    # The name of a build of a user's image ends with its tools' build. A recipe's build has a link to its tools.
    tools = {(image_dir / "tools" / build.name.rpartition(".")[2]).resolve() for build in used}
    tools |= {(build / "tools").resolve() for build in used}
    return [build for build in builds if build.resolve() not in used | tools]


async def archived_before(database: Database, moment: float) -> list[Box]:
    """Returns the archived boxes whose last run ended before that moment, or that were made before it and had none.

    A removed user's boxes are left out, since they are kept until the user is purged.
    """
    ended = "coalesce((SELECT max(ended_at) FROM runs WHERE box_id = boxes.id), created_at)"
    present = "user_id IN (SELECT id FROM users WHERE removed_at IS NULL)"
    where = f"state = 'archived' AND trashed_at IS NULL AND {present} AND {ended} < ?"
    return await database.select(Box, f"{where} ORDER BY created_at", moment)
