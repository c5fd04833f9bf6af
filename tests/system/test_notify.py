"""Webhooks. The daemon and all that it can dial are in a namespace of the test's own."""

import queue
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace

import pytest

from hopd.egress.authority import Authority
from tests.support import stand_in
from tests.support.daemon import daemon_at_work, finished
from tests.support.internet import PRIVATE, PUBLIC, Site, own_network, serving
from tests.support.waiting import PATIENCE
from tests.support.web import fetch, login_headers


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.posts.put(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.server.answering.wait(PATIENCE)
        self.send_response(self.server.statuses.pop(0) if self.server.statuses else 200)
        self.send_header("Location", f"http://{PRIVATE}/")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b'{"code": 42908, "error": "limit reached: daily message quota reached"}')

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hooks")
    authority = Authority(folder / "authority.pem")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        server = Site(443, folder)
        server.socket = authority.context(PUBLIC).wrap_socket(server.socket, server_side=True)
        server.RequestHandlerClass, server.posts, server.statuses = Hook, queue.Queue(), []
        server.answering, server.next = threading.Event(), lambda: server.posts.get(timeout=PATIENCE)
        server.answering.set()
        flags = ("--driver", "container", "--box-ca-file", folder / "authority.pem")
        server.daemon = stack.enter_context(daemon_at_work("http://127.0.0.1:1", *flags)).start()
        yield stack.enter_context(serving(server))


def subscriber(hook, name):
    person = hook.daemon.person(name)
    person.cli("notify set", f"https://me:pass@{PUBLIC}/private-topic?x=1").ok()
    return person


def test_a_question_is_posted_with_its_link_until_the_hook_takes_it(hook):
    person, daemon = subscriber(hook, "alice"), hook.daemon
    hook.statuses += [503]
    with person.start("asker", "box-guest ask $'Naïve\\r\\nClick: evil?'") as asker:
        refused, taken = hook.next(), hook.next()
        link = f"{daemon.url}/asks/{person.await_ask('evil')['id']}"
        assert refused.body == taken.body == f"asker needs you\nNaïve\nClick: evil?\n{link}"
        assert (taken.path, taken.headers["Authorization"]) == ("/private-topic?x=1", "Basic bWU6cGFzcw==")
        assert (taken.headers["Title"], taken.headers.get_all("Click")) == ("asker needs you", [link])
        headers = login_headers(daemon, person)
        assert "Naïve" in fetch(f"{link}?text=previewed", headers=headers).text
        assert fetch(f"{link}/answer", "POST", headers, data={"text": "fine"}).status_code == 303
        assert finished(asker).ok() == "fine\n"
    assert b"private-topic" not in daemon.stored_bytes()


def test_a_silent_hook_delays_no_run_and_a_restart_loses_no_notice(hook):
    person = subscriber(hook, "bob")
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    stand_in.install(person, stand_in.SUCCESS)
    hook.answering.clear()
    person.ssh("odd", "box-guest agent go").ok()
    assert hook.next().body.startswith("odd: done\nall good\n")
    person.cli("delegate --name checked --check false -- true").ok()
    assert person.cli("wait checked").status == 1
    hook.daemon.restart_in_place()
    hook.answering.set()
    assert [hook.next().headers["Title"] for _ in range(2)] == ["odd: done", "checked: failed"]


def test_a_hook_is_held_to_the_egress_guards(hook):
    person = subscriber(hook, "carol")
    for url in (f"http://{PRIVATE}/", "http://localhost/", "http://0x7f.1/"):
        person.cli("notify set", url).refused(4, "not a public address")
    for url in ("ntfy.sh/topic", "ftp://a/", "http://"):
        person.cli("notify set", url).refused(2, "not a web address")
    hook.statuses += [307]
    person.cli("notify test").refused(4, "answered 307")
    person.cli("notify test").ok()
    assert hook.next().body == hook.next().body
    person.cli("notify rm").ok()
    person.cli("notify show").refused(3, "no webhook")


def test_a_refusal_gives_its_reason_and_discord_is_asked_to_confirm(hook):
    person = hook.daemon.person("dana")
    person.cli("notify set --format discord", f"https://{PUBLIC}/api/webhooks/1/secret?thread_id=2").ok()
    hook.statuses += [429]
    person.cli("notify test").refused(75, "answered 429: limit reached: daily message quota reached")
    post = hook.next()
    assert post.path == "/api/webhooks/1/secret?thread_id=2&wait=true" and post.headers["User-Agent"].startswith(
        "hopd/"
    )
