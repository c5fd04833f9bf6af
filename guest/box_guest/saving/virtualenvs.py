"""Finds and removes the virtual environments that a set-up has made.

pip never uninstalls a package that a manifest has stopped listing. So if a set-up were run again over its earlier
environment, work that drops a dependency which it still needs would pass its check.
"""

import glob
import os
import shutil

from box_guest.protocol import SHARED_FOLDER
from box_guest.saving.home import home_folder
from box_guest.saving.set_up_inputs import repository_at

_ONE_LEVEL = ("*", ".*")
_TWO_LEVELS = tuple(f"{outer}/{inner}" for outer in _ONE_LEVEL for inner in _ONE_LEVEL)


def virtualenvs_near(folder: str) -> set[str]:
    """Returns those that are one or two levels below the folder or the home, and on the box's own disk."""
    tops = filter(_is_the_boxs_own, {folder, home_folder()})
    patterns = [f"{glob.escape(top)}/{levels}/pyvenv.cfg" for top in tops for levels in (*_ONE_LEVEL, *_TWO_LEVELS)]
    found = (os.path.realpath(os.path.dirname(path)) for pattern in patterns for path in glob.glob(pattern))
    return set(filter(_is_the_boxs_own, found))


def _is_the_boxs_own(path: str) -> bool:
    return not f"{path}/".startswith(f"{SHARED_FOLDER}/")


def remove_virtualenvs(folders: list[str]) -> None:
    """Removes each of them, unless git tracks a file in it. Such a folder holds more than what was installed."""
    for folder in filter(os.path.isdir, folders):
        git = repository_at(folder)
        if not (git and git.fields("--literal-pathspecs", "ls-files", "-z", "--", folder)):
            shutil.rmtree(folder, ignore_errors=True)
