"""Chooses the branch of origin that a task's first push goes to."""

from collections.abc import Collection, Mapping
from itertools import count

PREFIX = "hopd"


def patterns_for(branch: str) -> list[str]:
    """Returns the patterns of all the remote's branches that bear on the choice."""
    return [PREFIX, f"{branch}*", f"{_flattened(branch)}*"]


def free_branch(branch: str, tips: Mapping[str, str], own_tips: Collection[str]) -> str:
    """Returns the task's own branch, or the nearest name to it under which nobody's work would be overwritten.

    `tips` has the remote's branches, and `own_tips` the commits that the push may replace.
    """
    # Git cannot have a branch called hopd together with a folder of that name.
    stem = _flattened(branch) if PREFIX in tips else branch
    for number in count(1):
        name = stem if number == 1 else f"{stem}-{number}"
        is_a_folder = any(other.startswith(f"{name}/") for other in tips)
        if not is_a_folder and (name not in tips or tips[name] in own_tips):
            return name
    raise AssertionError


def _flattened(branch: str) -> str:
    return branch.replace("/", "-", 1)
