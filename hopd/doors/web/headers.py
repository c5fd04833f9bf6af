"""Which headers pass between a browser and a box's server."""

import re
from collections.abc import Mapping
from urllib.parse import urlsplit

from hopd.doors.web.gate import TOKEN_HEADER, TRAFFIC_HEADER
from hopd.egress.http import HOP_BY_HOP, Headers
from hopd.fleet.accounts.api_tokens import E2B_PREFIX, PREFIX

_HOPD_COOKIE = re.compile(rb"[\s=]*(__host-)?hopd-(login|app)\b", re.IGNORECASE)
_HOPD_TOKEN = re.compile(rf"bearer\s+({PREFIX}|{E2B_PREFIX})".encode(), re.IGNORECASE)
_COOKIE_DOMAIN = re.compile(rb"(?i);\s*domain\s*=[^;]*")
_LOOPBACK = re.compile(
    rb"(?i)\A(?:https?:)?//(?:localhost|127\.0\.0\.1|0\.0\.0\.0|\[::1?\])(?::(\d{1,5}))?(?=[/?#]|\Z)"
)
_NOT_TO_BOX = HOP_BY_HOP | {
    TOKEN_HEADER.encode(),
    TRAFFIC_HEADER.encode(),
    b"host",
    b"expect",
    b"proxy-authorization",
    b"forwarded",
}
_PREFIXES_NOT_TO_BOX = (b"x-forwarded-", b"sec-websocket-")
# These headers act on the whole domain, or outlast the app.
_NOT_TO_BROWSER = HOP_BY_HOP | {b"clear-site-data", b"strict-transport-security", b"alt-svc", b"origin-agent-cluster"}
# A reverse proxy takes these as orders, such as to serve one of its own files.
_FOR_A_PROXY = (b"x-accel-", b"x-sendfile", b"x-lighttpd-")
# These are added to each reply. Origin-Agent-Cluster keeps document.domain from joining the app to another host.
_ADDED = [(b"content-security-policy", b"frame-ancestors 'self'"), (b"origin-agent-cluster", b"?1")]


def towards_box(headers: Headers, app_url: str) -> Headers:
    """Returns a request's headers as the box's server gets them: with Host first, and none of hopd's credentials."""
    app = urlsplit(app_url.encode())
    passed = [(b"host", app.netloc), (b"x-forwarded-proto", app.scheme), (b"x-forwarded-host", app.netloc)]
    for name, value in headers:
        if name == b"cookie":
            app_cookies = [pair.strip() for pair in value.split(b";") if not _HOPD_COOKIE.match(pair)]
            if app_cookies:
                passed.append((name, b"; ".join(app_cookies)))
        elif name == b"referer" and not value.startswith(f"{app_url}/".encode()):
            continue
        elif not (name in _NOT_TO_BOX or name.startswith(_PREFIXES_NOT_TO_BOX) or _HOPD_TOKEN.match(value)):
            passed.append((name, value))
    return passed


def as_from_localhost(headers: Headers, app_url: str, port: int) -> Headers:
    """Rewrites the app's own Host and Origin to localhost, for a development server that answers only to that name."""
    host = b"localhost:%d" % port
    replacements = {
        (b"host", urlsplit(app_url.encode()).netloc): host,
        (b"origin", app_url.encode()): b"http://" + host,
    }
    return [(name, replacements.get((name, value), value)) for name, value in headers]


def away_from_localhost(headers: Headers, urls: Mapping[int, str]) -> Headers:
    """Rewrites a redirect to a port of the box's loopback so that it leads to that port's URL, if it has one."""

    def to_its_url(local: re.Match[bytes]) -> bytes:
        url = urls.get(int(local[1] or 80))
        return url.encode() if url else local[0]

    return [(name, _LOOPBACK.sub(to_its_url, value) if name == b"location" else value) for name, value in headers]


def towards_browser(headers: Headers) -> Headers:
    """Returns a reply's headers as the browser gets them. An app sets cookies only for its own host, and not hopd's."""
    passed = []
    for name, value in headers:
        if name == b"set-cookie":
            if not _HOPD_COOKIE.match(value):
                passed.append((name, _COOKIE_DOMAIN.sub(b"", value)))
        elif name not in _NOT_TO_BROWSER and not name.startswith(_FOR_A_PROXY):
            passed.append((name, value))
    return passed + _ADDED
