"""Makes any image into a box: gives it the user, the shell and the few files that commands take for granted.

Any step may fail, as on a full disk. Failures are ignored, so that the owner can still log in.
"""

import json
import os
import pwd
from contextlib import suppress
from functools import cache
from shlex import quote

from box_guest.agents.manifests import AGENTS
from box_guest.agents.packs import is_in_the_image
from box_guest.programs import HAS_TOOLS, program_path
from box_guest.protocol import (
    BOX_GUEST_FOLDER,
    FLEET_SSH_CONFIG,
    IMAGE_SETTINGS,
    SYSTEM_AUTHORITIES,
    TOOLS_MOUNT,
    TRUST_ENV,
)
from box_guest.supervisor.files import read_text, replace_text

USER = "dev"
_ID = 1000
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_COMMANDS = {"box-guest": "bin", "git-receive-pack": "bin", "git-lfs-transfer": "bin", "poweroff": "sbin"}
_OWN_COMMANDS = f"{BOX_GUEST_FOLDER}/commands"
_EXPECTED_PROGRAMS = ("/bin/sh", "/bin/bash", "/usr/bin/env")


@cache
def _settings() -> tuple[dict[str, str], str]:
    """Returns the ENV and WORKDIR of a user's image, without any variable that a process could not be given."""
    try:
        settings = json.loads(read_text(IMAGE_SETTINGS) or "{}")
        env = {}
        for name, value in settings.get("env", {}).items():
            if name and "=" not in name and "\0" not in f"{name}{value}":
                env[name] = str(value)
        return env, str(settings.get("workdir") or "")
    except (OSError, ValueError, AttributeError):
        return {}, ""


def workdir() -> str | None:
    """Returns the image's WORKDIR, or None if it has none or the folder does not exist."""
    _, folder = _settings()
    return folder if os.path.isdir(folder) else None


def environment(home: str) -> dict[str, str]:
    """Returns the variables that the user's processes start with.

    hopd's tools come last on the PATH, and so stand in only for what the image lacks.
    """
    env, _ = _settings()
    folders = [f"{home}/.local/bin", *env.get("PATH", "").split(":"), *_SYSTEM_PATH.split(":")]
    if HAS_TOOLS:
        folders += [_OWN_COMMANDS, f"{TOOLS_MOUNT}/bin"]
    distinct_folders = dict.fromkeys(folder for folder in folders if folder)
    return {"LANG": "C.UTF-8", **env, "PATH": ":".join(distinct_folders)}


def account(name: str = USER) -> pwd.struct_passwd:
    """Returns a user's passwd entry, with hopd's bash as the shell if the entry's own cannot be used.

    Raises KeyError for an unknown user. The box's own user is always known, whatever has become of /etc/passwd.
    """
    try:
        name, _, uid, gid, _, home, shell = pwd.getpwnam(name)
    except KeyError:
        if name != USER:
            raise
        uid = gid = _ID
        home = f"/home/{USER}"
        shell = ""
    if not os.access(shell, os.X_OK) or shell.endswith(("nologin", "false")):
        shell = program_path("bash")
    return pwd.struct_passwd((name, "x", uid, gid, "", home, shell))


def adapt() -> None:
    """Adds whatever the image lacks to work as a box. This runs at every boot."""
    steps = (
        _link_commands,
        _add_programs,
        _add_account,
        _add_sudo_rules,
        _add_folders,
        _add_files,
        _add_profile,
        _add_ssh_config,
    )
    for step in steps:
        with suppress(OSError):
            step()


def _link(target: str, path: str) -> None:
    if not os.path.exists(path):
        with suppress(OSError):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            os.symlink(target, path)


def _link_commands() -> None:
    for name, folder in _COMMANDS.items():
        for place in (_OWN_COMMANDS, f"/usr/local/{folder}"):
            _link(f"{BOX_GUEST_FOLDER}/box_guest/bin/{name}", f"{place}/{name}")
    for agent in AGENTS.values():
        if not is_in_the_image(agent):
            _link(f"{BOX_GUEST_FOLDER}/box_guest/bin/agent-by-hand", f"{_OWN_COMMANDS}/{agent.command}")


def _add_programs() -> None:
    if HAS_TOOLS:
        for path in _EXPECTED_PROGRAMS:
            _link(program_path(os.path.basename(path)), path)


def add_line(path: str, line: str, mode: int = 0o644) -> None:
    """Adds an entry to a file such as /etc/passwd, unless the file already has an entry of that name.

    The entry goes first. If the image has a user with the same id, files are then shown as the new user's.
    """
    name = line.partition(":")[0]
    text = read_text(path)
    if f"\n{name}:" not in f"\n{text}":
        replace_text(path, f"{line}\n{text}", mode)


def _add_account() -> None:
    """Adds the box's user, and also root if the image lacks that.

    The box's user shares its id with any user that the image made, and so can write to that user's files.
    """
    os.makedirs("/etc", exist_ok=True)
    if f"\n{USER}:" not in f"\n{read_text('/etc/passwd')}":
        for name, number, home in (("root", 0, "/root"), (USER, _ID, f"/home/{USER}")):
            add_line("/etc/passwd", f"{name}:x:{number}:{number}::{home}:/bin/bash")
            add_line("/etc/group", f"{name}:x:{number}:")
            add_line("/etc/shadow", f"{name}:*:::::::", 0o600)


def ensure_file(path: str, text: str, mode: int = 0o644) -> None:
    """Writes the file and creates its folder, unless the file already holds `text`."""
    if read_text(path) != text:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_text(path, text, mode)


def _add_sudo_rules() -> None:
    """Lets the box's user run sudo with no password. An image with no sudo gets the rules too, for a later install."""
    rules = f'{USER} ALL=(ALL:ALL) NOPASSWD: ALL\nDefaults env_keep += "{" ".join(TRUST_ENV)} JAVA_TOOL_OPTIONS"\n'
    ensure_file("/etc/sudoers.d/hopd", rules, 0o440)


def _add_ssh_config() -> None:
    """Installs the SSH settings with which a box reaches the daemon as the host `hopd`.

    Most distributions' ssh_config includes ssh_config.d. An image with no ssh gets an ssh_config that does only that.
    """
    ensure_file("/etc/ssh/ssh_config.d/hopd.conf", read_text(FLEET_SSH_CONFIG))
    if not os.path.exists("/etc/ssh/ssh_config"):
        replace_text("/etc/ssh/ssh_config", "Include /etc/ssh/ssh_config.d/*.conf\n")


def _add_folders() -> None:
    user = account()
    for folder, mode in (("/tmp", 0o1777), ("/var/tmp", 0o1777), (user.pw_dir, 0o755)):
        if not os.path.isdir(folder):
            os.makedirs(folder)
            os.chmod(folder, mode)
    if os.stat(user.pw_dir).st_uid == 0:
        os.chown(user.pw_dir, user.pw_uid, user.pw_gid)


def _add_files() -> None:
    hosts = read_text("/etc/hosts")
    if "localhost" not in hosts:
        replace_text("/etc/hosts", f"127.0.0.1 localhost\n::1 localhost\n{hosts}")
    if HAS_TOOLS and not os.path.exists(SYSTEM_AUTHORITIES):
        os.makedirs(os.path.dirname(SYSTEM_AUTHORITIES), exist_ok=True)
        replace_text(SYSTEM_AUTHORITIES, read_text(f"{TOOLS_MOUNT}/etc/ca-certificates.crt"))


def _add_profile() -> None:
    """Restores the box's PATH in the login shells of a user's image, since most images' /etc/profile sets its own."""
    search_path = environment(account().pw_dir)["PATH"]
    if os.path.exists(IMAGE_SETTINGS):
        ensure_file("/etc/profile.d/00-hopd.sh", f"export PATH={quote(search_path)}\n")
