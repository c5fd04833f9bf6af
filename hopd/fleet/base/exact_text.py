"""Text that a user sends as bytes, and in which nothing may be replaced."""

from box_guest.protocol.text import decode
from hopd.core.errors import UsageError


def exact_text(data: bytes, what: str) -> str:
    """`what` names it in an error."""
    try:
        return decode(data, "strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise UsageError(f"line {line} of {what} is not UTF-8 text", "save it as UTF-8") from None
