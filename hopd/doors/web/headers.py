"""Which headers pass between a browser and a box's server."""

import re
from urllib.parse import urlsplit

from hopd.doors.web.gate import TOKEN_HEADER, TRAFFIC_HEADER
from hopd.egress.http import HOP_BY_HOP, Headers
from hopd.fleet.accounts.api_tokens import E2B_PREFIX, PREFIX

_OUR_COOKIE = re.compile(rb"[\s=]*(__host-)?hopd-(login|app)\b", re.IGNORECASE)
_OUR_TOKEN = re.compile(rf"bearer\s+({PREFIX}|{E2B_PREFIX})".encode(), re.IGNORECASE)
_NOT_UP = HOP_BY_HOP | {
    TOKEN_HEADER.encode(),
    TRAFFIC_HEADER.encode(),
    b"host",
    b"expect",
    b"proxy-authorization",
    b"forwarded",
}
# These act on the whole domain, or outlast the app.
_NOT_DOWN = HOP_BY_HOP | {b"clear-site-data", b"strict-transport-security", b"alt-svc", b"origin-agent-cluster"}
# A reverse proxy takes these as orders, such as to serve one of its own files.
_FOR_A_PROXY = (b"x-accel-", b"x-sendfile", b"x-lighttpd-")
# The second keeps document.domain from joining it to another host.
_ADDED = [(b"content-security-policy", b"frame-ancestors 'self'"), (b"origin-agent-cluster", b"?1")]


def towards_box(headers: Headers, app_url: str) -> Headers:
    app = urlsplit(app_url.encode())
    passed = [(b"host", app.netloc), (b"x-forwarded-proto", app.scheme), (b"x-forwarded-host", app.netloc)]
    for name, value in headers:
        if name == b"cookie":
            if theirs := [pair.strip() for pair in value.split(b";") if not _OUR_COOKIE.match(pair)]:
                passed.append((name, b"; ".join(theirs)))
        elif name == b"referer" and not value.startswith(f"{app_url}/".encode()):
            continue
        elif not (name in _NOT_UP or name.startswith((b"x-forwarded-", b"sec-websocket-")) or _OUR_TOKEN.match(value)):
            passed.append((name, value))
    return passed


def as_from_localhost(headers: Headers, app_url: str, port: int) -> Headers:
    """For a development server that answers only under that name."""
    host = b"localhost:%d" % port
    own = {(b"host", urlsplit(app_url.encode()).netloc): host, (b"origin", app_url.encode()): b"http://" + host}
    return [(name, own.get((name, value), value)) for name, value in headers]


def away_from_localhost(headers: Headers, app_url: str, port: int) -> Headers:
    local = re.compile(rb"\Ahttps?://localhost:%d(?=[/?#]|\Z)" % port)
    return [(name, local.sub(app_url.encode(), value) if name == b"location" else value) for name, value in headers]


def towards_browser(headers: Headers) -> Headers:
    passed = []
    for name, value in headers:
        if name == b"set-cookie":
            if not _OUR_COOKIE.match(value):
                passed.append((name, re.sub(rb"(?i);\s*domain\s*=[^;]*", b"", value)))
        elif name not in _NOT_DOWN and not name.startswith(_FOR_A_PROXY):
            passed.append((name, value))
    return passed + _ADDED
