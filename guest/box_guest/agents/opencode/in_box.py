"""Decides what OpenCode loads of a repository's set-up.

Unless the repository is trusted, OpenCode is told to ignore all of that. It then skips the notes for agents too, so
those are handed to it. It still runs the repository's plugins, whatever it is told, so such a run is refused.
"""

import os
import re

from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import decode

_NOTES = ("AGENTS.md", "CLAUDE.md")
_SETTINGS = ("opencode.json", "opencode.jsonc", ".opencode/opencode.json", ".opencode/opencode.jsonc")
_PLUGIN_FOLDERS = (".opencode/plugin", ".opencode/plugins")
_MAY_NAME_A_PLUGIN = re.compile(r'"plugins?"|\\u')
"""A key may also be spelled with escapes."""
_MAX_FILE = 1024 * 1024


def prepare(_folder: str, scratch: str, trust_repo: bool) -> tuple[list[str], list[str]]:
    """Returns the options to add to OpenCode's command line, and the repository's set-up files that it will ignore."""
    places = [] if trust_repo else _places()
    settings = [f"{place}/{name}" for place in places for name in _SETTINGS if os.path.isfile(f"{place}/{name}")]
    plugins = [f"{place}/{name}" for place in places for name in _PLUGIN_FOLDERS if os.path.isdir(f"{place}/{name}")]
    plugins += [
        path for path in settings if os.path.getsize(path) > _MAX_FILE or _MAY_NAME_A_PLUGIN.search(_read(path))
    ]
    if plugins:
        problem = f"OpenCode would run the repository's plugins, in {os.path.relpath(plugins[0])}"
        raise CommandError(problem, "add --trust-repo if you trust them, or use another agent", 1)
    with open(f"{scratch}/notes.md", "w", errors="replace") as notes:
        for place in reversed(places):
            paths = [f"{place}/{name}" for name in _NOTES if os.path.isfile(f"{place}/{name}")]
            if paths:
                notes.write(f"Contents of {paths[0]}:\n\n{_read(paths[0])}\n\n")
    folders = [f"{place}/.opencode" for place in places if os.path.isdir(f"{place}/.opencode")]
    ignored = [*(path for path in settings if "/.opencode/" not in path), *folders]
    return [], [os.path.relpath(path) for path in ignored]


def _places() -> list[str]:
    """Returns the folders in which OpenCode looks: the working folder, and those above it in its repository."""
    places = [os.getcwd()]
    while places[-1] != "/" and not os.path.exists(f"{places[-1]}/.git"):
        places.append(os.path.dirname(places[-1]))
    return places


def _read(path: str) -> str:
    with open(path, "rb") as file:
        return decode(file.read(_MAX_FILE))
