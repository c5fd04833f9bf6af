"""usage: box-guest folder ACTION REQUEST

Run by the daemon, to find a run's working folder and save what the run did there. REQUEST is JSON, and so is the first
line of the reply. What follows that line, or comes on stdin, are the parts of a save, end to end. A failure
ends stderr with a line of JSON.
"""

import json
import os
import sys

from box_guest import IMAGE_SETTINGS
from box_guest.commands.failure import CommandError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def run(words: list[str]) -> int:
    if len(words) != 2 or words[0] not in _ACTIONS:
        raise CommandError("folder is for the daemon", "see box-guest help")
    try:
        _ACTIONS[words[0]](**json.loads(words[1]))
    except OSError as error:
        failure = CommandError(f"{error.filename}: {error.strerror}", "", 1)
    except CommandError as error:
        failure = error
    else:
        return 0
    if words[0] == "push":  # Its output is for the owner.
        raise failure
    return failure.report_to_the_daemon()


def _reply(description: "dict[str, Any]", *parts: bytes) -> None:
    sys.stdout.buffer.writelines([json.dumps(description).encode(), b"\n", *parts])
    sys.stdout.buffer.flush()


def _describe(cwd: str | None, clone: str | None = None) -> str:
    """By default it is `clone`, the one repository in the home folder, the image's WORKDIR, or else the home."""
    home, notice = os.path.expanduser("~"), ""
    if cwd:
        in_clone = os.path.join(home, clone or "", cwd)
        folder = in_clone if os.path.isdir(in_clone) else os.path.join(home, os.path.expanduser(cwd))
    else:
        found = sorted(name for name in os.listdir(home) if name[0] != "." and os.path.exists(f"{home}/{name}/.git"))
        is_plain = not os.path.exists(f"{home}/.git")
        folder = os.path.join(home, clone or (found[0] if len(found) == 1 and is_plain else ""))
        if not (clone or found) and is_plain:
            folder = _image_workdir() or folder
        if len(found) > 1 and is_plain and not clone:
            names = ", ".join(found[:5])
            notice = (
                f"the home has several repositories ({names}), so the work is in the home itself; choose one with --cwd"
            )
    os.chdir(folder)
    _reply({"cwd": os.getcwd(), "notice": notice})
    return os.getcwd()


def _image_workdir() -> str | None:
    try:
        with open(IMAGE_SETTINGS) as file:
            return folder if os.path.isdir(folder := str(json.load(file)["workdir"])) else None
    except (OSError, ValueError, KeyError):
        return None


def _begin(cwd: str | None, clone: str | None = None) -> None:
    from box_guest.saving.baseline import note_baseline

    note_baseline(_describe(cwd, clone))


def _end(cwd: str, branch: str, conversation: list[str]) -> None:
    from box_guest.saving.baseline import read_baseline
    from box_guest.saving.save import Save

    description, parts = Save(read_baseline(cwd)).run(branch, conversation)
    _reply(description, *parts)


def _review(cwd: str, inside: bool, by_the_check: bool, outside: bool) -> None:
    from box_guest.saving import baseline, next_attempt, processes

    before = baseline.read_baseline(cwd)
    changed = next_attempt.changed_since_the_save(before, by_the_check=by_the_check) if inside else []
    elsewhere = processes.written_outside(before.root, before.moment) if outside else None
    _reply({"inside": next(iter(changed), None), "outside": elsewhere})


def _reopen(cwd: str, adopt: bool) -> None:
    from box_guest.saving import baseline, next_attempt

    next_attempt.undo_the_check(before := baseline.read_baseline(cwd))
    if adopt:
        next_attempt.adopt_last_commits(before)
    _reply({})


def _restore(cwd: str, label: str) -> None:
    from box_guest.saving.restoring import restore

    description = json.loads(sys.stdin.buffer.readline())
    parts = [sys.stdin.buffer.read(size) for size in description["sizes"][2:]]  # The two patches are not sent.
    restore(cwd, label, description, parts)
    _reply({})


def _serve(folder: str, size: int, command: str) -> None:
    from box_guest.saving.lending import serve_with_a_lent_pack

    sys.exit(serve_with_a_lent_pack(folder, size, command))


def _push(cwd: str, branch: str, tip: str, pushed: str | None, check_out: bool) -> None:
    """This one is a run's task, and prints for the owner. `check_out` leaves the branch checked out, for --then."""
    from box_guest.saving import baseline, next_attempt
    from box_guest.saving.git import GITLINK, Git
    from box_guest.saving.repository import Repository

    before, ref = baseline.read_baseline(cwd), f"refs/heads/{branch}"
    main = before.last.main or ""
    repository = next_attempt.adopt_last_commit(before, main, ref) if check_out else Repository(before.place_of(main))
    if repository.setting("remote.origin.url") is None:
        raise CommandError("the repository has no remote called origin", "add one, or use --repo", 1)
    inside = [folder for folder in before.last.tips if folder and not os.path.isabs(folder)]
    for folder, (mode, _) in repository.git.entries_in(tip, inside).items():
        inner = Git(os.path.join(before.root, folder))
        if mode == GITLINK and inner.lines("rev-list", "-1", before.last.tips[folder][-1], "--not", "--remotes"):
            raise CommandError(f"the work in the submodule {folder} is on no remote", "fetch it from the box", 1)
    for key, value in (("remote", "origin"), ("merge", ref)):
        repository.git.raw("config", f"branch.{branch}.{key}", value)
    os.chdir(repository.folder)
    os.environ["GIT_TERMINAL_PROMPT"] = "0"
    # After a rebase it replaces its own earlier push, but never anyone else's.
    lease = (
        [f"--force-with-lease={ref}:{pushed}"]
        if pushed and not repository.git.succeeds("merge-base", "--is-ancestor", pushed, tip)
        else []
    )
    os.execvp("git", ["git", "push", *lease, "origin", f"{tip}:{ref}"])


_ACTIONS: "dict[str, Any]" = {
    "describe": _describe,
    "begin": _begin,
    "end": _end,
    "review": _review,
    "reopen": _reopen,
    "restore": _restore,
    "serve": _serve,
    "push": _push,
}
