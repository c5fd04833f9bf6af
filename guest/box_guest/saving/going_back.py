"""Brings a task's work back as it was after one step, in a machine that has just been made for it."""

import os
from typing import Any

from box_guest.protocol.failure import CommandError
from box_guest.protocol.step_records import Change, StepRecord, work_after
from box_guest.saving.baseline import Baseline, note_baseline, read_baseline
from box_guest.saving.files import STORE, Files
from box_guest.saving.git import GITLINK, Git
from box_guest.saving.restoring import SavedBranch, check_out, is_shared, take_pack


def go_back(cwd: str, label: str, description: dict[str, Any], pack: bytes, records: list[StepRecord]) -> None:
    """`description` and `pack` are of a later save, and serve only to find the task's base.

    It is safe to repeat this with the same `label`.
    """
    root = description["root"]
    if is_shared(root):
        raise CommandError(f"{root} is in the shared folder, where nothing is undone", "", 1)
    os.makedirs(root, exist_ok=True)
    baseline = read_baseline(root) if os.path.exists(f"{STORE}/baseline") else None
    if baseline is None or baseline.label != label:
        for branch in description["branches"]:
            if branch["folder"] == "" and branch["was_there"] and branch["base"]:
                _go_to_the_base(root, branch, pack)
        baseline = note_baseline(os.path.realpath(root), label)
    work = {os.fsdecode(path.encode("latin-1")): change for path, change in work_after(records).items()}
    _write_files(baseline.root, work)
    if records and records[-1].head:
        _move_head(baseline, records, set(work))
    os.makedirs(cwd, exist_ok=True)


def _go_to_the_base(root: str, branch: SavedBranch, pack: bytes) -> None:
    git = Git(root)
    # The pack has the later work too, so it is taken only if the base cannot be had without it.
    if not (os.path.lexists(f"{root}/.git") and git.succeeds("cat-file", "-e", branch["base"])):
        take_pack(root, branch, pack)
    if git.value("rev-parse", "--quiet", "--verify", "HEAD") != branch["base"]:
        name = (branch.get("began_on") or "").removeprefix("refs/heads/")
        check_out(git, *(["-B", name] if name else ["--detach"]), branch["base"])


def _write_files(root: str, work: dict[str, Change]) -> None:
    files = Files(root)
    blobs = (b"blob\ndata %d\n%b\n" % (len(change.content), change.content) for change in work.values() if change.entry)
    files.git.raw("fast-import", "--quiet", stdin=b"".join(blobs))
    entries = {path: change.entry.partition(" ") for path, change in work.items()}
    files.put_back({path: (mode, oid) if mode else None for path, (mode, _, oid) in entries.items()})


def _move_head(baseline: Baseline, records: list[StepRecord], written: set[str]) -> None:
    """Moves HEAD and the index to the last record's commit, and leaves the files that have been written alone."""
    last = records[-1]
    git = Git(baseline.root)
    if not os.path.lexists(f"{baseline.root}/.git"):
        git.raw("init", "--quiet", f"--object-format={'sha1' if len(last.head) == 40 else 'sha256'}")
    for record in records:
        if record.pack:
            git.raw("index-pack", "--stdin", stdin=record.pack)
    if last.branch.startswith("refs/heads/"):
        git.raw("update-ref", last.branch, last.head)
        git.raw("symbolic-ref", "HEAD", last.branch)
    else:
        git.raw("update-ref", "--no-deref", "HEAD", last.head)
    git.raw("reset", "--quiet")
    # No step has a file that git ignores, even if the agent has committed it all the same.
    missing = [
        path
        for path, (old, _) in git.changes("diff-files").items()
        if old and old[0] != GITLINK and path not in written and not os.path.lexists(f"{baseline.root}/{path}")
    ]
    ignored = git.fields("check-ignore", "--no-index", "-z", "--stdin", stdin=missing, allowed=(0, 1))
    git.fields("checkout-index", "-z", "--stdin", stdin=ignored)
