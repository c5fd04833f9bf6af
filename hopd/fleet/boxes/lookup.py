"""Finds a box or a snapshot by the name or id that a caller gives."""

from hopd.core.errors import NotFoundError, suggest
from hopd.fleet.accounts.principal import Action, Principal
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot


async def find_box(store: Store, who: Principal, reference: str) -> Box:
    """Finds a box by id, name, or NAME.WORKSPACE as `ps` shows it. A box outside the caller's scope is not found."""
    name, _, workspace = reference.lower().partition(".")
    box = await store.boxes.by_name_or_id(who.user_id, name)
    if box and who.reaches(box) and workspace in ("", box.workspace):
        return box
    if await find_in_trash(store, who, name):
        raise NotFoundError(
            f"there is no box {reference!r}", f"it is in the trash: trash restore {name}, or trash empty {name}"
        )
    names = [box.name for box in await store.boxes.matching(who.boxes)]
    raise NotFoundError(f"there is no box {reference!r}", suggest(reference, names, "ps lists your boxes"))


async def visible_trash(store: Store, who: Principal, limit: int = -1, skip: int = 0) -> list[Box]:
    """Returns the caller's boxes in the trash, each under the name that it had. The last to be removed comes first."""
    return [box for box in await store.trash.of(who.user_id, limit, skip) if who.reaches(box)]


async def find_in_trash(store: Store, who: Principal, reference: str) -> Box | None:
    """Finds a box in the trash by id or name. If several had the name, returns the one that was removed last."""
    for box in await visible_trash(store, who):
        if reference.lower() in (box.id, box.name):
            return box
    return None


async def find_source(store: Store, who: Principal, reference: str) -> Box:
    """Finds a box to copy. A parent may also name itself, by its name or as a dot."""
    parent = await store.boxes.get(who.scope.parent_id) if who.scope.parent_id else None
    if parent and reference.lower() in (".", parent.name, parent.id):
        return parent
    return await find_box(store, who, reference)


async def visible_snapshots(store: Store, who: Principal) -> dict[str, Snapshot]:
    snapshots = await store.snapshots.ready(who.user_id)
    return {snapshot.name: snapshot for snapshot in snapshots if who.reaches(snapshot)}


async def find_snapshot(store: Store, who: Principal, name: str) -> Snapshot:
    who.require(Action.SNAPSHOT)
    snapshots = await visible_snapshots(store, who)
    if name.lower() not in snapshots:
        raise NotFoundError(f"there is no snapshot {name!r}", suggest(name, snapshots, "snapshot ls lists them"))
    return snapshots[name.lower()]
