"""Errors with the statuses and codes from which E2B's SDKs choose their exceptions."""

from starlette.responses import JSONResponse, Response

from box_guest.protocol.streams import Message
from box_guest.protocol.text import well_formed
from hopd.core.errors import HopdError, RefusedError
from hopd.doors.web.replies import GUARDS, NotAuthenticatedError
from hopd.fleet.accounts.quotas import OverQuotaError, TooManyBoxesError

_STATUS_BY_CODE = {"usage": 400, "refused": 403, "not_found": 404, "unavailable": 503, "timed_out": 504}
RPC_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 502,
    "deadline_exceeded": 504,
    "no_space": 507,
}


class ConflictError(HopdError):
    """The sandbox is already in the state that was asked for."""


class UnsupportedError(RefusedError):
    """The request is for a part of E2B's API that hopd lacks."""


class EnvdError(Exception):
    """A failure of a call to a sandbox. Its code is one of RPC_STATUSES."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code

    def response(self) -> Response:
        return _response(RPC_STATUSES[self.code], str(self))


def check_result(result: Message) -> None:
    """Raises what the guest has reported, if anything."""
    error = result.get("error")
    if isinstance(error, dict):
        code = str(error.get("code"))
        message = well_formed(str(error.get("message"))[:2000])
        raise EnvdError(code if code in RPC_STATUSES else "internal", message)


_STATUS_BY_TYPE = {
    NotAuthenticatedError: 401,
    ConflictError: 409,
    TooManyBoxesError: 429,
    OverQuotaError: 429,
    UnsupportedError: 501,
}


def error_response(error: HopdError) -> Response:
    status = _STATUS_BY_TYPE.get(type(error)) or _STATUS_BY_CODE.get(error.code, 500)
    return _response(status, str(error))


def _response(status: int, message: str) -> Response:
    return JSONResponse({"code": status, "message": message}, status, GUARDS)
