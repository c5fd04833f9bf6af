"""The actions of `box-guest folder` that tell whether a machine's set-up still holds, and whether it can be shared."""

import json
import os
import sys

from box_guest.commands.folder_io import reply
from box_guest.commands.set_up import read_note
from box_guest.protocol import SERVICES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _set_up_state(clone: str | None) -> None:
    """Replies with the fields of the daemon's `SetUpState`. `clone` is the folder in the home that --repo made."""
    from box_guest.saving import set_up_inputs, set_up_sources

    note = read_note()
    folder = os.path.join(os.path.expanduser("~"), clone) if clone else note["folder"] if note else None
    git = set_up_inputs.repository_at(folder) if folder else None
    tree = set_up_inputs.tree_of(git) if git else {}
    state = {
        "commit": git.value("rev-parse", "--quiet", "--verify", "HEAD") if git else None,
        "image_inputs": set_up_inputs.image_inputs_of(tree),
        "has_services": _has_services(),
    }
    if note:
        now = set_up_inputs.inputs_at(note["folder"], note["script"])
        state["inputs_changed"] = now != note["inputs"]
        if "sources_hash" in note:
            state["sources_changed"] = set_up_sources.hash_of(note["sources"], tree) != note["sources_hash"]
        state["left_running"] = note["processes"][0]["name"] if note["processes"] else ""
    reply(state)


def _has_services() -> bool:
    return os.path.isdir(SERVICES) and bool(os.listdir(SERVICES))


def _find_stored_secret(since: float) -> None:
    """Replies with a secret that is in a file written since then. The texts to look for come on stdin."""
    from box_guest.saving.stored_secrets import find_stored_secret

    reply(find_stored_secret(json.load(sys.stdin), since) or {})


ACTIONS: "dict[str, Any]" = {"set-up-state": _set_up_state, "find-stored-secret": _find_stored_secret}
