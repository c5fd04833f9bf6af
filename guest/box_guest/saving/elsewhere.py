"""Looks for work that a run has left outside its home and its working folder, where no save reaches.

Most of what changes there is installed software, logs and scratch files. So only the places that people use for data
are searched.
"""

import os
from contextlib import suppress

from box_guest.saving.home import home_folder, is_within

_FOR_DATA = ("/srv", "/mnt", "/media", "/var/www")
_INSTALLED_AT_THE_TOP = {"nix", "snap", "lib32", "lib64", "libx32"}


def names_at_the_top() -> list[str]:
    return os.listdir("/")


def find_work(root: str, earlier_names: list[str] | None, since: float) -> str | None:
    """Returns one file that has been written since then, in a folder for data or under a new name at the disk's top.

    `earlier_names` are the names that were at the top before the run, or None if those were not noted.
    """
    new_names = set() if earlier_names is None else set(names_at_the_top()) - {*earlier_names, *_INSTALLED_AT_THE_TOP}
    saved = (root, home_folder())
    unseen = [*_FOR_DATA, *(f"/{name}" for name in sorted(new_names))]
    while unseen:
        path = unseen.pop()
        if any(is_within(path, folder) for folder in saved):
            continue
        with suppress(OSError):
            if os.path.isdir(path) and not os.path.islink(path) and os.access(path, os.R_OK | os.X_OK):
                if not os.path.ismount(path):
                    unseen += [f"{path}/{name}" for name in os.listdir(path)]
            elif os.lstat(path).st_ctime >= since:
                return path
    return None
