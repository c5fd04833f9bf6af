"""The actions of `box-guest folder` that bring other work into a task's repository."""

import json
import sys

from box_guest.commands.folder_io import reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _read_branch() -> "tuple[dict[str, Any], bytes]":
    """Reads one saved branch from stdin: a line of JSON that describes it, and then its pack."""
    branch = json.loads(sys.stdin.buffer.readline())
    return branch, sys.stdin.buffer.read()


def _start_from(cwd: str, saved_place: str) -> None:
    from box_guest.saving import bringing_in

    bringing_in.start_from(bringing_in.place_for(cwd, saved_place), *_read_branch())
    reply({})


def _set_up_state_at() -> None:
    """Replies with whether the branch on stdin changes what the last set-up depended on. It checks nothing out."""
    from box_guest.commands.set_up import read_note
    from box_guest.saving import set_up_inputs
    from box_guest.saving.restoring import take_pack

    branch, pack = _read_branch()
    note = read_note()
    git = set_up_inputs.repository_at(note["folder"]) if note else None
    if note is None or git is None:
        reply({})
        return
    take_pack(git.folder, branch | {"folder": ""}, pack)
    inputs = set_up_inputs.inputs_at(note["folder"], note["script"], branch["tip"])
    reply({"inputs_changed": inputs != note["inputs"]})


def _latest(cwd: str, saved_place: str, branch: str, pushed: str) -> None:
    from box_guest.saving import bringing_in

    reply(bringing_in.latest_of(bringing_in.place_for(cwd, saved_place), branch, pushed, *_read_branch()))


def _catch_up(place: str, branch: str, own_tips: list[str], pushed: str | None, their_commit: str | None) -> None:
    from box_guest.saving import bringing_in

    reply(bringing_in.catch_up(place, branch, own_tips, pushed, their_commit))


def _merge(cwd: str, saved_place: str, onto: str | None, message: str, must_have: str | None) -> None:
    from box_guest.saving import bringing_in

    place = bringing_in.place_for(cwd, saved_place)
    reply(bringing_in.merge_commits(place, onto, message, must_have, *_read_branch()))


def _show_combination(
    cwd: str, saved_place: str, branch: str, commit: str, conflicting: str | None, message: str
) -> None:
    from box_guest.saving import bringing_in

    bringing_in.show_combination(bringing_in.place_for(cwd, saved_place), branch, commit, conflicting, message)
    reply({})


def _find_missing(cwd: str, saved_place: str, tip: str, commits: list[str]) -> None:
    """Replies with one of the commits that is not in the history of `tip`, if there is one."""
    from box_guest.saving import bringing_in
    from box_guest.saving.git import Git

    git = Git(bringing_in.place_for(cwd, saved_place))
    reply({"inside": next((commit for commit in commits if not git.is_ancestor(commit, tip)), None)})


ACTIONS: "dict[str, Any]" = {
    "start-from": _start_from,
    "set-up-state-at": _set_up_state_at,
    "latest": _latest,
    "catch-up": _catch_up,
    "merge": _merge,
    "show-combination": _show_combination,
    "find-missing": _find_missing,
}
