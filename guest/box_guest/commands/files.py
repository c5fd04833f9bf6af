"""usage: box-guest files < REQUEST

Run by the daemon, for the file tools of an attached box. The request is JSON.
"""

import glob
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable

from box_guest.commands.calls import show
from box_guest.programs import own
from box_guest.protocol.failure import CommandError

_MAX_LINE_LENGTH = 2000


def run(words: list[str]) -> int:
    request = json.load(sys.stdin)
    path = os.path.expanduser(request.pop("path", "."))
    try:
        show(1, _TOOLS[request.pop("tool")](path, **request))
    except CommandError as error:
        return error.report_to_the_daemon()
    except (OSError, ValueError) as error:
        return CommandError(f"{path}: {getattr(error, 'strerror', None) or error}", "", 1).report_to_the_daemon()
    return 0


def _ls(path: str) -> str:
    return "".join(
        f"{entry.name}{'/' * entry.is_dir()}\n" for entry in sorted(os.scandir(path), key=lambda it: it.name)
    )


def _read(path: str, offset: int, limit: int) -> str:
    with open(path, errors="replace") as file:
        lines = list(itertools.islice(enumerate(file, 1), offset, offset + limit))
        more = f"[more follows; read on with offset={offset + limit}]\n" if file.read(1) else ""
    cut = ((number, line.rstrip("\n")) for number, line in lines)
    return (
        "".join(
            f"{number:6}\t{line[:_MAX_LINE_LENGTH]}{' [cut]' * (len(line) > _MAX_LINE_LENGTH)}\n"
            for number, line in cut
        )
        + more
    )


def _write(path: str, content: str) -> str:
    os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
    try:
        with open(path, "x", newline="") as file:
            file.write(content)
    except FileExistsError:
        raise CommandError(f"{path} already exists", "change it with edit_file", 1) from None
    return f"wrote {path}\n"


def _edit(path: str, old_string: str, new_string: str, replace_all: bool) -> str:
    path = os.path.realpath(path)
    with open(path, newline="", errors="surrogateescape") as file:
        text = file.read()
    count = text.count(old_string)
    if count == 0 or (count > 1 and not replace_all):
        hint = "give more of what surrounds it, or set replace_all" if count else "copy it exactly from read_file"
        raise CommandError(f"old_string occurs {count} times in {path}", hint, 1)
    with open(draft := f"{path}.{os.getpid()}.new", "x", newline="", errors="surrogateescape") as file:
        os.fchmod(file.fileno(), os.stat(path).st_mode)
        file.write(text.replace(old_string, new_string))
    os.replace(draft, path)
    return f"replaced {count} in {path}\n"


def _glob(_: str, pattern: str) -> str:
    return "".join(f"{path}\n" for path in sorted(glob.iglob(os.path.expanduser(pattern), recursive=True)))


def _grep(path: str, pattern: str) -> str:
    if subprocess.run([own("grep"), "-rnIHE", "--exclude-dir=.git", "-e", pattern, "--", path]).returncode > 1:
        raise CommandError("grep failed", "", 1)
    return ""


_TOOLS: dict[str, Callable[..., str]] = {
    "ls": _ls,
    "read_file": _read,
    "write_file": _write,
    "edit_file": _edit,
    "glob": _glob,
    "grep": _grep,
}
