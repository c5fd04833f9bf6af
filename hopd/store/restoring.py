"""Makes the records of a backup true on a host where nothing runs. No box comes back empty under its old name."""

import time

from hopd.store.database import Database
from hopd.store.queries.base import AMONG
from hopd.store.records import NOBODY, Ask, AskState, Box, Delegation, Notice, Phase, Run, Snapshot, Span, State, Status

_WITH_A_DISK = f"id {AMONG}"
_CUT_SHORT = "it had not finished when the backup was made"
_LOST = 125


async def settle_records(database: Database, disks: list[str]) -> set[str]:
    """Returns the ids of the boxes and snapshots that are left. No work is resumed: the original may have done it."""
    now = time.time()
    async with database.transaction():
        await database.delete(Box, "user_id = ? OR removing OR NOT ready", NOBODY)
        await database.delete(Snapshot, f"NOT (ready AND {_WITH_A_DISK})", disks)
        await database.delete(Notice, "1")
        bare = f"state != '{State.ARCHIVED}' AND NOT {_WITH_A_DISK}"
        note = "restored from a backup that did not have its disk"
        await database.update(Box, bare, disks, state=State.ARCHIVED, note=note, noted_at=now)
        await database.update(
            Box,
            f"state != '{State.ARCHIVED}' AND {_WITH_A_DISK}",
            disks,
            state=State.OFF,
            off_reason="it was restored from a backup",
        )
        await database.update(Box, "1", wake=False, suspend_at=None)
        # A deadline that passed meanwhile would delete the very thing that was being restored.
        await database.update(Box, "delete_at <= ?", now, delete_at=None)
        ending = {"outcome": Status.FAILED, "reason": _CUT_SHORT, "ended_at": now}
        await database.update(Run, "outcome IS NULL", exit_code=_LOST, **ending)
        await database.update(Delegation, "phase != ?", Phase.FINISHED, phase=Phase.FINISHED, **ending)
        await database.update(Span, "pending", pending=False)
        await database.update(Ask, "state = ?", AskState.OPEN, state=AskState.WITHDRAWN, closed_at=now)
    return set(await database.column("SELECT id FROM boxes UNION SELECT id FROM snapshots"))
