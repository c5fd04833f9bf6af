"""Rewords the fleet's errors for a page. As raised, they name flags, and their commands lack the daemon's address."""

from hopd.core.errors import HopdError, OptionError, RefusedError, UsageError
from hopd.settings import Address

_FIELDS = {
    "repo": "the repository",
    "copies": "the number of copies",
    "max_cost": "the budget",
    "check": "the check",
}
_NEXT_STEPS = {"usage": "correct it, and try again", "unavailable": "try again later", "timed_out": "try again"}


class FormError(UsageError):
    """A form was filled in wrongly. The error is already worded for a page."""


class TooLateError(RefusedError):
    """What a button was for has changed since the page showed it. The error is already worded for a page."""


def for_a_page(error: HopdError, ssh: Address) -> HopdError:
    """Rewords the error in place, and returns it.

    A flag's name becomes that of the form's field. A hint that is a whole command is written so that it can be pasted.
    """
    if isinstance(error, OptionError) and error.field in _FIELDS:
        error.rename(_FIELDS[error.field])
    if error.next_command:
        error.hint = error.next_command.worded(ssh.ssh("cli"))
    error.hint = error.hint or _NEXT_STEPS.get(error.code, "")
    return error
