"""Hands over to the box's user, `dev`, what an image has made for a user of its own."""

import os
import shutil
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from box_guest.protocol.failure import CommandError

_SYSTEM_FOLDERS = ("/bin", "/etc", "/home", "/lib", "/opt", "/sbin", "/tmp", "/usr", "/usr/bin", "/usr/local", "/var")
_USER = 1000
_HOME = "/home/dev"
_NAME = "dev"


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    home: str
    shell: str


def find_account(root: str, user: str) -> Account | None:
    """Returns the account in an image for a name or an id, or None if the name is unknown."""
    name = user.partition(":")[0]
    for fields in _read_table(f"{root}/etc/passwd"):
        if len(fields) == 7 and name in (fields[0], fields[2]) and fields[2].isdecimal() and fields[3].isdecimal():
            return Account(fields[0], int(fields[2]), int(fields[3]), fields[5], fields[6])
    if name in ("root", "0"):
        return Account("0", 0, 0, "/root", "/bin/sh")
    if name.isdecimal():
        return Account(name, int(name), int(name), _HOME, "/bin/sh")
    return None


def open_to_the_user(root: str, folders: Sequence[str]) -> None:
    """Gives the box's user access to an image's /root, to its own home, and to `folders`.

    Images are made for another user, and keep their project and toolchains where only that user can reach them.
    """

    def open_all() -> None:
        homes = ["/root", _HOME] if os.path.isdir(_HOME) else ["/root"]
        for folder in filter(None, (*homes, *folders)):
            with suppress(OSError):
                _open(folder)

    _inside(root, open_all)


def succeed(root: str, account: Account) -> None:
    """Makes the box's user the successor of an image's user: it gets that one's home and, but for root, its ids."""

    def take_over() -> None:
        _move_home(account.home)
        if account.uid != 0:
            _share_ids(account)

    if account.name != _NAME:
        _inside(root, take_over)


def add_hosts(root: str, names: Sequence[str]) -> None:
    """Makes each of the names lead to the box itself."""

    def add() -> None:
        os.makedirs("/etc", exist_ok=True)
        with open("/etc/hosts", "a") as hosts:
            hosts.writelines(f"127.0.0.1 {name}\n" for name in names)

    _inside(root, add)


def repositories_in_the_home(root: str) -> list[str]:
    """Returns the names of the repositories in the home of the box's user. Some tools, such as Flutter, are one."""
    return sorted(path.parent.name for path in Path(root + _HOME).glob("*/.git"))


def _inside(root: str, work: Callable[[], None]) -> None:
    """Calls `work` in a chroot, where no link can lead out of the image."""
    pid = os.fork()
    if pid == 0:
        status = 1
        try:
            os.chroot(root)
            os.chdir("/")
            work()
            status = 0
        except OSError as error:
            print(error, file=sys.stderr, flush=True)
        finally:
            os._exit(status)
    if os.waitpid(pid, 0)[1] != 0:
        raise CommandError(f"the image could not be opened to the user {_NAME}", "the lines above say why", 1)


def _move_home(home: str) -> None:
    """Moves a home to /home/dev. A link stays behind, since installers write the old path into their files."""
    home = os.path.realpath(home)
    if home in ("/", _HOME, *_SYSTEM_FOLDERS) or not os.path.isdir(home):
        return
    os.makedirs(_HOME, exist_ok=True)
    for name in os.listdir(home):
        target = f"{_HOME}/{name}"
        if os.path.isdir(target) and not os.path.islink(target):
            shutil.rmtree(target)
        elif os.path.lexists(target):
            os.unlink(target)
        # An overlay cannot rename a lower layer's folder, which is then moved file by file.
        shutil.move(f"{home}/{name}", target, copy_function=os.link)
    os.rmdir(home)
    os.symlink(_HOME, home)


def _share_ids(account: Account) -> None:
    """Adds the box's user with the account's ids and groups. It goes first, so that files are shown as its own."""
    os.makedirs("/etc", exist_ok=True)
    accounts = [fields for fields in _read_table("/etc/passwd") if fields[0] != _NAME]
    own_entry = [_NAME, "x", str(account.uid), str(account.gid), "", _HOME, "/bin/bash"]
    _write_table("/etc/passwd", [own_entry, *(accounts or [["root", "x", "0", "0", "", "/root", "/bin/bash"]])])
    groups = _read_table("/etc/group")
    for fields in groups:
        if account.name in fields[-1].split(","):
            fields[-1] += f",{_NAME}"
    if not any(fields[0] == _NAME for fields in groups):
        groups.append([_NAME, "x", str(account.gid), ""])
    _write_table("/etc/group", groups)
    passwords = _read_table("/etc/shadow")
    if passwords and not any(fields[0] == _NAME for fields in passwords):  # sudo refuses a user who has no entry here.
        _write_table("/etc/shadow", [*passwords, f"{_NAME}:*:::::::".split(":")])


def _read_table(path: str) -> list[list[str]]:
    try:
        with open(path, errors="surrogateescape") as file:
            return [line.split(":") for line in file.read().splitlines() if line]
    except OSError:
        return []


def _write_table(path: str, rows: list[list[str]]) -> None:
    with open(path, "w", errors="surrogateescape") as file:
        file.writelines(":".join(fields) + "\n" for fields in rows)


def _open(folder: str) -> None:
    """Lets anyone enter the folder and, unless it is /root, makes the box's user the owner of everything in it.

    A system folder is left as it is.
    """
    os.makedirs(folder, exist_ok=True)
    folder = os.path.realpath(folder)
    if folder in ("/", *_SYSTEM_FOLDERS):
        return
    os.chmod(folder, 0o755)
    above = os.path.dirname(folder)
    while above != "/":
        os.chmod(above, os.stat(above).st_mode | 0o055)
        above = os.path.dirname(above)
    if folder == "/root":
        return
    own = find_account("", _NAME)  # The image may have a `dev` of its own, with other ids.
    uid, gid = (own.uid, own.gid) if own else (_USER, _USER)
    for parent, folders, files in os.walk(folder):
        for name in (".", *folders, *files):
            os.lchown(f"{parent}/{name}", uid, gid)
