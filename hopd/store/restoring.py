"""Makes the records of a backup true on a host where nothing runs. No box comes back empty under its old name."""

import time

from hopd.store.database import Database
from hopd.store.records import NOBODY, Ask, AskState, Box, Delegation, Notice, Phase, Run, Snapshot, Span, State, Status

_WITH_A_DISK = "id IN (SELECT value FROM json_each(?))"
_AT_WORK = """id IN (SELECT box_id FROM runs WHERE outcome IS NULL)
    OR id IN (SELECT box_id FROM delegations WHERE phase != 'finished')"""
_CUT_SHORT = "it had not finished when the backup was made"
_LOST = 125


async def settle_records(database: Database, disks: list[str]) -> None:
    """Nothing is taken up again, since the original may have gone on to do it."""
    async with database.transaction():
        await database.delete(Box, "user_id = ? OR removing OR NOT ready", NOBODY)
        await database.delete(Snapshot, f"NOT (ready AND {_WITH_A_DISK})", disks)
        await database.delete(Notice, "1")
        bare = f"state != '{State.ARCHIVED}' AND NOT {_WITH_A_DISK}"
        await database.update(Box, bare, disks, message="restored from a backup that did not have its disk")
        await database.update(Box, _AT_WORK, status=Status.FAILED, message=_CUT_SHORT)
        await database.update(Box, bare, disks, state=State.ARCHIVED)
        await database.update(
            Box,
            f"state != '{State.ARCHIVED}' AND {_WITH_A_DISK}",
            disks,
            state=State.OFF,
            off_reason="it was restored from a backup",
        )
        await database.update(Box, "1", wake=False, suspend_at=None)
        # A deadline that passed meanwhile would delete the very thing that was being restored.
        await database.update(Box, "delete_at <= ?", time.time(), delete_at=None)
        ending = {"outcome": Status.FAILED, "reason": _CUT_SHORT, "exit_code": _LOST, "ended_at": time.time()}
        await database.update(Run, "outcome IS NULL", **ending)
        await database.update(Delegation, "phase != ?", Phase.FINISHED, phase=Phase.FINISHED)
        await database.update(Span, "pending", pending=False)
        await database.update(Ask, "state = ?", AskState.OPEN, state=AskState.WITHDRAWN, closed_at=time.time())
