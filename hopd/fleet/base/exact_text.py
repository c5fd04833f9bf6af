"""Decodes text from a user that must be kept exactly, so bytes that are not valid are refused rather than replaced."""

from box_guest.protocol.text import decode
from hopd.core.errors import UsageError


def exact_text(data: bytes, what: str) -> str:
    """Returns `data` as text, or raises an error that names the first bad line. `what` names the data in that error."""
    try:
        return decode(data, "strict")
    except UnicodeDecodeError as error:
        text_before = error.object[: error.start].decode(error.encoding, "replace")
        line = text_before.count("\n") + 1
        raise UsageError(f"line {line} of {what} is not UTF-8 text", "save it as UTF-8") from None
