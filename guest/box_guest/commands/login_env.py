"""The environment that the user has after logging in, for a run that did not start from a login shell."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum.
import json
import os
import select

from box_guest.programs import program_path
from box_guest.protocol import BOX_GUEST_FOLDER, IMAGE_SETTINGS, TOOLS_MOUNT

_TIMEOUT = 60
_SHELL_OWN_VARIABLES = ("_", "SHLVL", "PWD", "OLDPWD")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def login_environment(env: dict[str, str], callers: list[str], scratch: str) -> tuple[dict[str, str], list[str]]:
    """Returns `env` with the login shell's variables added, and any notices for the user.

    The variables named in `callers` were set by whoever started the run, and keep their values.
    """
    # Try an interactive shell first, since installers such as nvm's write to the part of ~/.bashrc that only it reads.
    login_env = _ask_shell(env, "-lic", scratch) or _ask_shell(env, "-lc", scratch)
    if not login_env:
        return env, ["the login shell's start-up files exit or hang, so the run lacks their variables; see ~/.profile"]
    path = _search_path(env.get("PATH", "").split(":"), login_env.get("PATH", "").split(":"), env["HOME"])
    changes = {name: value for name, value in login_env.items() if name not in (*_SHELL_OWN_VARIABLES, *callers)}
    return env | changes | {"PATH": path}, []


def _search_path(run_folders: list[str], login_folders: list[str], home: str) -> str:
    """Returns the run's PATH: first what its caller added, and then the login shell's folders, in their own order.

    An /etc/profile may drop the image's folders. Each goes back on the side of the system's folders where it was.
    """
    own_folders = (f"{home}/.local/bin", f"{BOX_GUEST_FOLDER}/commands", f"{TOOLS_MOUNT}/bin")
    usual_folders = {*_SYSTEM_PATH, *own_folders, *_image_folders()}
    callers_folders = [folder for folder in run_folders if folder not in usual_folders]
    dropped_folders = [folder for folder in _before_the_systems(run_folders) if folder not in login_folders]
    folders = [*callers_folders, *_before_the_systems(login_folders), *dropped_folders, *login_folders, *run_folders]
    return ":".join(dict.fromkeys(filter(None, folders)))


def _before_the_systems(folders: list[str]) -> list[str]:
    """Returns the folders of a PATH that come before the first of the system's own."""
    end = next((index for index, folder in enumerate(folders) if folder in _SYSTEM_PATH), len(folders))
    return folders[:end]


def _image_folders() -> list[str]:
    """Returns the folders of the PATH that a user's image sets with ENV."""
    try:
        with open(IMAGE_SETTINGS) as file:
            return str(json.load(file)["env"]["PATH"]).split(":")
    except (OSError, ValueError, KeyError, TypeError):
        return []


def _ask_shell(env: dict[str, str], flags: str, scratch: str) -> dict[str, str]:
    """Starts the user's shell with these flags, and returns its variables, or none if it exits early or hangs.

    The shell gets no stdin or stdout, so that a start-up file can neither read the task nor write into the transcript.
    """
    target = f"{scratch}/login-env"
    # The child holds the pipe's write end, so the read end becomes readable when the child exits.
    read_end, write_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            # Spawn the shell and do not exec it. If the shell held the pipe, its own children would keep that open.
            os.spawnve(os.P_WAIT, env["SHELL"], [env["SHELL"], flags, f"exec {program_path('env')} -0 > {target}"], env)
        finally:
            os._exit(0)
    os.close(write_end)
    readable, _, _ = select.select([read_end], [], [], _TIMEOUT)
    if not readable:
        os.killpg(pid, _signal.SIGKILL)
    os.close(read_end)
    os.waitpid(pid, 0)
    if not os.path.exists(target):
        return {}
    with open(target, errors="surrogateescape", newline="") as file:
        os.unlink(target)
        return dict(entry.split("=", 1) for entry in file.read().split("\0") if "=" in entry[1:])
