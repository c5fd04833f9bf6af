"""Finds a box by the name or id that a caller gives."""

from hopd.errors import NotFoundError, suggest
from hopd.fleet.accounts.principal import Principal
from hopd.store.queries import Store
from hopd.store.records import Box


async def find_box(store: Store, who: Principal, reference: str) -> Box:
    """By id, name, or NAME.WORKSPACE as `ps` shows it. A box outside the caller's scope is not found."""
    name, _, workspace = reference.lower().partition(".")
    box = await store.boxes.by_name_or_id(who.user_id, name)
    if box and who.reaches(box) and workspace in ("", box.workspace):
        return box
    names = [box.name for box in await store.boxes.matching(who.boxes)]
    raise NotFoundError(f"there is no box {reference!r}", suggest(reference, names, "ps lists your boxes"))
