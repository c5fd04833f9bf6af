"""The fleet's errors as a page words them. Their hints are for a terminal, and their messages name flags."""

import re

from hopd.doors.web.replies import ForbiddenError, UnknownError
from hopd.errors import HopdError, RefusedError, UsageError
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
    message = re.sub(r"--[a-z-]+", lambda flag: _FIELDS.get(flag[0], flag[0]), error.message)
    if "ssh cli@HOST" in error.hint or isinstance(error, FormError | TooLateError | UnknownError | ForbiddenError):
        hint = error.hint.replace("ssh cli@HOST", ssh.ssh("cli"))
    else:
        hint = _NEXT_STEPS.get(error.code, "")
    error.message, error.hint = message, hint
    return error
