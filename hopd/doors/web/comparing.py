"""Works out from saved patches alone what one attempt changed after another, and which files were renamed.

The daemon runs no git on what a box has made. But two patches of one file start from the same text, and between them
their hunks quote every line that either has touched. So those stretches can be rebuilt as each attempt left them.
"""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from rapidfuzz.distance import Indel

from hopd.doors.web.patches import FileDiff

_HUNK = re.compile(rb"@@ -(\d{1,10})(,0)?[ ,]")
_MOST_CELLS = 20_000**2
"""The largest product of two lengths for which lines are matched. A longer stretch is shown as replaced whole."""
_MOST_CELLS_FOR_RENAMES = 10 * _MOST_CELLS
_MOST_PAIRS_FOR_RENAMES = 10_000
_LIKENESS_OF_A_RENAME = 0.5


@dataclass
class _Edits:
    """What a patch does to a file, by the numbers of the lines that the file had at the start."""

    quoted: dict[int, bytes] = field(default_factory=dict)
    removed: set[int] = field(default_factory=set)
    added_before: dict[int, list[bytes]] = field(default_factory=dict)

    @classmethod
    def of(cls, body: bytes) -> "_Edits":
        edits = cls()
        number = 1
        # The remark "\ No newline at end of file" stays a part of the line before it.
        for line in re.split(rb"\n(?!\\)", body):
            sign, text = line[:1], line[1:]
            if hunk := _HUNK.match(line):
                number = int(hunk[1]) + 1 if hunk[2] else int(hunk[1])
            elif sign == b"+":
                edits.added_before.setdefault(number, []).append(text)
            elif sign in (b"-", b" "):
                edits.quoted[number] = text
                if sign == b"-":
                    edits.removed.add(number)
                number += 1
        return edits

    def applied_to(self, numbers: range, start: dict[int, bytes]) -> list[bytes]:
        lines: list[bytes] = []
        for number in numbers:
            lines += self.added_before.get(number, ())
            if number in start and number not in self.removed:
                lines.append(start[number])
        return lines


def _stretches(numbers: set[int]) -> Iterator[range]:
    for first in sorted(numbers):
        if first - 1 not in numbers:
            end = first
            while end in numbers:
                end += 1
            yield range(first, end)


def _numbered(*texts: list[bytes]) -> list[list[int]]:
    """Replaces each line by a number that only equal lines share."""
    numbers: dict[bytes, int] = {}
    return [[numbers.setdefault(line, len(numbers)) for line in text] for text in texts]


class _Matcher(difflib.SequenceMatcher[bytes]):
    """Uses difflib only to group changes into hunks, since its own matching can take minutes."""

    def __init__(self, old: list[bytes], new: list[bytes]) -> None:
        self._old, self._new = _numbered(old, new)

    def get_opcodes(self) -> list[Any]:
        if len(self._old) * len(self._new) > _MOST_CELLS and self._old != self._new:
            return [("replace", 0, len(self._old), 0, len(self._new))]
        return Indel.opcodes(self._old, self._new).as_list()


def _hunks(old: list[bytes], new: list[bytes], old_first: int = 1, new_first: int = 1) -> bytes:
    """Returns a unified diff of two stretches, which begin at those lines of their files."""
    lines = []
    for group in _Matcher(old, new).get_grouped_opcodes():
        (_, old_start, _, new_start, _), (_, _, old_end, _, new_end) = group[0], group[-1]
        counts = (old_first + old_start, old_end - old_start, new_first + new_start, new_end - new_start)
        lines.append(b"@@ -%d,%d +%d,%d @@" % counts)
        added: list[bytes] = []
        for tag, old_from, old_to, new_from, new_to in group:
            if tag == "equal":
                lines += [*added, *(b" " + line for line in old[old_from:old_to])]
                added = []
            else:
                lines += [b"-" + line for line in old[old_from:old_to]]
                added += [b"+" + line for line in new[new_from:new_to]]
        lines += added
    return b"".join(b"\n" + line for line in lines)


def _body_between(earlier: bytes, later: bytes) -> bytes:
    before, after = _Edits.of(earlier), _Edits.of(later)
    start = before.quoted | after.quoted
    hunks = []
    old_shift = new_shift = 0
    for numbers in _stretches({*start, *before.added_before, *after.added_before}):
        old, new = before.applied_to(numbers, start), after.applied_to(numbers, start)
        hunks.append(_hunks(old, new, numbers.start + old_shift, numbers.start + new_shift))
        length_at_the_start = sum(1 for number in numbers if number in start)
        old_shift += len(old) - length_at_the_start
        new_shift += len(new) - length_at_the_start
    return b"".join(hunks)


def _untouched(other: FileDiff) -> FileDiff:
    """Returns the diff of an attempt that left the other's file as it was at the start, which may be not there."""
    fate: Any = "deleted file" if other.fate == "new file" else ""
    return FileDiff(other.path, fate=fate, old_blob=other.old_blob, new_blob=other.old_blob)


def _file_between(earlier: FileDiff, later: FileDiff) -> FileDiff:
    if earlier.old_blob and later.old_blob and earlier.old_blob != later.old_blob:
        return replace(
            later, remark="the attempts began with different texts, so this is all of the later one's change"
        )
    was_gone, is_gone = earlier.fate == "deleted file", later.fate == "deleted file"
    is_binary = earlier.is_binary or later.is_binary
    return FileDiff(
        later.path,
        b"" if is_binary else _body_between(earlier.body, later.body),
        fate="deleted file" if is_gone else "new file" if was_gone else "",
        is_binary=is_binary,
        new_mode=later.new_mode if later.new_mode != earlier.new_mode else "",
        old_blob=earlier.new_blob,
        new_blob=later.new_blob,
        remark="its mode is as it was at the start" if earlier.new_mode and not later.new_mode else "",
    )


def between(earlier: list[FileDiff], later: list[FileDiff]) -> list[FileDiff]:
    """Returns what has changed from one attempt's work to another's, given the patch of each."""
    before = {file.path: file for file in earlier}
    after = {file.path: file for file in later}
    files = []
    for path in sorted({*before, *after}):
        if path not in before:
            files.append(after[path])
        elif before[path] != after.get(path):
            files.append(_file_between(before[path], after.get(path) or _untouched(before[path])))
    return files


def with_renames(files: list[FileDiff]) -> list[FileDiff]:
    """Shows a deleted file and a new one as a rename, if they are the same or have half of their lines in common."""
    deleted = [file for file in files if file.fate == "deleted file" and (file.body or file.is_binary)]
    new = [file for file in files if file.fate == "new file" and (file.body or file.is_binary)]
    if not (deleted and new):
        return files
    sources = _identical(deleted, new)
    moved = {source.path for source in sources.values()}
    sources |= _alike(
        [file for file in deleted if file.path not in moved], [file for file in new if file.path not in sources]
    )
    moved = {source.path for source in sources.values()}
    shown = []
    for file in files:
        if file.fate == "new file" and file.path in sources:
            source = sources[file.path]
            body = _hunks(_text_of(source), _text_of(file))
            shown.append(replace(file, fate="", renamed_from=source.path, body=body))
        elif not (file.fate == "deleted file" and file.path in moved):
            shown.append(file)
    return shown


def _text_of(file: FileDiff) -> list[bytes]:
    """Returns the lines of a file that is new or deleted, of which the patch quotes them all."""
    return [line[1:] for line in re.split(rb"\n(?!\\)", file.body)[2:]]


def _identical(deleted: list[FileDiff], new: list[FileDiff]) -> dict[str, FileDiff]:
    """Returns, by a new file's path, a deleted file with the same content."""
    by_blob = {file.old_blob: file for file in deleted if file.old_blob}
    return {
        file.path: by_blob.pop(file.new_blob)
        for file in new
        if file.new_blob in by_blob and file.path != by_blob[file.new_blob].path
    }


def _alike(deleted: list[FileDiff], new: list[FileDiff]) -> dict[str, FileDiff]:
    """Returns, by a new file's path, the deleted file that is most like it. Too many to compare are left unpaired."""
    texts = _numbered(*map(_text_of, [*deleted, *new]))
    old_texts, new_texts = texts[: len(deleted)], texts[len(deleted) :]
    cells = sum(map(len, old_texts)) * sum(map(len, new_texts))
    if cells > _MOST_CELLS_FOR_RENAMES or len(deleted) * len(new) > _MOST_PAIRS_FOR_RENAMES:
        return {}
    pairs = [
        (Indel.normalized_similarity(old_text, new_text), source, target)
        for source, old_text in zip(deleted, old_texts, strict=True)
        for target, new_text in zip(new, new_texts, strict=True)
        if old_text and new_text and source.path != target.path
    ]
    sources: dict[str, FileDiff] = {}
    taken = set()
    for likeness, source, target in sorted(pairs, key=lambda pair: -pair[0]):
        if likeness >= _LIKENESS_OF_A_RENAME and target.path not in sources and source.path not in taken:
            sources[target.path] = source
            taken.add(source.path)
    return sources
