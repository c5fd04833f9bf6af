"""Finds what no record needs. Folders are listed before records are read, since a record always comes first."""

from pathlib import Path

from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box

_OWNERS = {
    "boxes": "SELECT id FROM boxes",
    "runs": "SELECT id FROM boxes",
    "snapshots": "SELECT id FROM snapshots",
    "drives": "SELECT id FROM users",
}


async def orphans(layout: Layout, database: Database) -> list[Path]:
    found = []
    for name, sql in _OWNERS.items():
        folders = sorted((layout.root / name).iterdir())
        owners = {str(owner) for (owner,) in await database.rows(sql)}
        found += [folder for folder in folders if folder.name.partition(".")[0] not in owners]
    return found


async def unused_builds(image_dir: Path, database: Database) -> list[Path]:
    builds = [disk.parent for disk in sorted(image_dir.glob("*/[!.]*/root.ext4")) if not disk.parent.is_symlink()]
    current = {link.resolve() for link in image_dir.glob("*/current")}
    sql = "SELECT image, build FROM boxes WHERE state != 'archived' UNION SELECT image, build FROM snapshots"
    used = current | {(image_dir / image / build).resolve() for image, build in await database.rows(sql)}
    # The build of a user's image ends with that of its tools, and a recipe's links to them.
    tools = {(image_dir / "tools" / build.name.rpartition(".")[2]).resolve() for build in used}
    tools |= {(build / "tools").resolve() for build in used}
    return [build for build in builds if build.resolve() not in used | tools]


async def archived_before(database: Database, moment: float) -> list[Box]:
    """A removed user's are kept until they are purged."""
    ended = "coalesce((SELECT max(ended_at) FROM runs WHERE box_id = boxes.id), created_at)"
    present = "user_id IN (SELECT id FROM users WHERE removed_at IS NULL)"
    where = f"state = 'archived' AND trashed_at IS NULL AND {present} AND {ended} < ?"
    return await database.select(Box, f"{where} ORDER BY created_at", moment)
