"""Failures that a user can act on. Each has a message, a hint that names the next step, and a code."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from box_guest.text import nearest


class HopdError(Exception):
    code = "failed"
    exit_status = 1

    def __init__(self, message: str, hint: str = "", *, detail: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint
        self.detail = detail
        """Evidence that follows the one line, such as the end of a console."""

    def __str__(self) -> str:
        return f"{self.message} — {self.hint}" if self.hint else self.message

    def as_json(self) -> dict[str, str]:
        fields = {"code": self.code, "message": self.message, "hint": self.hint}
        return {**fields, "detail": self.detail} if self.detail else fields


class UsageError(HopdError):
    code = "usage"
    exit_status = 2


class NotFoundError(HopdError):
    code = "not_found"
    exit_status = 3


class RefusedError(HopdError):
    code = "refused"
    exit_status = 4


class UnavailableError(HopdError):
    code = "unavailable"
    exit_status = 75


class DiskFullError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the daemon's disk is full", "free some space on its host")


class TimedOutError(HopdError):
    code = "timed_out"
    exit_status = 124


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """A hint that offers the choice nearest to a mistyped word."""
    match = nearest(word, choices)
    return f"did you mean {match}?" if match else otherwise


@contextmanager
def host_faults(failed: str) -> Iterator[None]:
    """Tells a user of an error from the host's kernel, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise UnavailableError(
            f"{failed}: {error.strerror or error}", "check the daemon's host and its disk"
        ) from error


def internal_error() -> HopdError:
    """What a user is told of a bug. The caller logs the traceback."""
    return HopdError("hopd met an internal error", "try again; the daemon's log has the details")
