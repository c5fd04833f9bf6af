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
from box_guest.programs import program_path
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
    entries = sorted(os.scandir(path), key=lambda entry: entry.name)
    return "".join(f"{entry.name}/\n" if entry.is_dir() else f"{entry.name}\n" for entry in entries)


def _read(path: str, offset: int, limit: int) -> str:
    with open(path, errors="replace") as file:
        lines = list(itertools.islice(enumerate(file, 1), offset, offset + limit))
        has_more = bool(file.read(1))
    shown = []
    for number, line in lines:
        text = line.rstrip("\n")
        if len(text) > _MAX_LINE_LENGTH:
            text = f"{text[:_MAX_LINE_LENGTH]} [cut]"
        shown.append(f"{number:6}\t{text}\n")
    if has_more:
        shown.append(f"[more follows; read on with offset={offset + limit}]\n")
    return "".join(shown)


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
    draft = f"{path}.{os.getpid()}.new"
    with open(draft, "x", newline="", errors="surrogateescape") as file:
        os.fchmod(file.fileno(), os.stat(path).st_mode)
        file.write(text.replace(old_string, new_string))
    os.replace(draft, path)
    return f"replaced {count} in {path}\n"


def _glob(_: str, pattern: str) -> str:
    return "".join(f"{path}\n" for path in sorted(glob.iglob(os.path.expanduser(pattern), recursive=True)))


def _grep(path: str, pattern: str) -> str:
    """Runs grep, which writes its matches straight to stdout, so there is no text to return."""
    if subprocess.run([program_path("grep"), "-rnIHE", "--exclude-dir=.git", "-e", pattern, "--", path]).returncode > 1:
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
