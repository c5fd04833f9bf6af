"""Reads what a guest says. Its text is made well-formed here, so that the rest of the daemon can store and send it."""

import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from box_guest.protocol.streams import Message
from box_guest.protocol.text import well_formed
from hopd.core.errors import HopdError

_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


class Failure(BaseModel):
    message: str
    hint: str


class _Report(BaseModel):
    failure: Failure


def reported_failure(line: str) -> Failure | None:
    """Returns the failure in a line of a command's stderr.

    Returns None unless `CommandError.report_to_the_daemon` wrote the line.
    """
    try:
        return _Report.model_validate(load_json(line)).failure
    except (ValueError, ValidationError, RecursionError):
        return None


def load_json(text: str) -> Any:
    """Decodes JSON as `json.loads` does, except that the escape of a lone surrogate gives U+FFFD.

    A lone surrogate is half a character, and UTF-8 cannot carry it.
    """
    value = json.loads(text)
    if not _SURROGATE_ESCAPE.search(text):
        return value
    unescaped = json.dumps(value, ensure_ascii=False)
    return json.loads(well_formed(unescaped))


def checked(result: Message, doing: str) -> Message:
    """Returns a stream's result, or raises HopdError if the guest reported a failure.

    `doing` completes the message "the box could not ...".
    """
    error = result.get("error")
    if error is None:
        return result
    cause = error.get("message") if isinstance(error, dict) else error
    raise HopdError(f"the box could not {doing}: {well_formed(str(cause)[:500])}")
