"""What the fake GitHub and the fake GitLab share: routes, pages, and a server on loopback."""

import json
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import httpx2

from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.dialer import Dialer
from hopd.forges.connecting import Connector
from tests.support.internet import serving


def route(method_and_path):
    """Marks a method as the answer to a request. It is called with the request, and the names in the path."""

    def mark(answer):
        answer.route = method_and_path
        answer.pattern = re.compile(re.sub(r"\{\w+\}", "([^/]+)", method_and_path))
        return answer

    return mark


def find_route(fake, request, prefix):
    """Returns the method that answers a request, and the values of the names in its path."""
    path = request.url.raw_path.decode().partition("?")[0].removeprefix(prefix)
    for answer in vars(type(fake)).values():
        if hasattr(answer, "route") and (match := answer.pattern.fullmatch(f"{request.method} {path}")):
            return answer, [unquote(value) for value in match.groups()]
    raise AssertionError(f"the fake has no route for {request.method} {path}")


def fields_of(request):
    return json.loads(request.content)


def page_of(request, items, usual_size):
    """Returns the items on the page that was asked for, and the headers that lead to the next."""
    size = min(100, int(request.url.params.get("per_page", usual_size)))
    page = int(request.url.params.get("page", 1))
    headers = {}
    if page * size < len(items):
        headers["Link"] = f'<{request.url.copy_set_param("page", page + 1)}>; rel="next"'
    return items[(page - 1) * size : page * size], headers


def loopback_connector():
    """Returns the daemon's own connector, as it is under --egress-allow-private 127.0.0.1."""
    return Connector.guarded(Dialer(PrivateAllowlist(["127.0.0.1"])))


@contextmanager
def on_loopback(answer):
    """Serves a function from an httpx request to a reply, and yields its URL. An error in it fails the test."""
    errors = []

    class Handler(BaseHTTPRequestHandler):
        def serve(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = f"http://{self.headers['Host']}{self.path}"
            try:
                reply = answer(httpx2.Request(self.command, url, headers=self.headers.items(), content=body))
            except Exception as error:
                errors.append(error)
                reply = httpx2.Response(500)
            self.send_response(reply.status_code)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.content)

        do_GET = do_POST = do_PUT = do_PATCH = serve

        def log_message(self, *_):
            pass

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}"
    if errors:
        raise errors[0]
