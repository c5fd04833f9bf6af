"""The ways in which a call to a forge fails. Each is a `ForgeError`, and also one of hopd's usual kinds of error."""

from hopd.api.forges import Trouble
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError


class ForgeError(HopdError):
    trouble: Trouble


class ForgeDownError(ForgeError, UnavailableError):
    """The forge could not be reached, or did not answer as a forge does. A write may have been made all the same."""

    trouble = Trouble.DOWN


class ForgeSlowError(ForgeError, UnavailableError):
    """The forge did not answer in time. A write may have been made all the same."""

    trouble = Trouble.SLOW


class RateLimitedError(ForgeError, UnavailableError):
    """The token has made too many requests. The client sends no more until `until`, which is a time of day."""

    trouble = Trouble.RATE_LIMITED

    def __init__(self, message: str, until: float) -> None:
        super().__init__(message, "wait until the limit lifts")
        self.until = until


class TokenRefusedError(ForgeError, RefusedError):
    """The forge does not accept the token for anything."""

    trouble = Trouble.TOKEN_REFUSED


class ForgeNotFoundError(ForgeError, NotFoundError):
    """There is no such thing, or the token may not see it. Forges do not say which."""

    trouble = Trouble.NOT_FOUND


class ForgeRefusedError(ForgeError, RefusedError):
    """The forge or one of hopd's own limits refused this one request, and would do so again."""

    trouble = Trouble.REFUSED

    def __init__(self, message: str, hint: str = "", *, status: int | None = None) -> None:
        super().__init__(message, hint)
        self.status = status
        """The HTTP status, or None if it was hopd that refused."""
