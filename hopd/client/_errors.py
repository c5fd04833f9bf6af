"""What the SDK raises.

HopdError
    AuthenticationError
        HostKeyError
    PermissionDeniedError
    NotFoundError
    SandboxUnavailableError
    InvalidRequestError, also a ValueError
    TimedOutError, also a TimeoutError
"""

from collections.abc import Mapping
from typing import ClassVar


class HopdError(Exception):
    """Any failure. `code` names the kind of failure, and `http_status` is what a web service might answer for it."""

    code: ClassVar[str] = "failed"
    http_status: ClassVar[int] = 500

    def __init__(self, message: str, hint: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        """The next step."""
        self.detail = detail
        """Evidence, such as the end of pip's output."""

    def __str__(self) -> str:
        text = f"{self.message} — {self.hint}" if self.hint else self.message
        return f"{text}\n{self.detail}" if self.detail else text


class AuthenticationError(HopdError):
    """The daemon does not know the key, or the key cannot be read."""

    code = "authentication"
    http_status = 401


class HostKeyError(AuthenticationError):
    """The daemon's host key is unknown, or has changed."""

    code = "host_key"


class PermissionDeniedError(HopdError):
    """The daemon refused: a limit was reached, a name is taken, or a box is archived."""

    code = "permission_denied"
    http_status = 403


class NameTakenError(PermissionDeniedError):
    """Internal: there is already a box of that name."""


class NotFoundError(HopdError):
    """There is no such box, snapshot, secret, question or session, or it is another user's."""

    code = "not_found"
    http_status = 404


class SandboxUnavailableError(HopdError):
    """The daemon is out of reach, the box cannot start for now, or it went away under a command."""

    code = "sandbox_unavailable"
    http_status = 409


class ConnectionLostError(SandboxUnavailableError):
    """Internal: the daemon gave no answer, so it may have done the work."""


class InvalidRequestError(HopdError, ValueError):
    """An argument is wrong."""

    code = "invalid_request"
    http_status = 400


class TimedOutError(HopdError, TimeoutError):
    """A wait ran out. A command that does so is a result, not an error."""

    code = "timed_out"
    http_status = 504


_BY_CODE: dict[str, type[HopdError]] = {
    "usage": InvalidRequestError,
    "not_found": NotFoundError,
    "refused": PermissionDeniedError,
    "unavailable": SandboxUnavailableError,
    "timed_out": TimedOutError,
}


def from_daemon(error: Mapping[str, str]) -> HopdError:
    kind = NameTakenError if error.get("cause") == "name_taken" else _BY_CODE.get(error["code"], HopdError)
    return kind(error["message"], error["hint"], error.get("detail", ""))
