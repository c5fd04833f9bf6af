"""Tables, JSON and errors for a terminal. Control characters are escaped here, whoever wrote them."""

import json
import textwrap
import time
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic_core import to_jsonable_python
from rich.cells import cell_len, set_cell_size

from box_guest.protocol import text
from box_guest.protocol.durations import format_duration
from hopd.core.errors import HopdError

USUAL_WIDTH = 80
"""The width that is assumed when there is no terminal to ask, as with ssh unless it is given -t."""
_NARROWEST_LAST_COLUMN = 16


def table(
    headings: Sequence[str], rows: Iterable[Sequence[object]], width: int | None = None, *, wrap: bool = False
) -> str:
    """Returns the rows in aligned columns. The last column is cut to fit `width`, or wrapped if `wrap` is set."""
    cells = [list(headings), *([text.line(str(cell), 1000) for cell in row] for row in rows)]
    widths = [max(cell_len(row[column]) for row in cells) for column in range(len(headings) - 1)]
    room = None if width is None else max(_NARROWEST_LAST_COLUMN, width - sum(widths) - 2 * len(widths))
    lines = []
    for *fixed, last in cells:
        start = "  ".join([*map(set_cell_size, fixed, widths), ""])
        if room is None or cell_len(last) <= room:
            lines.append(f"{start}{last}".rstrip() + "\n")
        elif wrap:
            lines.append(wrapped(start, last, len(start) + room))
        else:
            lines.append(f"{start}{set_cell_size(last, room - 1)}…\n")
    return "".join(lines)


def wrapped(start: str, words: str, width: int) -> str:
    """Returns the start and then the words, wrapped. Later lines are indented as far as the start goes."""
    indent = " " * len(start)
    filled = textwrap.fill(
        words, width, initial_indent=start, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return f"{filled}\n"


def fields(values: dict[str, object]) -> str:
    """Returns a line for each name. A value's later lines are indented, so that none can pass for a field."""
    width = max(map(len, values))
    next_line = "\n" + " " * (width + 2)
    shown = {
        name: next_line.join(map(text.line, str(value).rstrip("\n").split("\n"))) for name, value in values.items()
    }
    return "".join(f"{name:{width}}  {value}\n" for name, value in shown.items())


def as_json(value: object) -> str:
    """Returns one line of ASCII, which is safe on a terminal too."""
    return json.dumps(to_jsonable_python(value)) + "\n"


def count_of(count: int, noun: str) -> str:
    """Returns "1 file" or "1,200 files"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def news_text(news: str) -> str:
    return f"hopd: {text.line(news)}\n"


def error_text(error: HopdError) -> str:
    detail = "".join(f"  | {text.line(line)}\n" for line in error.detail.splitlines())
    return f"hopd: {text.line(str(error), 8000)}\n{detail}"


def images_table(images: list[dict[str, Any]], width: int | None) -> str:
    rows = ((image["name"], ", ".join(image["aliases"]), image["state"], image["description"]) for image in images)
    return table(("IMAGE", "ALIAS", "STATE", "CONTENTS"), rows, width or USUAL_WIDTH, wrap=True)


def users_table(users: list[dict[str, Any]], width: int | None) -> str:
    rows = ((user["name"], "admin" if user["admin"] else "user", " ".join(user["keys"])) for user in users)
    return table(("NAME", "ROLE", "KEYS"), rows, width, wrap=True)


def user_added(name: str, fingerprints: list[str], *, is_admin: bool) -> str:
    role = " (admin)" if is_admin else ""
    return f"{name}{role} can log in with {', '.join(fingerprints)}\n"


def user_removed(name: str, purge: bool, remaining: list[dict[str, Any]]) -> str:
    name = name.lower()
    if name in [user["name"] for user in remaining]:
        return f"purged the {name} who was removed earlier; the present {name} is untouched\n"
    kept = f"adding them again with the same key gives back their data, until: user rm {name} --purge"
    return f"removed {name}; {'the daemon deletes all of their data' if purge else kept}\n"


def age(moment: float) -> str:
    return format_duration(time.time() - moment)


def time_until(moment: float) -> str:
    return format_duration(moment - time.time())
