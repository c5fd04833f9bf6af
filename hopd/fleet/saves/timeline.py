"""Joins the tool calls of a conversation to the records of what they changed."""

from dataclasses import dataclass

from box_guest.agents.adapter import Call
from box_guest.protocol.step_records import StepRecord, work_after


@dataclass(frozen=True)
class Step:
    call: Call
    records: int
    """How many of the records it takes to tell the work after this call."""
    files: list[str] | None
    """The paths that the call changed, or None if the work after it is not known."""


def steps_of(calls: list[Call], records: list[StepRecord]) -> list[Step]:
    """A call that has no record left the work as it was, unless it is of a kind that always has one."""
    recorded = _recorded({call.id for call in calls}, records)
    steps = []
    count, is_known = 0, True
    for call in calls:
        files: list[str] = []
        if call.id in recorded:
            count, files = recorded[call.id]
            is_known = not records[count - 1].is_lost
        elif call.is_noted:
            is_known = False
        steps.append(Step(call, count, files if is_known else None))
    return steps


def _recorded(call_ids: set[str], records: list[StepRecord]) -> dict[str, tuple[int, list[str]]]:
    """Returns, by each call's id, the count of records up to its own, and the paths that it changed.

    The calls of a subagent have records too. What they changed is counted as the next call's, which started them.
    """
    found = {}
    entries: dict[str, str] = {}
    before: dict[str, str | None] = {}
    for count, record in enumerate(records, 1):
        if record.is_first:
            before = entries | before
            entries = {}
        for change in record.changes:
            before.setdefault(change.path, entries.pop(change.path, None))
            entries.pop(change.path, None)
            if not change.is_undone:
                entries[change.path] = change.entry
        if record.call in call_ids:
            changed = sorted(path for path, entry in before.items() if entries.get(path) != entry)
            found[record.call] = count, [path.encode("latin-1").decode(errors="replace") for path in changed]
            before = {}
    return found


def patch_after(records: list[StepRecord]) -> bytes:
    return b"".join(change.patch for change in work_after(records).values())


def as_if_nothing_changed(calls: list[Call]) -> list[StepRecord]:
    """Returns records for the calls of a conversation that comes without its work."""
    return [StepRecord(call.id, is_first=True) for call in calls]
