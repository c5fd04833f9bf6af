"""The records of a run's steps, which a box makes and the daemon keeps. Each says what one tool call changed.

A record is a line of JSON, followed by its pack and then by the content and the patch of each change. So records can
be joined, or cut off after any one.
"""

import json
from collections.abc import Iterable
from io import BytesIO
from typing import NamedTuple

MAX_CHANGED_BYTES = 64 * 1024 * 1024
"""The limit on the files and commits that one run's records hold. Later steps are lost."""
_LONGEST_LINE = 8 * 1024 * 1024


class Change(NamedTuple):
    path: str
    """The path from the root of the work. Each character stands for one byte, since a name need not be UTF-8."""
    entry: str
    """The file's mode and object id, with a space between them. It is empty if the file is gone."""
    is_undone: bool
    """Whether the file is now as it was when the task began."""
    content: bytes
    patch: bytes
    """The difference from when the task began. It is empty for a file that git ignores."""


class StepRecord(NamedTuple):
    call: str
    is_first: bool = False
    """Whether the changes are from the start of the task, and not from the record before."""
    is_lost: bool = False
    head: str = ""
    branch: str = ""
    pack: bytes = b""
    """The commits of `head` that neither the task's base nor an earlier record of the run has."""
    changes: tuple[Change, ...] = ()


def encode(records: Iterable[StepRecord]) -> bytes:
    pieces = []
    for record in records:
        changes = [
            [path, entry, undone, len(content), len(patch)] for path, entry, undone, content, patch in record.changes
        ]
        described = record._asdict() | {"pack": len(record.pack), "changes": changes}
        pieces += [json.dumps(described).encode(), b"\n", record.pack]
        pieces += [part for change in record.changes for part in (change.content, change.patch)]
    return b"".join(pieces)


def decode(data: bytes) -> list[StepRecord]:
    """Raises ValueError if the data is not made of records."""
    stream = BytesIO(data)
    records = []
    try:
        while line := stream.readline(_LONGEST_LINE):
            fields = json.loads(line)
            pack = stream.read(fields["pack"])
            changes = tuple(
                Change(
                    path.encode("latin-1").decode("latin-1"), str(entry), bool(undone), *map(stream.read, (size, patch))
                )
                for path, entry, undone, size, patch in fields["changes"]
            )
            marks = bool(fields["is_first"]), bool(fields["is_lost"])
            records.append(
                StepRecord(str(fields["call"]), *marks, str(fields["head"]), str(fields["branch"]), pack, changes)
            )
    except (AttributeError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise ValueError("the records of the steps are damaged") from error
    return records


def since_the_first(records: list[StepRecord]) -> list[StepRecord]:
    """Returns those of the records that it takes to tell the state after the last."""
    return records[max((index for index, record in enumerate(records) if record.is_first), default=0) :]


def work_after(records: list[StepRecord]) -> dict[str, Change]:
    """Returns the latest change of each file that differs, after the last record, from when the task began."""
    latest = {change.path: change for record in since_the_first(records) for change in record.changes}
    return {path: change for path, change in sorted(latest.items()) if not change.is_undone}
