"""Finds an agent's program in the box. One that the image lacks is copied from the daemon, once."""

import fcntl
import os
import time

from box_guest.agents.manifests import Manifest
from box_guest.programs import HAS_TOOLS, program_path
from box_guest.protocol import GATEWAY_PORT, PACKS_PATH, TOOLS_MOUNT
from box_guest.protocol.failure import CommandError

HELPERS = "hopd-helpers"
"""The folder of a pack that has the manifest's `helpers`."""
_ATTEMPTS = 4
_COPY = (
    'set -o pipefail; rm -rf "$2" && mkdir "$2" && curl -q --noproxy "*" --silent --show-error --fail "$1"'
    ' | tar -xmf - -C "$2" && sync -f "$2"'
)


def folder_of(agent: Manifest, home: str) -> str:
    return f"{home}/.cache/box-guest/agents/{agent.pack}"


def is_in_the_image(agent: Manifest) -> bool:
    return any(os.path.exists(f"{folder}/bin/{agent.command}") for folder in ("/usr/local", TOOLS_MOUNT))


def install(agent: Manifest, env: dict[str, str]) -> str:
    """Returns the path of the agent's program, and adds its helpers to the PATH in `env`. Raises CommandError."""
    folder = folder_of(agent, env["HOME"])
    if not os.path.exists(folder):
        if not HAS_TOOLS:
            raise CommandError(f"this box is too old to be given {agent.name}", "use a new box", 127)
        os.makedirs(os.path.dirname(folder), exist_ok=True)
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not os.path.exists(folder):
                _copy_from_the_daemon(agent, folder)
    if agent.helpers:
        env["PATH"] += f":{folder}/{HELPERS}"
    return f"{folder}/{agent.program}"


def _copy_from_the_daemon(agent: Manifest, folder: str) -> None:
    """Tries a few times, since a copy breaks off when the daemon restarts."""
    import subprocess

    url = f"http://127.0.0.1:{GATEWAY_PORT}{PACKS_PATH}{agent.pack}"
    argv = [program_path("bash"), "-c", _COPY, "bash", url, f"{folder}.new"]
    env = {"PATH": f"{TOOLS_MOUNT}/bin"}
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt)
        done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
        if done.returncode == 0:
            os.rename(f"{folder}.new", folder)
            return
    subprocess.run([program_path("rm"), "-rf", f"{folder}.new"])
    cause = done.stderr.strip().partition("\n")[0]
    hint = "free some of its disk, or have the operator run: hopd catalog build agents"
    raise CommandError(f"{agent.name} could not be copied into the box ({cause})", hint, 127)
