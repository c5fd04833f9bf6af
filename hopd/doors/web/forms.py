"""Reads a form, and sees that one which is sent again acts once."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from urllib.parse import parse_qsl

import anyio
from starlette.requests import Request

from hopd.doors.web.replies import read_body
from hopd.doors.web.wording import FormError

MAX_FORM = 8 * 1024 * 1024
_MOST_FIELDS = 256
_MOST_REMEMBERED = 2000
_LONGEST_KEY = 64

Form = dict[str, str]


async def read_form(request: Request) -> Form:
    body = await read_body(request, MAX_FORM, "a form")
    try:
        fields = parse_qsl(body.decode(errors="replace"), max_num_fields=_MOST_FIELDS)
    except ValueError:
        raise FormError("that form has too many fields", "reload the page") from None
    return {name: value.replace("\r\n", "\n") for name, value in fields}


def number_in(form: Form, name: str) -> int | None:
    text = form.get(name, "").strip()
    if not text:
        return None
    if not (text.isdecimal() and len(text) < 13):
        raise FormError(f"{name} must be a whole number", "correct it")
    return int(text)


def key_of(form: Form) -> str | None:
    """Returns the key that the page's script has sent the form under. A repeat of the form has the same."""
    return form.get("once", "")[:_LONGEST_KEY] or None


@dataclass
class _Send:
    lock: anyio.Lock = field(default_factory=anyio.Lock)
    result: str | None = None


class Sends:
    """Remembers each form's result by its key. A phone that lost the reply sends the form again, and gets the same."""

    def __init__(self) -> None:
        self._sends: dict[tuple[int, str], _Send] = {}

    async def once(self, user_id: int, key: str | None, act: Callable[[], Awaitable[str]]) -> str:
        if not key:
            return await act()
        send = self._sends.setdefault((user_id, key), _Send())
        if len(self._sends) > _MOST_REMEMBERED:
            del self._sends[next(iter(self._sends))]
        async with send.lock:
            send.result = send.result or await act()
            return send.result
