"""Makes the records of a backup true on a host where nothing runs. No box comes back empty under its old name."""

import time

from hopd.api.vocabulary import State, Status
from hopd.store.cap_records import Hold
from hopd.store.database import Database
from hopd.store.pull_records import Pull
from hopd.store.queries.base import AMONG
from hopd.store.queries.boxes import TASKS_STARTS
from hopd.store.records import NOBODY, Ask, AskState, Box, Notice, Run, Snapshot, Span
from hopd.store.task_records import Attempt, Errand, Phase

_WITH_A_DISK = f"id {AMONG}"
_CUT_SHORT = "it had not finished when the backup was made"
_ONLY_ON_ITS_DISK = "some of its work was only on its disk, which the backup did not have"
_LOST_EXIT_CODE = 125


async def settle_records(database: Database, disks: list[str]) -> set[str]:
    """Updates a restored database, and returns the ids of the boxes and snapshots that are left.

    `disks` has the ids of those whose disks are in the backup. No work is resumed, because the original daemon may have
    done it.
    """
    now = time.time()
    async with database.transaction():
        await database.delete(Box, "user_id = ? OR removing OR NOT ready OR serves IS NOT NULL", NOBODY)
        await database.delete(Snapshot, f"NOT ((ready OR id IN ({TASKS_STARTS})) AND {_WITH_A_DISK})", disks)
        for start in ("start_id", "prepared_id"):
            await database.update(Errand, f"{start} NOT IN (SELECT id FROM snapshots)", **{start: None})
        await database.delete(Notice, "1")
        await database.delete(Hold, "1")
        await database.update(Pull, "1", since=now, news=[], ask_id=None, round_attempt=None, reply_attempt=None)
        half_built = await database.column("SELECT box_id FROM errands WHERE rebuilding")
        disks = [disk for disk in disks if disk not in half_built]
        without_a_disk = f"state != '{State.ARCHIVED}' AND NOT {_WITH_A_DISK}"
        note = "restored from a backup that did not have its disk"
        # A disk with unsaved work is in every backup, unless an earlier release made the backup or the disk could not
        # be copied.
        has_lost_work = f"unsaved != '[]' AND box_id IN (SELECT id FROM boxes WHERE {without_a_disk})"
        await database.update(Errand, has_lost_work, disks, outcome=Status.FAILED, reason=_ONLY_ON_ITS_DISK)
        await database.update(Box, without_a_disk, disks, state=State.ARCHIVED, note=note, noted_at=now)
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
        await database.update(Box, "trashed_at IS NOT NULL", trashed_at=now)
        ending = {"outcome": Status.FAILED, "reason": _CUT_SHORT, "ended_at": now}
        await database.update(Run, "outcome IS NULL", exit_code=_LOST_EXIT_CODE, cut_short=True, **ending)
        await database.update(Attempt, "outcome IS NULL", **ending)
        await database.update(Errand, "reviewer IS NOT NULL AND ended_at IS NULL", phase=Phase.FINISHED, ended_at=now)
        await database.update(Errand, "phase != ?", Phase.FINISHED, phase=Phase.FINISHED, **ending)
        await database.update(Errand, "rebuilding", rebuilding=False)
        await database.update(Span, "pending", pending=False)
        await database.update(Ask, "state = ?", AskState.OPEN, state=AskState.WITHDRAWN, closed_at=now)
    return set(await database.column("SELECT id FROM boxes UNION SELECT id FROM snapshots"))
