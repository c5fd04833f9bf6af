"""Failures that a user can act on. Each has a message, a hint that names the next step, and a code.

The message and the hint are for people. Code that needs to tell failures apart uses their classes and other fields.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from box_guest.protocol.text import nearest


@dataclass(frozen=True)
class NextCommand:
    """A next step that is one control command. Each door says how its own reader would run it."""

    lead: str
    """The words before the command, such as "set one with"."""
    command: str

    def worded(self, ssh: str = "ssh cli@HOST") -> str:
        return f"{self.lead} {ssh} {self.command}"


class HopdError(Exception):
    code = "failed"
    cause = ""
    """Tells apart failures that have the same code, where a program needs to."""
    exit_status = 1

    def __init__(self, message: str, hint: str | NextCommand = "", *, detail: str = "", field: str = "") -> None:
        self.message = message
        self.next_command = hint if isinstance(hint, NextCommand) else None
        self.hint = hint.worded() if isinstance(hint, NextCommand) else hint
        super().__init__(message, self.hint)
        self.detail = detail
        """Evidence that follows the one line, such as the end of a console."""
        self.field = field
        """The key of the request's field that is at fault, such as "max_cost", if one is."""

    def __str__(self) -> str:
        return f"{self.message} — {self.hint}" if self.hint else self.message

    def as_json(self) -> dict[str, str]:
        optional = {"field": self.field, "cause": self.cause, "detail": self.detail}
        present = {name: value for name, value in optional.items() if value}
        return {"code": self.code, "message": self.message, "hint": self.hint, **present}


class UsageError(HopdError):
    code = "usage"
    exit_status = 2


class OptionError(UsageError):
    """The value of one option is wrong. Each door calls that option by its own name for it."""

    def __init__(self, option: str, problem: str, hint: str) -> None:
        """`option` is as the command line spells it, and `problem` is the rest of the sentence."""
        super().__init__(f"{option} {problem}", hint, field=key_of(option))
        self.problem = problem

    def rename(self, name: str) -> None:
        """Words the message anew, with another name for the option."""
        self.message = f"{name} {self.problem}"


def key_of(option: str) -> str:
    """Returns the key of a request that an option of the command line sets: max_cost for --max-cost."""
    return option.removeprefix("--").replace("-", "_")


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Names the field of the request that an error in the block is about."""
    try:
        yield
    except HopdError as error:
        error.field = error.field or field
        raise


class NotFoundError(HopdError):
    code = "not_found"
    exit_status = 3


class RefusedError(HopdError):
    code = "refused"
    exit_status = 4


class NameTakenError(RefusedError):
    cause = "name_taken"


class NotPermittedError(RefusedError):
    """The caller's credential does not allow the action, whatever it is done to."""

    cause = "not_permitted"


class KeyReusedError(RefusedError):
    """An idempotency key came again, with another request."""

    cause = "key_reused"


class UnavailableError(HopdError):
    code = "unavailable"
    exit_status = 75


class DiskFullError(UnavailableError):
    def __init__(self) -> None:
        super().__init__("the daemon's disk is full", "free some space on its host, or use trash empty or rm --purge")


class TimedOutError(HopdError):
    code = "timed_out"
    exit_status = 124


def suggest(word: str, choices: Iterable[str], otherwise: str) -> str:
    """Returns a hint that offers the choice nearest to a mistyped word."""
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
    """Returns what a user is told of a bug. The caller logs the traceback."""
    return HopdError("hopd met an internal error", "try again; the daemon's log has the details")
