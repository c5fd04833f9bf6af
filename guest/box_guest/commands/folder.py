"""usage: box-guest folder ACTION REQUEST

Run by the daemon, to find a run's working folder and save what the run did there. REQUEST is JSON, and so is the first
line of the reply. What follows that line, or comes on stdin, are the parts of a save, end to end. A failure
ends stderr with a line of JSON.
"""

import json
import os
import sys

from box_guest.commands import folder_merges, folder_results, folder_set_ups, folder_steering
from box_guest.commands.folder_io import read_save, reply
from box_guest.protocol import IMAGE_SETTINGS
from box_guest.protocol.failure import CommandError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def run(words: list[str]) -> int:
    actions = _ACTIONS | folder_results.ACTIONS | folder_set_ups.ACTIONS | folder_merges.ACTIONS
    actions |= folder_steering.ACTIONS
    if len(words) != 2 or words[0] not in actions:
        raise CommandError("folder is for the daemon", "see box-guest help")
    try:
        actions[words[0]](**json.loads(words[1]))
    except OSError as error:
        failure = CommandError(f"{error.filename}: {error.strerror}", "", 1)
    except CommandError as error:
        failure = error
    else:
        return 0
    if words[0] in ("hook", "push"):  # The daemon starts these two as runs, whose output is for the owner to read.
        raise failure
    return failure.report_to_the_daemon()


def _describe(cwd: str | None, clone: str | None = None, pushes: bool = False) -> str:
    """Finds the working folder, changes to it, tells the daemon about it, and returns its path."""
    home = os.path.expanduser("~")
    if cwd:
        in_clone = os.path.join(home, clone or "", cwd)
        folder = in_clone if os.path.isdir(in_clone) else os.path.join(home, os.path.expanduser(cwd))
        notice = ""
    else:
        folder, notice = _default_folder(home, clone)
    os.chdir(folder)
    reply({"cwd": os.getcwd(), "notice": notice, **(_where_it_pushes() if pushes else {})})
    return os.getcwd()


def _default_folder(home: str, clone: str | None) -> tuple[str, str]:
    """Returns the working folder of a run that names none, and a notice for the user, which may be empty.

    The folder is `clone`, the one repository in the home folder, the image's WORKDIR, or else the home.
    """
    repositories = sorted(name for name in os.listdir(home) if name[0] != "." and os.path.exists(f"{home}/{name}/.git"))
    repositories = [name for name in repositories if name not in _image_repositories()]
    if clone:
        return os.path.join(home, clone), ""
    if os.path.exists(f"{home}/.git"):
        return home, ""
    if not repositories:
        return _image_workdir() or home, ""
    if len(repositories) == 1:
        return os.path.join(home, repositories[0]), ""
    names = ", ".join(repositories[:5])
    notice = f"the home has several repositories ({names}), so the work is in the home itself; choose one with --cwd"
    return home, notice


def _where_it_pushes() -> dict[str, str]:
    """Returns the URL that work in the current folder would be pushed to, or else the reason why it cannot be."""
    from box_guest.saving.baseline import root_of
    from box_guest.saving.repository import Repository, is_on_this_disk

    root = root_of(os.getcwd())
    if not os.path.lexists(f"{root}/.git"):
        return {"cannot_push": f"{root} is in no repository"}
    url = Repository(root).push_url()
    if url is None:
        return {"cannot_push": f"{root} has no remote called origin"}
    if is_on_this_disk(url):
        return {"cannot_push": f"the origin of {root} is on the box's own disk"}
    return {"push_url": url}


def _image_workdir() -> str | None:
    try:
        with open(IMAGE_SETTINGS) as file:
            folder = str(json.load(file)["workdir"])
            return folder if os.path.isdir(folder) else None
    except (OSError, ValueError, KeyError):
        return None


def _image_repositories() -> list[str]:
    """Returns the repositories that a dev container's image has in the home. Its project is at the WORKDIR."""
    try:
        with open(IMAGE_SETTINGS) as file:
            return list(json.load(file)["repositories"])
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _begin(cwd: str | None, clone: str | None = None, pushes: bool = False) -> None:
    """Does what `_describe` does, and then notes the baseline that the save will compare with."""
    from box_guest.saving.baseline import note_baseline

    note_baseline(_describe(cwd, clone, pushes))


def _end(cwd: str, branch: str, conversation: list[str], subject: str = "") -> None:
    """Makes the save, and writes it to stdout."""
    from box_guest.saving.baseline import read_baseline
    from box_guest.saving.save import Save
    from box_guest.saving.step_log import LOG

    description, parts = Save(read_baseline(cwd)).run(branch, subject, conversation)
    reply(description | {"has_steps": os.path.exists(LOG)}, *parts)


def _inspect(cwd: str, inside: bool, by_the_check: bool, outside: bool) -> None:
    """Replies with one path that has changed since the save, and one written outside the folder since the baseline.

    `inside` and `outside` say which of those two searches to make.
    """
    from box_guest.saving import baseline, next_attempt, processes

    before = baseline.read_baseline(cwd)
    changed = next_attempt.changed_since_the_save(before, by_the_check=by_the_check) if inside else []
    elsewhere = processes.written_outside(before.root, before.moment) if outside else None
    reply({"inside": next(iter(changed), None), "outside": elsewhere})


def _reopen(cwd: str, adopt: bool) -> None:
    """Readies a kept box for more work. With `adopt`, HEAD also moves to the commit that the last save made."""
    from box_guest.saving import baseline, next_attempt

    before = baseline.read_baseline(cwd)
    next_attempt.undo_the_check(before)
    if adopt:
        next_attempt.adopt_last_commits(before)
    reply({})


def _restore(cwd: str, label: str) -> None:
    from box_guest.saving.restoring import restore

    restore(cwd, label, *read_save())
    reply({})


def _identity() -> None:
    """Takes the user's name and address from the git settings on stdin, unless this machine has been given some."""
    from box_guest.saving.git import Git

    git = Git(os.path.expanduser("~"))
    settings = sys.stdin.buffer.read()
    if (git.value("config", "user.email") or "").endswith(".hopd.invalid"):
        for key in ("user.name", "user.email"):
            value = git.raw("config", "--file=-", key, stdin=settings, allowed=(0, 1, 128)).strip()
            if value:
                git.raw("config", "--global", "--", key, os.fsdecode(value))
    reply({})


def _serve(folder: str, size: int, command: str) -> None:
    from box_guest.saving.lending import serve_with_a_lent_pack

    sys.exit(serve_with_a_lent_pack(folder, size, command))


_ACTIONS: "dict[str, Any]" = {
    "describe": _describe,
    "begin": _begin,
    "end": _end,
    "inspect": _inspect,
    "reopen": _reopen,
    "restore": _restore,
    "serve": _serve,
    "identity": _identity,
}
