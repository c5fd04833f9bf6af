"""What a guest says when it closes a stream."""

from box_guest.streams import Message
from hopd.errors import HopdError


def checked(result: Message, doing: str) -> Message:
    """A stream's result, unless it is the guest's report of a failure."""
    error = result.get("error")
    if error is None:
        return result
    cause = error.get("message") if isinstance(error, dict) else error
    raise HopdError(f"the box could not {doing}: {str(cause)[:500]}")
