"""Who a request is from, and whether one of hopd's own pages sent it."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.responses import Response

from hopd.core.errors import HopdError, NextCommand
from hopd.doors.web.replies import ForbiddenError, NotAuthenticatedError
from hopd.fleet.accounts.api_tokens import E2B_PREFIX, PREFIX
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.web_logins import COOKIE_LIFE
from hopd.fleet.fleet import Fleet

LOGIN_COOKIE, APP_COOKIE, NEXT_COOKIE = "hopd-login", "hopd-app", "hopd-next"
TOKEN_HEADER, TRAFFIC_HEADER = "x-hopd-token", "e2b-traffic-access-token"
_REVOCATION_PAUSE = 0.5


def _is_secure(fleet: Fleet) -> bool:
    return fleet.info.public_url.startswith("https:")


def _cookie_name(fleet: Fleet, name: str) -> str:
    """Returns the full name. With the __Host- prefix, a browser lets no other host of the domain set the cookie."""
    return f"__Host-{name}" if _is_secure(fleet) else name


def read_cookie(fleet: Fleet, request: HTTPConnection, name: str) -> str:
    """Returns the cookie, or "" if there are two of that name: one was planted, and there is no telling which."""
    pairs = (pair.strip().partition("=") for header in request.headers.getlist("cookie") for pair in header.split(";"))
    values = [value for key, _, value in pairs if key == _cookie_name(fleet, name)]
    return values[0] if len(values) == 1 else ""


def set_cookie(fleet: Fleet, response: Response, name: str, value: str, life: int = COOKIE_LIFE) -> None:
    """Sets the cookie, or removes it if the value is empty."""
    life = life if value else 0
    response.set_cookie(_cookie_name(fleet, name), value, life, secure=_is_secure(fleet), httponly=True, samesite="lax")


async def visitor(fleet: Fleet, request: HTTPConnection) -> Principal:
    if user := await fleet.auth.with_cookie(read_cookie(fleet, request, LOGIN_COOKIE)):
        return user
    raise NotAuthenticatedError("you are not logged in", NextCommand("get a link with:", "login"))


def read_token(request: HTTPConnection) -> str:
    scheme, _, value = request.headers.get("authorization", "").partition(" ")
    value = value.strip()
    is_a_token = scheme.lower() == "bearer" and value.startswith((PREFIX, E2B_PREFIX))
    return request.headers.get(TOKEN_HEADER, value if is_a_token else "")


async def token_holder(fleet: Fleet, request: HTTPConnection) -> Principal:
    if holder := await fleet.auth.with_token(read_token(request)):
        return holder
    raise bad_token()


def bad_token() -> NotAuthenticatedError:
    return NotAuthenticatedError(
        "the token is missing, revoked or not for this URL", NextCommand("make one with:", "token new NAME")
    )


def check_origin(request: HTTPConnection, own_url: str) -> None:
    """Refuses a request that no page of the dashboard sent. A surface's origin is "null", and an app has its own."""
    as_addressed = f"{urlsplit(own_url).scheme}://{request.headers.get('host')}"
    if request.headers.get("origin") not in (_origin_of(own_url), as_addressed):
        raise _from_another_page()


def check_origin_if_any(request: HTTPConnection, own_url: str) -> None:
    """Guards an endpoint that programs call. Only a browser sends an origin, and that must be the daemon's own.

    The Host header does not count here, since a page whose name has been rebound to this address would match it.
    """
    if request.headers.get("origin") not in (None, _origin_of(own_url)):
        raise _from_another_page()


def _origin_of(url: str) -> str:
    parts = urlsplit(url.lower())
    return f"{parts.scheme}://{parts.netloc.removesuffix(':443' if parts.scheme == 'https' else ':80')}"


def _from_another_page() -> ForbiddenError:
    return ForbiddenError("this request came from another page", "if it did not, correct the daemon's --public-url")


async def revoked(fleet: Fleet, who: Principal, check: Callable[[], Awaitable[object]]) -> None:
    """Returns once the check that admitted a request would no longer pass."""
    with suppress(HopdError):
        async for _ in fleet.auth.changes(who.user_id, _REVOCATION_PAUSE):
            await check()
