"""Pages and errors over HTTP. Every value in a template is escaped, and its control characters are shown as text."""

import hashlib
import shlex
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlsplit

import jinja2
from markupsafe import Markup
from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, JSONResponse, Response

from box_guest.protocol import text
from box_guest.protocol.durations import format_duration
from hopd.api.vocabulary import iso_time
from hopd.core.errors import HopdError, RefusedError, UnavailableError, UsageError
from hopd.doors import narration, receipts
from hopd.doors.web.markdown import to_html
from hopd.fleet.fleet import DaemonInfo
from hopd.fleet.runs.failure_lines import without_colour
from hopd.settings import Address

STATIC = Path(__file__).parent / "static"
_TEMPLATES = Path(__file__).parent / "templates"
GUARDS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; frame-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    # With no referrer at all, a form's Origin would be "null".
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class NotAuthenticatedError(RefusedError):
    """The request has no good credential."""


class ForbiddenError(RefusedError):
    """The request has a good credential, but that is not enough: another site's page may have sent it."""


class BadGatewayError(UnavailableError):
    """A box's server gave no proper answer."""


class SandboxUnavailableError(UnavailableError):
    """The box cannot be woken or reached."""

    code = "sandbox_unavailable"


_STATUS_BY_TYPE = {NotAuthenticatedError: 401, ForbiddenError: 403, BadGatewayError: 502, SandboxUnavailableError: 409}
_STATUS_BY_CODE = {"usage": 400, "not_found": 404, "refused": 409, "unavailable": 503, "timed_out": 504}


def _shown(value: object) -> object:
    """Prepares each value that a template prints: control characters become text, and None becomes nothing."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return text.block(value)
    return "" if value is None else value


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_TEMPLATES),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    templates.filters |= {
        "iso": iso_time,
        "size": receipts.size_in_words,
        "uncoloured": without_colour,
        "cost": narration.cost,
        "duration": format_duration,
        "markdown": to_html,
        "quoted": shlex.quote,
        "ask_in_words": receipts.ask_in_words,
        "branch_in_words": receipts.branch_in_words,
        "how_it_was_checked": receipts.how_it_was_checked,
    }
    content = b"".join(path.read_bytes() for path in sorted(STATIC.iterdir()))
    templates.globals["release"] = hashlib.sha256(content).hexdigest()[:10]
    return templates


@cache
def parts(public_url: str, ssh: Address) -> Any:
    """Returns the macros of templates/parts, as the attributes of one object.

    A reverse proxy may serve the dashboard below a path. The macros get that path as `root`, and start links with it.
    """
    variables = {"root": urlsplit(public_url).path, "ssh": ssh}
    macros = {}
    for path in _TEMPLATES.glob("parts/*"):
        module = _templates().get_template(f"parts/{path.name}").make_module(variables)
        macros.update(vars(module))
    return SimpleNamespace(**macros)


def render(info: DaemonInfo, template: str, status: int = 200, /, **values: object) -> HTMLResponse:
    defaults = {
        "root": urlsplit(info.public_url).path,
        "ssh": info.ssh,
        "parts": parts(info.public_url, info.ssh),
        "user": None,
    }
    page = _templates().get_template(f"{template}.html").render({**defaults, **values})
    return HTMLResponse(page, status, GUARDS)


def status_of(error: HopdError) -> int:
    return _STATUS_BY_TYPE.get(type(error)) or _STATUS_BY_CODE.get(error.code, 500)


def json_error(error: HopdError) -> Response:
    challenge = {"WWW-Authenticate": "Bearer"} if isinstance(error, NotAuthenticatedError) else {}
    return JSONResponse({"error": error.as_json()}, status_of(error), GUARDS | challenge)


async def read_body(request: Request, limit: int, what: str) -> bytes:
    """Reads a body of at most `limit` bytes. `what` names it in the error for one that is larger."""
    body = bytearray()
    async for data in request.stream():
        body += data
        if len(body) > limit:
            raise UsageError(f"{what} is at most {limit >> 20} MiB", "send less")
    return bytes(body)


def wants_a_page(request: HTTPConnection) -> bool:
    return "text/html" in request.headers.get("accept", "")


def error_reply(
    info: DaemonInfo, request: HTTPConnection, error: HopdError, template: str, /, **values: object
) -> Response:
    """Returns the error as a page for a browser, and as JSON for any other client."""
    if not wants_a_page(request):
        return json_error(error)
    return render(info, template, status_of(error), error=error, **values)
