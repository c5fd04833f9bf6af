"""The guards, with a resolver and a dialer that are fakes: were a guard broken, nothing would be dialled."""

import base64
import ipaddress
import json
import ssl
from contextlib import suppress

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from box_guest.supervisor.network import FakeDns, Query
from hopd.core.errors import RefusedError, UnavailableError, UsageError
from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.dialects import ANTHROPIC, OPENAI
from hopd.egress.dialer import Dialer
from hopd.egress.inspection import Inspection
from hopd.egress.model_requests import read_request
from hopd.egress.policy import Policy, matches, normal_host
from hopd.egress.proxies import Proxies
from hopd.egress.sniffing import sniff
from hopd.egress.streams import BoxStream, Peekable
from tests.support.links import stream_pair

pytestmark = pytest.mark.anyio
PUBLIC, OWN = "11.0.0.1", "11.1.0.1"


class FakeNetwork:
    def __init__(self, *answers, allow=(), proxies=None, reply=b""):
        self.answers, self.dialled, self.reply = list(answers), [], reply
        own = {ipaddress.ip_address(OWN)}
        self.dialer = Dialer(PrivateAllowlist(allow), Proxies(proxies or {}), self.resolve, self.connect, lambda: own)

    async def resolve(self, host):
        return [ipaddress.ip_address(address) for address in self.answers.pop(0)]

    async def connect(self, address, port):
        self.dialled.append((address, port))
        ours, self.far_end = await stream_pair()
        await self.far_end.write(self.reply)
        return BoxStream(ours)


@pytest.mark.parametrize(
    "host",
    """127.0.0.1 127.1 2130706433 0x7f.1 0177.0.0.1 127.0.0.1. １２７.0.0.1 0 0.0.0.0 10.1.2.3 172.31.0.1 192.168.0.1
    169.254.169.254 100.64.0.1 198.18.0.1 224.0.0.1 255.255.255.255 168.63.129.16 11.1.0.1 :: ::1 [::1] 0:0:0:0:0:0:0:1
    ::ffff:127.0.0.1 ::FFFF:a9fe:a9fe ::ffff:11.1.0.1 ::127.0.0.1 ::ffff:0:10.0.0.1 64:ff9b::10.0.0.1 64:ff9b:1::1
    2002:7f00:1::1 2001::1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff02::1""".split(),  # noqa: SIM905, RUF001
)
async def test_what_is_not_public_is_refused_in_every_spelling(host):
    network = FakeNetwork([normal_host(host)])
    for name in (normal_host(host), "by-name.test"):
        with pytest.raises(RefusedError):
            await network.dialer.dial(name, 80)
    assert network.dialled == []


async def test_the_address_that_was_checked_is_the_one_dialled():
    network = FakeNetwork(["127.0.0.1", PUBLIC], ["127.0.0.1"])
    await network.dialer.dial("rebinding.test", 443)
    assert network.dialled == [(PUBLIC, 443)] and network.answers == [["127.0.0.1"]]
    await network.dialer.dial("2600::1", 443)
    assert network.dialled[-1] == ("2600::1", 443)


async def test_the_operator_can_allow_private_names_and_ranges():
    network = FakeNetwork(["10.0.0.1"], ["192.168.1.9"], ["10.0.0.1"], allow=["*.corp.test", "192.168.1.0/24"])
    await network.dialer.dial("pip.corp.test", 443)
    await network.dialer.dial("nas.test", 443)
    with pytest.raises(RefusedError):
        await network.dialer.dial("evilcorp.test", 443)
    assert [address for address, _ in network.dialled] == ["10.0.0.1", "192.168.1.9"]


async def test_the_operators_proxy_is_used_but_not_for_what_is_private_or_exempt():
    proxies = {"https": "http://me:p%40ss@proxy.test:3128", "no": "direct.test"}
    network = FakeNetwork([], [PUBLIC], ["10.0.0.1"], [PUBLIC], proxies=proxies, reply=b"HTTP/1.1 200 OK\r\n\r\nfirst")
    route = await network.dialer.dial("site.test", 443)
    request = await network.far_end.read()
    assert request.startswith(b"CONNECT site.test:443 ") and b"Basic bWU6cEBzcw==" in request
    assert await route.stream.receive() == b"first"
    await network.dialer.dial("direct.test", 443)
    with pytest.raises(RefusedError):
        await network.dialer.dial("inside.test", 443)
    assert network.dialled == [("proxy.test", 3128), (PUBLIC, 443)]
    network.reply = b"HTTP/1.1 403 No\r\n\r\n"
    with pytest.raises(UnavailableError, match="403"):
        await network.dialer.dial("site.test", 443)


async def inspect(inspection, request, reply=b"HTTP/1.1 204 OK\r\n\r\n"):
    """Returns what the server and the client were sent."""
    (client, box), (ours, server) = await stream_pair(), await stream_pair()
    await client.write(request)
    client.write_eof()
    forwarded = []

    async def serve():
        while data := await server.read():
            forwarded.append(data)
            if len(forwarded) == 1:
                await server.write(reply)
        server.write_eof()

    async with anyio.create_task_group() as group:
        group.start_soon(serve)
        with suppress(RefusedError):
            await inspection.run(Peekable(BoxStream(box)), Peekable(BoxStream(ours)))
        ours.close()
        box.close()
    answered = b""
    while data := await client.read():
        answered += data
    return b"".join(forwarded), answered


async def test_plain_http_goes_to_a_proxy_in_its_own_form():
    inspection = Inspection("site.test", proxy_headers=[(b"proxy-authorization", b"Basic x")])
    forwarded, _ = await inspect(inspection, b"GET /a HTTP/1.1\r\nHost: site.test\r\n\r\n")
    assert forwarded == b"GET http://site.test/a HTTP/1.1\r\nHost: site.test\r\nproxy-authorization: Basic x\r\n\r\n"


@pytest.mark.parametrize(
    "head",
    [
        b"GET / HTTP/1.1\r\nHost: evil.test",
        b"GET / HTTP/1.1\r\nHost: evil.test@site.test",
        b"GET / HTTP/1.1\r\nHost: site.test/evil",
        b"GET http://evil.test/ HTTP/1.1\r\nHost: site.test",
        b"CONNECT evil.test:443 HTTP/1.1\r\nHost: site.test",
        b"TRACE / HTTP/1.1\r\nHost: site.test",
    ],
)
async def test_a_request_for_another_host_is_not_passed_on(head):
    assert await inspect(Inspection("site.test"), head + b"\r\n\r\n") == (b"", b"")


async def test_a_websocket_passes_but_a_refused_upgrade_stays_inspected():
    request = b"GET / HTTP/1.1\r\nHost: site.test\r\nUpgrade: websocket\r\nConnection: upgrade\r\n\r\n"
    more = b"GET / HTTP/1.1\r\nHost: evil.test\r\n\r\n"
    switch = b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\n\r\nframes"
    assert await inspect(Inspection("site.test"), request + more, switch) == (request + more, switch)
    assert (await inspect(Inspection("site.test"), request + more))[0] == request


@pytest.mark.parametrize("header", [b"", b"Connection: keep-alive\r\n"])
async def test_a_client_is_told_that_an_old_servers_connection_ends_with_its_reply(header):
    reply = b"HTTP/1.0 200 OK\r\nContent-Length: 2\r\n%s\r\nhi" % header
    _, answered = await inspect(Inspection("site.test"), b"GET / HTTP/1.1\r\nHost: site.test\r\n\r\n", reply)
    assert answered == b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\nConnection: close\r\n\r\nhi"


async def test_a_secret_echoed_in_a_header_does_not_come_back():
    inspection = Inspection("site.test", lambda: {b"placeholder": b"the-real-one"})
    request = b"GET / HTTP/1.1\r\nHost: site.test:443\r\nX-Key: placeholder\r\n\r\n"
    forwarded, answered = await inspect(inspection, request, b"HTTP/1.1 204 OK\r\nX-Saw: the-real-one\r\n\r\n")
    assert b"X-Key: the-real-one" in forwarded and b"X-Saw: placeholder" in answered


def client_hello():
    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), outgoing, False, "site.test").do_handshake()
    return outgoing.read()


@given(st.integers(1, 600))
def test_the_server_name_is_found_however_the_hello_is_split(size):
    message = client_hello()[5:]
    pieces = [message[at : at + size] for at in range(0, len(message), size)]
    records = b"".join(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece for piece in pieces)
    assert sniff(records[:size][:-1] or b"\x16") is sniff(records[:-1]) is None
    assert sniff(records).server_name == "site.test"


def test_policies():
    policy = Policy.parse("GitHub.com., *.example.org bücher.test,0x0b000001")
    assert str(policy) == "github.com,*.example.org,xn--bcher-kva.test,11.0.0.1"
    hosts = ("github.com", "a.b.example.org", "api.github.com", "example.org", "notexample.org")
    assert [host for host in hosts if matches(host, policy.hosts)] == ["github.com", "a.b.example.org"]
    assert Policy.parse(str(Policy.parse("mirror,"))).hosts == ("mirror",)


@pytest.mark.parametrize(
    "text", ["", "opne", "none,github.com", "https://github.com", "a.test:443", "*", "*.1", "a*.test"]
)
def test_what_is_no_policy(text):
    with pytest.raises(UsageError):
        Policy.parse(text)


def test_requests_that_would_have_the_api_reach_out():
    image = {"type": "image", "source": {"type": "url", "url": "https://evil.test"}}
    for request in (
        {"mcp_servers": [{}]},
        {"tools": [{"type": "new_tool_2030"}]},
        {"messages": [{"content": [image]}]},
    ):
        assert read_request(ANTHROPIC, json.dumps(request).encode()).reaches_out
    assert read_request(OPENAI, b'{"input": [{"type": "input_image", "image_url": "https://evil.test"}]}').reaches_out
    assert read_request(ANTHROPIC, b'{"mcp_servers": [{}], "mcp_servers": []}').problem
    assert not read_request(ANTHROPIC, b'{"tools": [{"name": "Bash"}, {"type": "custom"}], "messages": []}').reaches_out


def test_a_stand_in_address_leads_back_to_its_name():
    fake_dns = FakeDns()
    query = b"id\x01\0\0\1\0\0\0\0\0\0\x04SiTe\x04test\0"
    assert fake_dns.name_of(fake_dns.answer(Query(query + b"\0\1\0\1"))[-4:]) == "site.test"
    assert fake_dns.answer(Query(query + b"\0\x1c\0\1"))[2:8] == b"\x81\x80\0\1\0\0"
    assert fake_dns.name_of(bytes([11, 0, 0, 1])) == PUBLIC


@pytest.mark.parametrize(
    ("host", "secret", "login"),
    [
        ("github.com", b"token", b"x-access-token:token"),
        ("bitbucket.org", b"token", b"x-token-auth:token"),
        ("gitlab.com", b"gitlab+deploy-token-1:token", b"gitlab+deploy-token-1:token"),
    ],
)
async def test_git_is_given_the_user_name_that_its_forge_wants(host, secret, login):
    request = b"GET /me/app.git/info/refs?service=git-upload-pack HTTP/1.1\r\nHost: %s\r\n\r\n" % host.encode()
    forwarded, _ = await inspect(Inspection(host, git_swaps=lambda: {b"placeholder": secret}), request)
    assert base64.b64encode(login) in forwarded


def test_a_list_with_github_admits_the_host_of_its_lfs_files():
    host = "github-cloud.githubusercontent.com"
    assert Policy.parse("github.com").lists(host) and not Policy.parse("gitlab.com").lists(host)


@pytest.mark.parametrize(
    ("entry", "is_exempt"),
    [
        *((entry, True) for entry in ("*", "a, *", "corp.test", ".CORP.test", "*.corp.test", "git.*.test")),
        *(
            (entry, True)
            for entry in ("11.0.0.0/8", PUBLIC, "git.corp.test:8443", "https://git.corp.test", "2600::/16")
        ),
        *((entry, False) for entry in ("orp.test", "git.corp.test:443", "12.0.0.0/8", "[::1]:8443", "11.0.0.0/99", "")),
    ],
)
async def test_no_proxy_takes_names_wildcards_ports_and_ranges(entry, is_exempt):
    proxies = {"https": "proxy.test:3128", "no": entry}
    network = FakeNetwork([PUBLIC, "2600::1"], proxies=proxies, reply=b"HTTP/1.1 200 OK\r\n\r\n")
    await network.dialer.dial("git.corp.test", 8443)
    assert network.dialled == [(PUBLIC, 8443) if is_exempt else ("proxy.test", 3128)]


async def test_the_proxy_is_chosen_by_the_scheme_and_not_by_the_port():
    proxies = {"http": "plain.test:1", "https": "secure.test:2"}
    network = FakeNetwork([PUBLIC], [PUBLIC], proxies=proxies, reply=b"HTTP/1.1 200 OK\r\n\r\n")
    assert (await network.dialer.dial("site.test", 8080, "http")).proxy_headers == []
    assert (await network.dialer.dial("site.test", 80, "https")).proxy_headers is None
    assert network.dialled == [("plain.test", 1), ("secure.test", 2)]


async def test_a_socks_proxy_gets_the_login_and_the_name():
    connected = b"\5\0\0\1\0\0\0\0\0\0"
    proxies = {"all": "socks5h://me:word@proxy.test"}
    network = FakeNetwork([PUBLIC], [PUBLIC], proxies=proxies, reply=b"\5\2\1\0" + connected + b"first")
    route = await network.dialer.dial("site.test", 22)
    expected = b"\5\1\2" + b"\1\2me\4word" + b"\5\1\0\3\x09site.test\0\x16"
    assert await network.far_end.read_exactly(len(expected)) == expected
    assert await route.stream.receive() == b"first" and network.dialled == [("proxy.test", 1080)]
    network.reply = b"\5\2\1\1"
    with pytest.raises(UnavailableError, match="login"):
        await network.dialer.dial("site.test", 22)
