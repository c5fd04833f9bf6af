"""A small internet of the tests' own, in a network namespace with no way out."""

import json
import shlex
import socketserver
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from tests.support.daemon import after_mounts, run
from tests.support.namespaces import enter_network, enter_new_network

PUBLIC, PRIVATE, OWN = "11.0.0.1", "10.9.0.1", "11.1.0.1"


@contextmanager
def own_network():
    """Moves this thread, and all that it starts, into the namespace."""
    with open("/proc/thread-self/ns/net") as before:
        enter_new_network()
        try:
            # A local route answers for an address without making it one of the host's own.
            routes = "".join(f"route add local {address} dev lo\n" for address in (PUBLIC, PRIVATE))
            run("ip", "-batch", "-", stdin=f"link set lo up\naddress add {OWN}/32 dev lo\n{routes}").ok()
            yield
        finally:
            enter_network(before)


@contextmanager
def serving(server):
    server.daemon_threads = True
    server.handle_error = lambda *_: None
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
    with server:
        yield server
        server.shutdown()


class Site(ThreadingHTTPServer):
    """Serves a folder, and notes each request. With `authority`, it speaks TLS under whatever name is asked for."""

    def __init__(self, port, folder, authority=None):
        super().__init__(("0.0.0.0", port), lambda *given: _Page(*given, directory=folder))
        self.requests = []
        self.to_hold = set()
        """The next request for each of these paths gets no answer, and is held until its client has gone."""
        if authority:
            context = authority.context("unnamed.test")
            context.sni_callback = lambda peer, name, _: setattr(peer, "context", authority.context(_certified(name)))
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)

    def server_bind(self):
        socketserver.TCPServer.server_bind(self)  # The usual one looks up the host's name.


def _certified(name):
    return "someone-else.test" if name in (None, "impostor.test") else name


class _Page(SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        if (path := self.path.partition("?")[0]) in self.server.to_hold:
            self.server.to_hold.remove(path)
            self.rfile.read()
        elif self.path.startswith("/private") and "Authorization" not in self.headers:
            self.send_response(401)
            self.send_header("WWW-Authenticate", "Basic")
            self.send_header("Content-Length", "0")
            self.end_headers()
        else:
            super().do_GET()

    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        body = json.dumps(size).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class Greeter(socketserver.StreamRequestHandler):
    """Not HTTP: it speaks first, and then echoes."""

    def handle(self):
        self.wfile.write(b"220 hello\n")
        for line in self.rfile:
            self.wfile.write(line)


def with_hosts(path):
    """A hopd command to which that file is /etc/hosts."""
    return after_mounts(f"mount --bind {shlex.quote(str(path))} /etc/hosts")
