"""Turns the log of a run's steps into records. The number of git commands does not grow with the number of steps."""

import os
import re
from contextlib import suppress
from io import BytesIO
from itertools import groupby, pairwise
from typing import NamedTuple

from box_guest.protocol.failure import CommandError
from box_guest.protocol.step_records import MAX_CHANGED_BYTES, Change, StepRecord
from box_guest.saving import step_log
from box_guest.saving.baseline import read_baseline
from box_guest.saving.files import Files
from box_guest.saving.git import GITLINK, Entry, Git, changes_in

Changes = dict[str, tuple[Entry | None, Entry | None]]


class Noted(NamedTuple):
    """A line of the log."""

    run: str
    call: str
    tree: str
    commit: str
    branch: str


def records_of_the_run(run: str) -> list[StepRecord]:
    if not os.path.exists(step_log.LOG):
        return []
    with open(step_log.LOG, "rb") as log:
        lines = [os.fsdecode(line[:-1]).split(" ") for line in log if line.endswith(b"\n")]
    noted = [Noted(*fields) for fields in lines if len(fields) == len(Noted._fields) and fields[0] == run]
    return _Recorder().records(noted) if noted else []


def record_of_the_present() -> list[StepRecord]:
    noted = Noted(*step_log.note("", "", is_kept=False))
    return _Recorder().records([noted._replace(commit="")])


class _Recorder:
    def __init__(self) -> None:
        self._start, self._root = step_log.start_of_the_steps()
        self._store = Files(self._root).git
        self._repository = Git(self._root, f"--git-dir={self._root}/.git")
        before = read_baseline(self._root).repositories.get("")
        self._packed = [before.head] if before and before.head else []
        self._room = MAX_CHANGED_BYTES

    def records(self, noted: list[Noted]) -> list[StepRecord]:
        trees = [self._start]
        for step in noted:
            trees.append(step.tree or trees[-1])
        changed = self._as_many_as_fit(self._differences(list(pairwise(trees))))
        contents = self._contents({entry[1] for entries in changed for entry in entries.values() if entry})
        patches = self._patches(changed)
        ignored = self._ignored({path for entries in changed for path in entries})
        records: list[StepRecord] = []
        for step, entries, patch_of in zip(noted, changed, patches, strict=False):
            changes = tuple(
                Change(
                    path=os.fsencode(path).decode("latin-1"),
                    entry=" ".join(entry or ()),
                    is_undone=path not in patch_of,
                    content=contents[entry[1]] if entry and path in patch_of else b"",
                    patch=b"" if path in ignored else patch_of.get(path, b""),
                )
                for path, entry in entries.items()
            )
            pack = self._pack(step.commit)
            is_lost = not step.tree or pack is None
            records.append(StepRecord(step.call, not records, is_lost, step.commit, step.branch, pack or b"", changes))
        return records + [StepRecord(step.call, is_lost=True) for step in noted[len(records) :]]

    def _differences(self, pairs: list[tuple[str, str]]) -> list[Changes]:
        """Returns what differs in each pair of trees."""
        outputs = self._compare(pairs, "-z", "--raw", "--no-abbrev")
        return [changes_in(os.fsdecode(output).split("\0")[:-1]) for output in outputs]

    def _compare(self, pairs: list[tuple[str, str]], *options: str) -> list[bytes]:
        """Returns what `git diff-tree` prints for each pair. It heads that with the line which it was given."""
        lines = [f"{old} {new}\n".encode() for old, new in pairs]
        output = self._store.raw("diff-tree", "--stdin", "-r", "--no-renames", *options, stdin=b"".join(lines))
        separator = b"\0" if "-z" in options else b"\n"
        found = []
        position = 0
        for line, following in pairwise([*lines, None]):
            assert line
            position += len(line)
            if following is None:
                end = len(output)
            elif output.startswith(following, position):
                end = position
            else:
                end = output.index(separator + following, position) + 1
            found.append(output[position:end])
            position = end
        return found

    def _as_many_as_fit(self, differences: list[Changes]) -> list[dict[str, Entry | None]]:
        """Returns the new entries of each step, up to the limit on their size. Other repositories are left out."""
        of_files = [
            {path: pair for path, pair in changes.items() if not any(entry and entry[0] == GITLINK for entry in pair)}
            for changes in differences
        ]
        oids = [[(new or old or ("", ""))[1] for old, new in changes.values()] for changes in of_files]
        listed = self._store.lines(
            "cat-file", "--batch-check=%(objectsize)", stdin=(oid for some in oids for oid in some)
        )
        sizes = map(int, listed)
        fitting = []
        for changes in of_files:
            size = sum(next(sizes) for _ in changes)
            if size > self._room:
                break
            self._room -= size
            fitting.append({path: new for path, (_, new) in changes.items()})
        return fitting

    def _contents(self, oids: set[str]) -> dict[str, bytes]:
        output = BytesIO(self._store.raw("cat-file", "--batch", stdin="".join(f"{oid}\n" for oid in oids).encode()))
        contents = {}
        while heading := output.readline():
            oid, _kind, size = heading.split()
            contents[oid.decode()] = output.read(int(size))
            output.readline()  # A line break follows the content.
        return contents

    def _patches(self, changed: list[dict[str, Entry | None]]) -> list[dict[str, bytes]]:
        """Returns, for each file that each step changed, its patch from the start of the task."""
        pairs = [(self._start, tree) for tree in self._store.edit_trees(self._start, changed)]
        patches = []
        for paths, whole in zip(self._differences(pairs), self._compare(pairs, "--binary"), strict=True):
            sections = re.split(rb"(?m)^(?=diff --git )", whole)[1:]
            # A file that has become a link has two sections, under the same first line.
            by_file = groupby(sections, key=lambda section: section.partition(b"\n")[0])
            patches.append({path: b"".join(group) for path, (_, group) in zip(paths, by_file, strict=False)})
        return patches

    def _ignored(self, paths: set[str]) -> set[str]:
        if not (paths and os.path.lexists(f"{self._root}/.git")):
            return set()
        listed = self._repository.fields(
            "check-ignore", "-z", "--stdin", stdin=(f"./{path}" for path in paths), allowed=(0, 1, 128)
        )
        return {path.removeprefix("./") for path in listed}

    def _pack(self, commit: str) -> bytes | None:
        """Returns a pack of the commits that are new in this step, or None if they are gone or too large."""
        if not commit or commit in self._packed:
            return b""
        span = "".join(f"{line}\n" for line in (commit, *(f"^{earlier}" for earlier in self._packed)))
        with suppress(CommandError):
            pack = self._repository.bounded(
                "pack-objects", "--quiet", "--revs", "--stdout", stdin=span.encode(), limit=self._room
            )
            self._room -= len(pack)
            self._packed.append(commit)
            return pack
        return None
