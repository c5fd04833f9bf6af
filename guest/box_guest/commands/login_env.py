"""The environment that the user has after logging in, for a run that did not start from a login shell."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum.
import os
import select

from box_guest.programs import own
from box_guest.protocol import HOME_FOLDER, TOOLS

_TIMEOUT = 60
_OF_THAT_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
_SYSTEM_PATH = ("/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin")


def login_environment(env: dict[str, str], callers: list[str], scratch: str) -> tuple[dict[str, str], list[str]]:
    """Also returns notices. The variables named in `callers` were set by whoever started the run, and stay."""
    # Installers such as nvm's write to the part of ~/.bashrc that only an interactive shell reads.
    found = _ask_shell(env, "-lic", scratch) or _ask_shell(env, "-lc", scratch)
    if not found:
        return env, ["the login shell's start-up files exit or hang, so the run lacks their variables; see ~/.profile"]
    given = env.get("PATH", "").split(":")
    usual = (*_SYSTEM_PATH, f"{env['HOME']}/.local/bin", f"{HOME_FOLDER}/commands", f"{TOOLS}/bin")
    added = [folder for folder in given if folder not in usual]
    path = ":".join(dict.fromkeys(filter(None, [*added, *found.get("PATH", "").split(":"), *given])))
    changes = {name: value for name, value in found.items() if name not in (*_OF_THAT_SHELL, *callers)}
    return env | changes | {"PATH": path}, []


def _ask_shell(env: dict[str, str], flags: str, scratch: str) -> dict[str, str]:
    """It gets no stdin or stdout, so that a start-up file can neither read the task nor write into the transcript."""
    target = f"{scratch}/login-env"
    ended, held = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.setsid()
            for number in range(3):
                os.dup2(os.open(os.devnull, os.O_RDWR), number)
            # This process stays, since the shell's own children would keep the pipe open.
            os.spawnve(os.P_WAIT, env["SHELL"], [env["SHELL"], flags, f"exec {own('env')} -0 > {target}"], env)
        finally:
            os._exit(0)
    os.close(held)
    if not select.select([ended], [], [], _TIMEOUT)[0]:
        os.killpg(pid, _signal.SIGKILL)
    os.close(ended)
    os.waitpid(pid, 0)
    if not os.path.exists(target):
        return {}
    with open(target, errors="surrogateescape", newline="") as file:
        os.unlink(target)
        return dict(entry.split("=", 1) for entry in file.read().split("\0") if "=" in entry[1:])
