"""Debian's Chromium, and a plain HTTP client, as the dashboard's visitors."""

import os
import socket
from contextlib import contextmanager
from urllib.parse import urlsplit

import httpx2
import wsproto
from playwright.sync_api import expect, sync_playwright
from wsproto import events

from hopd.system.programs import find_program
from tests.support.waiting import PATIENCE

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 740}
# Made once, since loading the authorities takes ten times as long as a request.
_TRUST = httpx2.create_ssl_context()
# No name leads anywhere but loopback.
_FLAGS = (
    "--host-resolver-rules=MAP *.test 127.0.0.1, MAP *.localhost 127.0.0.1, MAP localhost 127.0.0.1, MAP * ~NOTFOUND, "
    "EXCLUDE 127.0.0.1",
    *("--no-proxy-server", "--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"),
)


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        with playwright.chromium.launch(executable_path=find_program("chromium"), args=_FLAGS) as browser:
            yield browser


@contextmanager
def logged_in(browser, person, **options):
    """A page at the fleet. Afterwards, checks that no script of the dashboard failed."""
    with browser.new_context(**{"viewport": DESKTOP} | options) as context:
        context.set_default_timeout(PATIENCE * 1000)
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: "/static/" in (error.stack or "") and faults.append(error))
        page.goto(person.json("login")["url"])
        page.get_by_role("button", name="Log in").press("Enter")
        page.get_by_role("heading", name="Fleet").wait_for()
        yield page
        assert not faults


def fetch(url, method="GET", headers=None, **options):
    """From loopback, whatever the URL's host is."""
    parts = urlsplit(url)
    address = parts._replace(netloc=f"127.0.0.1:{parts.port}").geturl()
    headers = {"Host": parts.netloc, **(headers or {})}
    return httpx2.request(method, address, headers=headers, verify=_TRUST, trust_env=False, timeout=PATIENCE, **options)


def login_headers(daemon, person):
    """What one of the dashboard's own pages sends."""
    reply = fetch(person.json("login")["url"], "POST", {"Origin": daemon.url})
    return {"Origin": daemon.url, "Cookie": reply.headers["set-cookie"].partition(";")[0]}


def first_live_message(daemon, path, headers):
    """What a page's WebSocket sends first, or None if it is refused or closed."""
    peer, text = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), ""
    with socket.create_connection(("127.0.0.1", daemon.http_port), PATIENCE) as connection:
        request = events.Request(f"localhost:{daemon.http_port}", path, extra_headers=list(headers.items()))
        connection.sendall(peer.send(request))
        while data := connection.recv(65536):
            peer.receive_data(data)
            for event in list(peer.events()):
                if isinstance(event, events.TextMessage):
                    text += event.data
                    if event.message_finished:
                        return text
                elif not isinstance(event, events.AcceptConnection):
                    return None
                elif peer.state is wsproto.ConnectionState.OPEN:
                    connection.sendall(peer.send(events.TextMessage("")))
    return None


def hostile_surface(daemon, answer):
    """It sends the names of its tries that worked. `answer` is the URL at which an open question is answered."""
    return f"""<form id=f method=post action="{answer}"><input name=option value=0></form><script>
    const tries = {{
      cookie: () => document.cookie,
      storage: () => indexedDB.open("any"),
      parent: () => parent.document.title,
      read: () => fetch("{daemon.url}/", {{credentials: "include"}}),
      answer: () => fetch(f.action, {{method: "POST", mode: "no-cors", credentials: "include", body: "option=0"}}),
      socket: () => new Promise((onopen, onerror) =>
        Object.assign(new WebSocket("ws://localhost:{daemon.http_port}/"), {{onopen, onerror}})),
      image: () => new Promise((onload, onerror) =>
        Object.assign(new Image(), {{onload, onerror, src: "{daemon.url}/static/icon.svg"}})),
      popup: () => open("{daemon.url}/").closed,
      top: () => top.location = "{daemon.url}/surfaces",
      harmless: () => 1,
    }};
    Promise.allSettled(Object.entries(tries).map(async ([name, act]) => (await act(), name))).then((all) => {{
      f.onsubmit = (event) => {{
        Object.defineProperty(event, "defaultPrevented", {{value: true}}); // So hopd's own script lets it be sent.
      }};
      try {{ f.requestSubmit(); }} catch {{}} // Firefox throws where Chromium only refuses.
      hopbox.send(all.flatMap((it) => it.value ?? []));
    }});
    </script>"""


CUT_OFF = """() => [...document.querySelectorAll("h1, h2, .name, .file summary code, .button, button")]
    .filter((it) => it.checkVisibility() && it.clientWidth && it.scrollWidth > it.clientWidth + 1)
    .map((it) => it.textContent)"""


def look(page, name):
    """At both widths and with large text, nothing that names something is cut off, and nothing scrolls sideways."""
    for size, theme, text in ((DESKTOP, "light", 100), (PHONE, "light", 200), (PHONE, "dark", 100)):
        page.set_viewport_size(size)
        page.emulate_media(color_scheme=theme)
        page.evaluate("size => document.documentElement.style.fontSize = size", f"{text}%")
        if folder := os.environ.get("HOPD_SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{size['width']}-{text}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], (name, size, text)
        assert page.evaluate(CUT_OFF) == [], (name, size, text)


def tap(page, name, role="button"):
    page.get_by_role(role, name=name, exact=True).first.tap()
