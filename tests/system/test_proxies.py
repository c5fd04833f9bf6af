"""The operator's proxies, for the gateway and for a box. Each proxy here leads only to the scripted model."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest

from tests.support.internet import PUBLIC, own_network
from tests.support.model_api import ModelApi, say


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class Proxy(socketserver.BaseRequestHandler):
    """Speaks SOCKS5 or HTTP, and notes what it was asked for."""

    def handle(self):
        client = self.request
        first = client.recv(65536)
        with socket.create_connection(self.server.leads_to) as server:
            if first.startswith(b"\5"):
                client.sendall(b"\5\0")
                self.server.asked.append(f"SOCKS {int.from_bytes(client.recv(1024)[-2:])}")
                client.sendall(b"\5\0\0\1" + bytes(6))
            else:
                self.server.asked.append(first.partition(b" HTTP/")[0].decode())
                if first.startswith(b"CONNECT"):
                    client.sendall(b"HTTP/1.1 502 No\r\n\r\n")
                    return
                server.sendall(first)
            threading.Thread(target=copy, args=(client, server), daemon=True).start()
            copy(server, client)


@contextmanager
def proxy_to(api):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Proxy) as proxy:
        proxy.daemon_threads, proxy.leads_to, proxy.asked = True, api.server_address, []
        proxy.address = f"127.0.0.1:{proxy.server_address[1]}"
        threading.Thread(target=proxy.serve_forever, args=(0.05,), daemon=True).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture(scope="module")
def api():
    with own_network(), ModelApi() as server:
        yield server


def start_with(own_daemon, **variables):
    daemon = own_daemon("--driver", "container", "--egress", "open")
    daemon.env = {name: value for name, value in daemon.env.items() if not name.lower().endswith("_proxy")} | variables
    return daemon.start().person("alice")


def test_a_socks_proxy_carries_the_gateway_and_the_box(own_daemon, api):
    with proxy_to(api) as proxy:
        me = start_with(own_daemon, ALL_PROXY=f"socks5://{proxy.address}")
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        assert "through" in me.ssh("box:claude", "box-guest agent", api.script(say("through"))).ok()
        assert "no script" in me.ssh("box", f"curl -s http://{PUBLIC}:8080/").ok()
    assert set(proxy.asked) == {f"SOCKS {api.server_port}", "SOCKS 8080"}


def test_a_boxs_proxy_is_chosen_by_what_it_speaks(own_daemon, api):
    with proxy_to(api) as plain, proxy_to(api) as secure:
        me = start_with(own_daemon, HTTP_PROXY=plain.address, HTTPS_PROXY=secure.address)
        assert "no script" in me.ssh("box", f"curl -s http://{PUBLIC}:8080/; curl -s https://{PUBLIC}:80/").out
    assert (plain.asked, secure.asked) == ([f"GET http://{PUBLIC}:8080/"], [f"CONNECT {PUBLIC}:80"])
