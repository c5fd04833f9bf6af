"""Notes the work tree and HEAD after a tool call, in the store. The agent's own index, refs and files are only read.

This runs after each tool call, so it imports nothing that is slow to import.
"""

import fcntl
import os

from box_guest.programs import HAS_TOOLS
from box_guest.protocol import TOOLS_MOUNT
from box_guest.saving import STORE

LOG = f"{STORE}/steps"
"""Each line has a run's id, a call's id, the tree, the commit and the branch. What is not known is empty."""
_START = f"{STORE}/steps-start"
_INDEX = f"{STORE}/steps-index"
_EXCLUDES = f"{STORE}/steps-excludes"
_GIT = f"{TOOLS_MOUNT}/lib/git-core/git" if HAS_TOOLS else "git"
_ENV = {"PATH": "/usr/local/bin:/usr/bin:/bin", "GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull}
# With a split index, a step writes only the entries that it has changed.
_SETTINGS = (f"core.excludesFile={_EXCLUDES}", "core.looseCompression=1", "core.splitIndex=true")


def _start_git(*words: str, **env: str) -> tuple[int, int]:
    reading, writing = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, writing, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    pid = os.posix_spawnp(_GIT, [_GIT, *words], _ENV | env, file_actions=actions)
    os.close(writing)
    return pid, reading


def _output_of(pid: int, reading: int, allowed: tuple[int, ...] = (0,)) -> list[str] | None:
    """Returns the words that git printed, or None if it failed."""
    with open(reading, "rb") as pipe:
        words = os.fsdecode(pipe.read()).split()
    _, status = os.waitpid(pid, 0)
    return words if os.waitstatus_to_exitcode(status) in allowed else None


def _in_the_store(root: str, *words: str, allowed: tuple[int, ...] = (0,)) -> list[str] | None:
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    started = _start_git("-C", root, *settings, f"--git-dir={STORE}", "--work-tree=.", *words, GIT_INDEX_FILE=_INDEX)
    return _output_of(*started, allowed)


def _begin() -> None:
    """Gives the steps an index of their own, which starts as the baseline's."""
    from box_guest.saving.baseline import read_baseline
    from box_guest.saving.disposable import CACHES, INSTALLED_AT_HOME, TOOLS_AT_HOME

    root = read_baseline(os.getcwd()).root
    patterns = [*CACHES]
    if root == os.path.realpath(os.path.expanduser("~")):
        patterns += [f"/{path}" for path in (*TOOLS_AT_HOME, *INSTALLED_AT_HOME, ".local/bin")]
    with open(_EXCLUDES, "wb") as excludes:
        excludes.write("".join(f"{pattern}\n" for pattern in patterns).encode())
        if os.path.isfile(f"{root}/.git/info/exclude"):
            with open(f"{root}/.git/info/exclude", "rb") as own:
                excludes.write(own.read())
    # git never writes into an index, and a link keeps the time by which git tells what may have changed.
    if os.path.exists(f"{STORE}/index") and not os.path.exists(_INDEX):
        os.link(f"{STORE}/index", _INDEX)
    (tree,) = _in_the_store(root, "write-tree") or [""]
    with open(f"{_START}.new", "wb") as start:
        start.write(os.fsencode(f"{tree} {root}"))
    os.replace(f"{_START}.new", _START)


def start_of_the_steps() -> tuple[str, str]:
    """Returns the tree with which the task began, and the root of the work."""
    with open(_START, "rb") as start:
        tree, _, root = os.fsdecode(start.read()).partition(" ")
    return tree, root


def note(run: str, call: str, *, is_kept: bool = True) -> list[str]:
    """Returns the fields of a line of the log for the work as it is now, and adds that line if it `is_kept`."""
    with open(LOG, "ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX)
        if not os.path.exists(_START):
            _begin()
        if os.path.exists(f"{_INDEX}.lock"):  # An earlier call was interrupted.
            os.unlink(f"{_INDEX}.lock")
        _, root = start_of_the_steps()
        finding_head = _start_git(f"--git-dir={root}/.git", "rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
        # git exits 1 if it had to pass over something, such as a repository with no commit.
        was_added = _in_the_store(root, "add", "--all", "--ignore-errors", allowed=(0, 1)) is not None
        (tree,) = (was_added and _in_the_store(root, "write-tree")) or [""]
        commit, branch = _output_of(*finding_head) or ["", ""]
        fields = [run, call, tree, commit, branch]
        if is_kept:
            log.write(os.fsencode(" ".join(fields) + "\n"))
    return fields
