"""box-guest browse: a real Chromium, which a real box installs from a mirror of the test's own."""

import socket
import struct
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from hopd.egress.authority import Authority
from tests.support.daemon import daemon_at_work
from tests.support.debian_mirror import MIRROR
from tests.support.internet import PRIVATE, PUBLIC, Site, own_network, serving, with_hosts
from tests.support.web import fetch, login_headers

PAGES = {
    "index.html": "<title>Before</title><body style='height: 3000px'><script>alert('hi'); fetch('words.txt')"
    ".then(it => it.text()).then(text => { document.title = 'After'; document.body.innerText = text })</script>",
    "words.txt": "made by a script \x1b[2J",
    "moved.html": "<script>location = 'index.html'</script>",
    "endless.html": "<title>Endless</title><script>for (;;);</script>",
    "slow.html": "<p>some of it</p><img src='http://site.test:81/'>",
    "data.zip": "PK",
}


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("www")
    authority = Authority(folder / "authority.pem")
    for name, content in PAGES.items():
        (folder / name).write_text(content)
    assert (MIRROR / "Packages").exists(), "make test fetches it"
    (folder / "debian").symlink_to(MIRROR)
    (folder / "hosts").write_text(f"{PUBLIC} site.test other.test impostor.test\n127.0.0.1 localhost\n")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        stack.enter_context(serving(Site(80, folder)))
        stack.enter_context(serving(Site(443, folder, authority)))
        stack.enter_context(socket.create_server(("0.0.0.0", 81)))
        flags = ("--driver", "container", "--box-ca-file", folder / "authority.pem")
        daemon = stack.enter_context(daemon_at_work("http://127.0.0.1:1", *flags, command=with_hosts(folder / "hosts")))
        me = daemon.start().person("alice")
        source = "echo 'deb [trusted=yes] http://site.test/debian ./' | sudo tee /etc/apt/sources.list"
        me.ssh("web", f"sudo rm /etc/apt/sources.list.d/*; {source}").ok()
        closed = me.ssh("web", "box-guest browse site.test")
        me.cli("egress set web site.test,impostor.test").ok()
        yield SimpleNamespace(daemon=daemon, me=me, closed=closed, first=me.ssh("web", "box-guest browse site.test"))


def test_chromium_installs_itself_once_and_shows_what_scripts_made(world):
    assert world.closed.status == 1 and "egress must admit" in world.closed.err
    assert world.first.ok() == "After\nhttps://site.test/\n\nmade by a script \\x1b[2J\n"
    assert "installing Chromium" in world.first.err and "Fetched" in world.first.err
    headers = login_headers(world.daemon, world.me)

    def size_of_screenshot():
        (surface,) = world.me.json("surfaces")
        assert (surface["kind"], surface["box"]) == ("browser", "web")
        return struct.unpack_from("!II", fetch(f"{surface['url']}/content", headers=headers).content, 16)

    again = world.me.ssh("web", "box-guest browse http://site.test/moved.html")
    assert again.ok().startswith("After\nhttp://site.test/index.html\n") and "installing" not in again.err
    assert size_of_screenshot() == (1280, 800)
    world.me.ssh("web", "box-guest browse --full site.test").ok()
    assert size_of_screenshot()[1] >= 3000


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("javascript:alert", 2, "not a web address"),
        ("http://", 2, "not a web address"),
        ("other.test", 1, "may not reach other.test: not listed"),
        (f"http://{PRIVATE}", 1, "not a public address"),
        ("impostor.test", 1, "cert common name invalid"),
        ("localhost:3000", 1, "connection refused"),
        ("site.test/missing", 1, "HTTP status 404"),
        ("site.test/data.zip", 1, "is a download"),
        ("http://site.test:81 --timeout 2", 124, "did not finish loading within 2s"),
        ("http://site.test/slow.html --timeout 2", 124, "did not finish loading"),
        ("site.test/endless.html --timeout 2", 124, "did not finish loading"),
    ],
)
def test_a_page_that_cannot_be_shown_says_why(world, words, status, phrase):
    result = world.me.ssh("web", f"box-guest browse {words}")
    assert result.status == status and phrase in result.err.splitlines()[-1], result
