"""The fleet's errors as a page words them. Their hints are for a terminal, and their messages name flags."""

from hopd.core.errors import HopdError, OptionError, RefusedError, UsageError
from hopd.doors.web.replies import ForbiddenError, UnknownError
from hopd.settings import Address

_FIELDS = {
    "--repo": "the repository",
    "--copies": "the number of copies",
    "--max-cost": "the budget",
    "--check": "the check",
}
_NEXT_STEPS = {"usage": "correct it, and try again", "unavailable": "try again later", "timed_out": "try again"}


class FormError(UsageError):
    """Already in the page's words."""


class TooLateError(RefusedError):
    """Already in the page's words: what a button was for has changed since the page showed it."""


def for_a_page(error: HopdError, ssh: Address) -> HopdError:
    """A hint stays only if it is a whole command, which is then one that can be pasted."""
    if isinstance(error, OptionError) and error.option in _FIELDS:
        error.message = f"{_FIELDS[error.option]} {error.problem}"
    if error.next_command:
        error.hint = error.next_command.worded(ssh.ssh("cli"))
    elif not isinstance(error, FormError | TooLateError | UnknownError | ForbiddenError):
        error.hint = _NEXT_STEPS.get(error.code, "")
    return error
