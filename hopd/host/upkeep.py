"""The `hopd rotate-key` and `hopd gc` commands."""

import sys
import time
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.fleet.base.durations import seconds
from hopd.host.parameters import Configured
from hopd.host.state import alone_in, audited_flags, check_owner, existing, operating
from hopd.store import leftovers, rotation
from hopd.store.queries import Store
from hopd.system.files import disk_used, remove_tree


async def rotate_key(
    *,
    lost: Annotated[bool, Parameter(help="The key is lost: drop all that it sealed.", show_default=False)] = False,
    settings: Configured,
) -> None:
    """Seal every secret under a new key. If it is cut short, nothing is lost: run it again."""
    layout = existing(settings)
    check_owner(layout)
    with alone_in(layout, "stop it first, which suspends its boxes"):
        if lost:
            for dropped in rotation.drop_unopenable(layout):
                description = " ".join(part for part in dropped.place[1:] if part)
                sys.stdout.write(rendering.news_text(f"dropped {description}"))
        count, retired = rotation.rotate_key(layout)
        async with operating(layout, "rotate-key", *audited_flags(lost=lost)):
            print(f"sealed {count} values under a new {layout.sealing_key}")
            print(f"earlier backups need the old key, {retired}: move it to where you keep them")


async def gc(
    *,
    dry_run: Annotated[bool, Parameter(help="Only say what would go.", show_default=False)] = False,
    archived: Annotated[str | None, Parameter(help="Also the boxes that have been archived this long.")] = None,
    images: Annotated[
        bool,
        Parameter(help="Also old builds that no box here uses. Not if another daemon shares them.", show_default=False),
    ] = False,
    settings: Configured,
) -> None:
    """Delete the files that no record needs. The daemon may be running."""
    layout = existing(settings)
    age = seconds(archived, "--archived")
    verb = "would remove" if dry_run else "removing"
    audited_action = "" if dry_run else "gc"
    async with operating(layout, audited_action, migrate=False) as database:
        folders: list[Path] = await leftovers.orphans(layout, database)
        if images:
            folders += await leftovers.unused_builds(settings.image_dir, database)
        boxes = await leftovers.archived_before(database, time.time() - age) if age else []
        sizes = await disk_used([*folders, *(layout.runs(box.id) for box in boxes)])
        for folder in folders:
            print(f"{verb} {folder} ({format_size(sizes.get(folder, 0))})")
            if not dry_run:
                await remove_tree(folder)
        for box in boxes:
            print(f"{verb} the archived box {box.name} ({box.id})")
            if not dry_run:  # This only marks the box. The daemon removes it, at once or at its next start.
                await Store(database).boxes.set_deletion(box.id, time.time())
    if folders or boxes:
        print(f"{format_size(sum(sizes.values()))} in all")
    else:
        print("nothing to remove")
