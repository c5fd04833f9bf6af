"""usage: box-guest service add NAME [--cwd DIR] -- COMMAND...
       box-guest service ls [--json]
       box-guest service log NAME
       box-guest service rm NAME

A service is started now, at each boot, and again if it dies. It must stay in the foreground. It runs in this folder and
with this PATH, and a command of one word is given to the shell. Adding a name again replaces that service.
"""

import json
import os
import re
import shlex
import shutil
import sys
from contextlib import suppress

from box_guest.commands.calls import call, show
from box_guest.protocol import SERVICE_LOGS
from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import line

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_USAGE = "see box-guest service --help"


def run(words: list[str]) -> int:
    match words:
        case ["add", name, *rest] if name not in ("-h", "--help"):
            _call(name=_checked(name), definition=_definition(rest))
            show(1, f"started {name}; for its output: box-guest service log {name}\n")
        case ["ls", "--json"]:
            show(1, json.dumps(_call(), indent=2) + "\n")
        case ["ls"]:
            show(1, _table(_call()))
        case [_, "-h" | "--help"]:
            show(1, __doc__)
        case ["log", name]:
            for path in (f"{SERVICE_LOGS}/{_known(name)}.log.1", f"{SERVICE_LOGS}/{name}.log"):
                with suppress(FileNotFoundError, BrokenPipeError), open(path, "rb") as log:
                    shutil.copyfileobj(log, sys.stdout.buffer)
        case ["rm", name]:
            _call(name=_known(name))
            show(1, f"removed {name}\n")
        case _:
            raise CommandError("service takes add NAME -- COMMAND, ls, log NAME or rm NAME", _USAGE)
    return 0


def _call(**request: object) -> "list[dict[str, Any]]":
    """Sends a request about services, which may be empty, and returns the list of services in the reply."""
    return list(call("services", **request)["services"])


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,39}", name, re.ASCII):
        raise CommandError(f"{name[:60]!r} cannot be a service's name", "use 1 to 40 letters, digits, _ and -")
    return name


def _known(name: str) -> str:
    """Returns the name if there is such a service, and raises CommandError otherwise."""
    names = [service["name"] for service in _call()]
    if name not in names:
        raise CommandError(f"there is no service {name[:60]!r}", f"there are: {', '.join(names) or 'none'}", 1)
    return name


def _definition(words: list[str]) -> dict[str, object]:
    """Returns a service's definition, from the words that follow `service add NAME`."""
    cwd = "."
    if words[:1] == ["--cwd"] and words[1:]:
        cwd = words[1]
        words = words[2:]
    elif words and words[0].startswith("--cwd="):
        cwd = words[0].partition("=")[2]
        words = words[1:]
    if words and words[0] != "--" and words[0].startswith("-"):
        raise CommandError.unknown("option", words[0], ["--cwd"])
    argv = words[1:] if words[:1] == ["--"] else words
    if not argv:
        raise CommandError("a service needs a command", "put it after --")
    cwd = os.path.abspath(os.path.expanduser(cwd))
    if not os.path.isdir(cwd):
        raise CommandError(f"there is no folder {cwd}", "check --cwd")
    if len(argv) == 1 and re.search(r"\s", argv[0]):
        argv = ["bash", "-c", argv[0]]
    elif re.match(r"\w+=", argv[0]):
        argv = ["env", *argv]
    elif not shutil.which(os.path.join(cwd, argv[0]) if "/" in argv[0] else argv[0]):
        raise CommandError(f"there is no program {argv[0]!r}", "install it, or give its path")
    return {"argv": argv, "cwd": cwd, "path": os.environ.get("PATH")}


def _table(services: "list[dict[str, Any]]") -> str:
    rows = [("NAME", "STATE", "RESTARTS", "COMMAND")]
    for service in services:
        state = f"exited {service['last_exit']}" if service["state"] == "waiting" else service["state"]
        rows.append((service["name"], state, str(service["restarts"]), shlex.join(map(str, service["command"]))))
    width = max(len(row[0]) for row in rows)
    return "".join(
        line(f"{name:{width}}  {state:10}  {count:8}  {command}", 200) + "\n" for name, state, count, command in rows
    )
