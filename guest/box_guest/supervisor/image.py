"""Makes any image into a box: gives it the user, the shell and the few files that commands take for granted.

Each step may fail, as on a full disk, and the owner can still log in.
"""

import json
import os
import pwd
from contextlib import suppress
from functools import cache
from shlex import quote

from box_guest.programs import HAS_TOOLS, own
from box_guest.protocol import FLEET_SSH_CONFIG, HOME_FOLDER, IMAGE_SETTINGS, SYSTEM_AUTHORITIES, TOOLS, TRUST_ENV
from box_guest.supervisor.files import read_text, replace_text

USER = "dev"
_ID = 1000
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_COMMANDS = {"box-guest": "bin", "git-receive-pack": "bin", "git-lfs-transfer": "bin", "poweroff": "sbin"}
_OWN_COMMANDS = f"{HOME_FOLDER}/commands"
_EXPECTED_PROGRAMS = ("/bin/sh", "/bin/bash", "/usr/bin/env")


@cache
def _settings() -> tuple[dict[str, str], str]:
    """A user's image's ENV and WORKDIR."""
    try:
        found = json.loads(read_text(IMAGE_SETTINGS) or "{}")
        env = {name: str(it) for name, it in found.get("env", {}).items() if name and "\0" not in f"{name}{it}"}
        return {name: it for name, it in env.items() if "=" not in name}, str(found.get("workdir") or "")
    except (OSError, ValueError, AttributeError):
        return {}, ""


def workdir() -> str | None:
    return folder if os.path.isdir(folder := _settings()[1]) else None


def environment(home: str) -> dict[str, str]:
    """hopd's tools come last on the PATH, and so stand in only for what the image lacks."""
    env = _settings()[0]
    folders = [f"{home}/.local/bin", *env.get("PATH", "").split(":"), *_SYSTEM_PATH.split(":")]
    folders += [_OWN_COMMANDS, f"{TOOLS}/bin"] * HAS_TOOLS
    return {"LANG": "C.UTF-8", **env, "PATH": ":".join(dict.fromkeys(filter(None, folders)))}


def account(name: str = USER) -> pwd.struct_passwd:
    """Raises KeyError for an unknown user, but the box's own is there whatever has become of /etc/passwd."""
    try:
        name, _, user, group, _, home, shell = pwd.getpwnam(name)
    except KeyError:
        if name != USER:
            raise
        name, user, group, home, shell = USER, _ID, _ID, f"/home/{USER}", ""
    if not os.access(shell, os.X_OK) or shell.endswith(("nologin", "false")):
        shell = own("bash")
    return pwd.struct_passwd((name, "x", user, group, "", home, shell))


def adapt() -> None:
    steps = (_link_commands, _add_programs, _add_account, _add_sudo_rules, _add_folders, _add_files, _add_profile)
    for step in (*steps, _add_ssh_config):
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
            _link(f"{HOME_FOLDER}/box_guest/bin/{name}", f"{place}/{name}")


def _add_programs() -> None:
    for path in _EXPECTED_PROGRAMS if HAS_TOOLS else ():
        _link(own(os.path.basename(path)), path)


def add_line(path: str, line: str, mode: int = 0o644) -> None:
    """It goes first, so that where the image has a user with the same id, files are shown as this one's."""
    if f"\n{line.partition(':')[0]}:" not in f"\n{(text := read_text(path))}":
        replace_text(path, f"{line}\n{text}", mode)


def _add_account() -> None:
    """It shares its id with any user that the image made, and so can write to that user's files."""
    os.makedirs("/etc", exist_ok=True)
    if f"\n{USER}:" not in f"\n{read_text('/etc/passwd')}":
        for name, number, home in (("root", 0, "/root"), (USER, _ID, f"/home/{USER}")):
            add_line("/etc/passwd", f"{name}:x:{number}:{number}::{home}:/bin/bash")
            add_line("/etc/group", f"{name}:x:{number}:")
            add_line("/etc/shadow", f"{name}:*:::::::", 0o600)


def ensure_file(path: str, text: str, mode: int = 0o644) -> None:
    if read_text(path) != text:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_text(path, text, mode)


def _add_sudo_rules() -> None:
    """Also for a sudo that is installed later."""
    rules = f'{USER} ALL=(ALL:ALL) NOPASSWD: ALL\nDefaults env_keep += "{" ".join(TRUST_ENV)} JAVA_TOOL_OPTIONS"\n'
    ensure_file("/etc/sudoers.d/hopd", rules, 0o440)


def _add_ssh_config() -> None:
    """Most distributions' ssh_config includes this folder. An image with no ssh gets the one line that does."""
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
    if "localhost" not in (hosts := read_text("/etc/hosts")):
        replace_text("/etc/hosts", f"127.0.0.1 localhost\n::1 localhost\n{hosts}")
    if HAS_TOOLS and not os.path.exists(SYSTEM_AUTHORITIES):
        os.makedirs(os.path.dirname(SYSTEM_AUTHORITIES), exist_ok=True)
        replace_text(SYSTEM_AUTHORITIES, read_text(f"{TOOLS}/etc/ca-certificates.crt"))


def _add_profile() -> None:
    """Most images' /etc/profile sets a PATH of its own."""
    path, line = "/etc/profile.d/00-hopd.sh", f"export PATH={quote(environment(account().pw_dir)['PATH'])}\n"
    if os.path.exists(IMAGE_SETTINGS):
        ensure_file(path, line)
