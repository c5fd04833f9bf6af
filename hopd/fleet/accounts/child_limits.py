"""The limits that a box puts on its children. Call the checks in the transaction that makes the change."""

from hopd.core.errors import RefusedError, UsageError
from hopd.egress.policy import Policy
from hopd.store.queries import Store
from hopd.store.records import Box

MAX_CHILDREN = 100


def check_spawn(count: int) -> int:
    if not 0 <= count <= MAX_CHILDREN:
        raise UsageError(f"--spawn is 0 to {MAX_CHILDREN}", "correct it")
    return count


async def check_new_children(store: Store, child: Box, count: int = 1) -> None:
    """Refuses `count` new boxes like `child` if their parent is gone, has no room for them, or has narrower egress."""
    if child.parent_id is None:
        return
    parent = await store.boxes.get(child.parent_id)
    if parent is None:
        raise RefusedError(f"the parent of {child.name} was removed", "make the box yourself")
    present = len(await store.boxes.children(parent.id))
    if present + count > parent.spawn:
        raise RefusedError(
            f"{parent.name} may have {parent.spawn} of its own boxes at once, and has {present}",
            "make fewer, wait until one is archived, or remove one",
        )
    await check_childs_egress(store, child, Policy.parse(child.egress))


async def check_childs_egress(store: Store, box: Box, policy: Policy) -> None:
    """Refuses an egress policy for a box that is wider than its parent's.

    This applies even when the owner sets the policy, since a parent can run anything in its children.
    """
    parent = await store.boxes.get(box.parent_id) if box.parent_id else None
    if parent and not policy.is_within(Policy.parse(parent.egress)):
        raise RefusedError(
            f"the egress {str(policy)[:200]} is wider than that of its parent, {parent.name}",
            f"stay within {parent.egress[:200]}, or have the owner widen that first",
        )
