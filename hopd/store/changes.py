"""Reports which rows each write changed. Triggers do the reporting, so no query or cascade can forget to."""

from collections.abc import Iterator
from typing import NamedTuple

REPORT = "report_change"
"""The name of the SQL function that the triggers call."""
SCHEDULE = "schedule"
"""The name that is reported in place of a table's when a box's state or deadlines change, or it is to be woken."""


class Change(NamedTuple):
    table: str
    box_id: str | None
    user_id: int | None


def _of_box(box_id: str) -> str:
    """Returns SQL for a box's id and its user's id, given an SQL expression for the box's id."""
    return f"{box_id}, (SELECT user_id FROM boxes WHERE id = {box_id})"


_SURFACE = "FROM surfaces WHERE id = {row}.surface_id"
# For each table that something watches, this has the SQL for a row's box id and user id.
_OWNERS = {
    "boxes": "{row}.id, {row}.user_id",
    **dict.fromkeys(("runs", "asks", "usage", "errands", "sessions", "contacts", "ports"), _of_box("{row}.box_id")),
    "holds": _of_box("{row}.box_id"),
    "messages": _of_box("{row}.box_id"),
    "pulls": "{row}.box_id, {row}.user_id",
    "caps": "NULL, {row}.user_id",
    "saves": _of_box("{row}.box_id"),
    "spans": _of_box("(SELECT box_id FROM sessions WHERE id = {row}.session_id)"),
    "surfaces": "{row}.box_id, {row}.user_id",
    "surface_events": f"(SELECT box_id {_SURFACE}), (SELECT user_id {_SURFACE})",
    "users": "NULL, {row}.id",
    **dict.fromkeys(("keys", "tokens", "notices", "schedules", "projects"), "NULL, {row}.user_id"),
    "logins": "NULL, (SELECT user_id FROM keys WHERE fingerprint = {row}.fingerprint)",
}
# Only a change to one of these columns can make something come due, or make room for a queued box.
_SCHEDULED = "state, wake, suspend_at, delete_at, removing, trashed_at, node_lost"


def triggers() -> Iterator[str]:
    """Yields the statements that create the triggers.

    The triggers are temporary: only the connection that makes them has them, and the file is unchanged.
    """
    for table, owners in _OWNERS.items():
        for event, row in (("INSERT", "new"), ("UPDATE", "new"), ("DELETE", "old")):
            yield _trigger(f"{table}_{event}", f"{event} ON {table}", table, owners.format(row=row))
    yield _trigger(SCHEDULE, f"UPDATE OF {_SCHEDULED} ON boxes", SCHEDULE, "new.id, new.user_id")
    for table in ("boxes", "snapshots"):
        yield _trigger(f"{table}_disk", f"DELETE ON {table}", "disks", "NULL, old.user_id")
    yield _trigger("trash", "UPDATE OF trashed_at ON boxes", "trash", "NULL, new.user_id")
    yield _trigger("egress", "UPDATE OF egress ON boxes", "egress", "new.id, new.user_id")
    yield _trigger("batch", "UPDATE OF max_cost ON batches", "batches", "NULL, new.user_id")
    yield _trigger("forge", "INSERT ON forges", "forges", "NULL, new.user_id")
    for name, event in (("new_webhook", "INSERT"), ("webhook", "UPDATE OF sealed")):
        yield _trigger(name, f"{event} ON webhooks", "webhooks", "NULL, new.user_id")


def _trigger(name: str, event: str, reported: str, owners: str) -> str:
    return f"CREATE TEMP TRIGGER report_{name} AFTER {event} BEGIN SELECT {REPORT}('{reported}', {owners}); END"
