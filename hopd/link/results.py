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
    """Reads a line of a command's stderr, if `CommandError.report_to_the_daemon` wrote it."""
    try:
        return _Report.model_validate(load_json(line)).failure
    except (ValueError, ValidationError, RecursionError):
        return None


def load_json(text: str) -> Any:
    """As `json.loads`, but an escape that stands for half a character gives U+FFFD, since UTF-8 cannot carry it."""
    value = json.loads(text)
    return json.loads(well_formed(json.dumps(value, ensure_ascii=False))) if _SURROGATE_ESCAPE.search(text) else value


def checked(result: Message, doing: str) -> Message:
    """A stream's result, unless it is the guest's report of a failure."""
    error = result.get("error")
    if error is None:
        return result
    cause = error.get("message") if isinstance(error, dict) else error
    raise HopdError(f"the box could not {doing}: {well_formed(str(cause)[:500])}")
