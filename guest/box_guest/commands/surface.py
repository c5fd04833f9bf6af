"""usage: box-guest surface NAME [HTML]
       box-guest surface NAME --events [--from SEQ] [--version N] [--wait]

Publishes a page that only the box's owner can open, and prints its URL. With no
HTML, it is read from stdin. The same name again updates open viewers. Inline
scripts and styles work, and nothing can be fetched.

The viewer offers its links, downloads and copied text to the owner, who taps
again. It cannot read the clipboard, and localStorage lasts until it is closed.

Clicks on buttons, submitted forms and calls of hopbox.send(value) are events,
unless the page's own script prevents them. Each has its time and the version of
the page that sent it. `problems` lists what the page was not allowed to do.

  --events      Print them, as {events, next, truncated, version, problems}
  --from SEQ    Start at this one
  --version N   Only those of this version, or of `current`
  --wait        Wait until there is one
"""

import os
import sys
from binascii import b2a_base64

from box_guest.commands.calls import call, show
from box_guest.protocol import options
from box_guest.protocol.failure import CommandError
from box_guest.protocol.text import decode

MAX_HTML = 2 * 1024 * 1024
_EVENT_OPTIONS = {
    "--events": options.switch,
    "--from": options.value,
    "--version": options.value,
    "--wait": options.switch,
}


def run(words: list[str]) -> int:
    if not words:
        raise CommandError("a surface needs a name", "as in: box-guest surface report < report.html")
    name, *rest = words
    if name.startswith("-") or (rest and rest[0].startswith("--")):
        return _print_events(words)
    if len(rest) == 1 and "<" not in rest[0]:
        _refuse_a_files_name(name, rest[0])
    if not rest and os.isatty(0):
        raise CommandError("there is no HTML", "give it after the name, or on stdin")
    is_on_stdin = rest in ([], ["-"])
    raw = sys.stdin.buffer.read(2 * MAX_HTML + 4) if is_on_stdin else os.fsencode(" ".join(rest))
    html = decode(raw).encode()
    if len(html) > MAX_HTML:
        raise CommandError("a surface is at most 2 MiB", "show less, or split it in two")
    show(1, publish(name, "html", html) + "\n")
    return 0


def _refuse_a_files_name(surface: str, word: str) -> None:
    """A misspelt name of a file would otherwise replace the page with that one word."""
    hint = f"give a page on stdin: box-guest surface {surface} < FILE"
    if os.path.exists(word):
        raise CommandError(f"{word} is a file, not HTML", hint.replace("FILE", word))
    extension = os.path.splitext(word)[1][1:]
    if extension.lower() in ("html", "htm") or (" " not in word and ("/" in word or extension.isalpha())):
        raise CommandError(f"{word} looks like the name of a file, and there is none", hint)


def publish(name: str, kind: str, content: bytes, caption: str = "") -> str:
    """Publishes the content as the surface `name`, and returns the surface's URL."""
    encoded = b2a_base64(content, newline=False).decode()
    return str(call("surface", name=name, kind=kind, content=encoded, caption=caption)["url"])


def _print_events(words: list[str]) -> int:
    parsed = options.parse(words, _EVENT_OPTIONS)
    start = parsed.options.get("--from", "0")
    if "--events" not in parsed.options or parsed.end - parsed.start != 1 or not start.isdecimal():
        raise CommandError("that is not how surface is used", "see box-guest surface --help")
    version = parsed.options.get("--version")
    if version not in (None, "current") and not (version or "").isdecimal():
        raise CommandError("--version is a number, or current", "correct it")
    call("surface.events", name=words[parsed.start], start=int(start), version=version, wait="--wait" in parsed.options)
    return 0
