"""The actions of `box-guest folder` that check and push a saved result. Each imports only what it needs."""

import json
import os
import sys

from box_guest.commands.folder_io import read_save, reply

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _check_out(cwd: str, branch: str, at_the_base: bool, keeps_files: bool) -> None:
    from box_guest.saving import clean_machine

    clean_machine.check_out(cwd, *read_save(), branch, at_the_base=at_the_base, keeps_files=keeps_files)
    if at_the_base:
        clean_machine.keep_writes_off_the_shared_folder()
    reply({"inside": next(iter(clean_machine.missing_files()), None)})


def _return_to(place: str, branch: str, commit: str, base: str | None) -> None:
    from box_guest.saving import clean_machine

    clean_machine.return_to(place, branch, commit, base)
    reply({"inside": next(iter(clean_machine.missing_files()), None)})


def _outputs() -> None:
    from box_guest.saving.restoring import put_back_outputs

    description, (_loose, _conversation, contents, *_packs) = read_save()
    put_back_outputs(description, contents)
    reply({})


def _send_large_files(place: str, span: list[str]) -> None:
    from box_guest.saving import large_files
    from box_guest.saving.repository import Repository

    large_files.send(Repository(place), span)


def _receive_large_files(place: str, object_format: str) -> None:
    from box_guest.saving import large_files
    from box_guest.saving.git import Git
    from box_guest.saving.repository import Repository

    if not os.path.lexists(f"{place}/.git"):  # The run made the repository, so this machine lacks it.
        Git("/").raw("init", "--quiet", f"--object-format={object_format}", place)
    large_files.receive(Repository(place))
    reply({})


def _hook(place: str, tip: str, base: str | None, is_known: bool) -> None:
    from box_guest.saving.publishing import run_pre_commit_hook
    from box_guest.saving.repository import Repository

    sys.exit(run_pre_commit_hook(Repository(place), tip, base, is_known=is_known))


def _scan(place: str, url: str | None, is_shared: bool, tip: str, base: str | None) -> None:
    """Replies with a secret that a push would publish, if there is one. The texts to look for come on stdin."""
    from box_guest.saving import publishing, secret_scan
    from box_guest.saving.repository import Repository

    repository = Repository(place)
    destination = publishing.destination_of(repository, url, is_shared=is_shared)
    reply(secret_scan.find_secret(repository, destination, tip, base, json.load(sys.stdin)) or {})


def _survey(
    place: str,
    url: str | None,
    is_shared: bool,
    tip: str,
    branch: str,
    patterns: list[str],
    earlier_tips: list[str | None],
) -> None:
    from box_guest.saving import publishing
    from box_guest.saving.repository import Repository

    repository = Repository(place)
    destination = publishing.destination_of(repository, url, is_shared=is_shared)
    reply(publishing.survey(repository, destination, tip, branch, patterns, earlier_tips))


def _push(
    place: str,
    url: str | None,
    is_shared: bool,
    tip: str,
    branch: str,
    own_tips: list[str],
    pushed: str | None,
    their_commit: str | None,
    inner: list[str],
    no_verify: bool,
) -> None:
    from box_guest.saving import publishing
    from box_guest.saving.repository import Repository

    repository = Repository(place)
    destination = publishing.destination_of(repository, url, is_shared=is_shared)
    publishing.check_submodules_are_pushed(repository, tip, inner)
    publishing.push(repository, destination, branch, tip, own_tips, pushed, their_commit, no_verify=no_verify)


def _pushed(place: str, branch: str, tip: str, adopts_in: str | None) -> None:
    """Updates a repository as if the push had been made from it.

    In the run's own machine, `adopts_in` is the working folder. The pushed branch is then checked out too.
    """
    from box_guest.saving import baseline, next_attempt, publishing
    from box_guest.saving.repository import Repository

    if adopts_in:
        before = baseline.read_baseline(adopts_in)
        next_attempt.adopt_last_commit(before, before.last.main or "", f"refs/heads/{branch}")
    publishing.note_the_push(Repository(place), branch, tip)
    reply({})


ACTIONS: "dict[str, Any]" = {
    "check-out": _check_out,
    "return-to": _return_to,
    "outputs": _outputs,
    "send-large-files": _send_large_files,
    "receive-large-files": _receive_large_files,
    "hook": _hook,
    "scan": _scan,
    "survey": _survey,
    "push": _push,
    "pushed": _pushed,
}
