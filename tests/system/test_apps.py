"""Exposed ports."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.daemon import run
from tests.support.web import chromium, fetch, logged_in, login_headers

SERVER = (Path(__file__).parents[1] / "support/app_server.py").read_text()
ECHO = """() => new Promise((resolve, onerror) => {
    const socket = new WebSocket(location.origin.replace("http", "ws") + "/live?a=1", ["chat"]), heard = [];
    socket.onerror = onerror;
    socket.onopen = () => { socket.send("héllo"); socket.send(new Uint8Array([1, 2, 3])); };
    socket.onmessage = ({data}) => heard.push(data.size ?? data) == 2 && resolve([socket.protocol, ...heard]);
})"""
ATTEMPTS = """async (urls) => {
    const tries = urls.flatMap((url) => [
        fetch(url, {credentials: "include"}).then(() => `read ${url}`),
        new Promise((done, onerror) => Object.assign(new WebSocket(url.replace("http", "ws"), ["chat"]),
            {onopen: () => done(`socket ${url}`), onerror})),
    ]);
    return (await Promise.allSettled(tries)).flatMap((it) => it.value ?? []);
}"""
POST_A_FORM = """action => {
    document.body.innerHTML = `<form method=post action="${action}"><input name=option value=0></form>`;
    document.forms[0].submit();
}"""


def serve(person, box, port=8000):
    command = f"cat > app.py; (setsid python3 app.py {port} 2>/dev/null &) | head -1"
    assert person.ssh(box, command, stdin=SERVER).ok() == "listening\n"
    return person.json("expose", box, port)["url"]


def bearer(person, command="token new any"):
    return {"Authorization": f"Bearer {person.json(command)['token']}"}


def test_a_token_opens_an_app_and_never_reaches_it(newcomer, alice, daemon):
    assert "port 8000 is at http://my-app-8000-" in newcomer.cli("new my_app --port 8000").err
    url, token = serve(newcomer, "my_app"), bearer(newcomer)
    assert newcomer.json("show my_app")["ports"] == {"8000": url}
    cookies = {"Cookie": f"a=1; {login_headers(daemon, newcomer)['Cookie']}; hopd-app=x; b=2"}
    reply = fetch(f"{url}/echo/a%2Fb?c=d", "POST", token | cookies, content=bytes(5_000_000))
    seen = reply.json()
    assert (seen["path"], seen["size"]) == ("/echo/a%2Fb?c=d", 5_000_000)
    assert "a=1; b=2" in seen["headers"] and "hopd" not in seen["headers"].lower()
    assert reply.headers.get_list("set-cookie") == ["own=1; Path=/"]
    assert not {"clear-site-data", "x-accel-redirect"} & set(reply.headers)
    own = {"X-Hopd-Token": token["Authorization"].split()[1], "Authorization": "Bearer the-apps-own"}
    assert "Bearer the-apps-own" in (headers := fetch(f"{url}/echo", headers=own).json()["headers"])
    assert "hopd" not in headers.lower()

    newcomer.cli("new other").ok()
    credentials = ({}, cookies, bearer(alice), bearer(newcomer, "attach other"), bearer(newcomer, "attach my_app"))
    assert [fetch(url, headers=it).status_code for it in credentials] == [401, 401, 404, 404, 200]
    assert fetch(url, headers=token | {"Service-Worker": "script"}).status_code == 403
    assert fetch(f"{url}/garbage", headers=token).status_code == 502
    assert "nothing in my_app listens" in fetch(newcomer.json("expose my_app 9")["url"], headers=token).text
    newcomer.cli("unexpose my_app 8000").ok()
    assert fetch(url, headers=token).status_code == 404
    newcomer.cli("expose my_app 70000").refused(2, "not a port")
    newcomer.cli("expose my_app 7411").refused(4, "the model")
    newcomer.cli("new never --port 0").refused(2, "not a port")
    assert newcomer.box("never") is None


def test_a_request_wakes_a_vm(own_daemon):
    person = own_daemon("--driver", "vm").start().person("alice")
    url = serve(person, "app")
    person.cli("suspend app").ok()
    assert fetch(url).status_code == 401 and person.box("app")["state"] == "suspended"
    assert fetch(f"{url}/app.py", headers=bearer(person)).text == SERVER
    person.cli("suspend app").ok()
    with chromium() as browser, logged_in(browser, person) as page:
        assert page.goto(f"{url}/echo").status == 200


@pytest.mark.parametrize("secure", [False, True], ids=["localhost", "one-domain-with-tls"])
def test_a_login_opens_an_app_and_the_app_gets_nothing_else(own_daemon, tmp_path, secure):
    daemon = own_daemon("--driver", "container").start()
    home = daemon.url
    if secure:
        files = ("-keyout", tmp_path / "key", "-out", tmp_path / "cert")
        run("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=hopd.test", *files).ok()
        home = f"https://hopd.test:{daemon.http_port}"
        daemon.stop()
        daemon.flags += ("--tls-cert", tmp_path / "cert", "--tls-key", tmp_path / "key")
        daemon.flags += ("--public-url", home, "--app-domain", "*.hopd.test")
        daemon.start()
    person = daemon.person("alice")
    url, neighbour = serve(person, "app"), serve(person, "app", 8001)
    with chromium() as browser, logged_in(browser, person, ignore_https_errors=True) as page:
        page.goto(neighbour)
        page.goto(f"{url}/echo?deep=link")
        assert page.url == f"{url}/echo?deep=link" and "hopd-" not in page.content() and "ticket" not in page.content()
        assert page.evaluate(ECHO) == ["chat", "héllo", 3]
        assert page.evaluate("document.cookie") == "own=1"

        with person.start("app", "box-guest ask --approve 'Wipe it?'"):
            answer = f"{home}/asks/{person.await_ask('Wipe it?')['id']}/answer"
            assert page.evaluate(ATTEMPTS, [home, neighbour]) == []
            with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
                page.evaluate(
                    "src => document.body.append(Object.assign(document.createElement('iframe'), {src}))", home
                )
            for target in (answer, f"{neighbour}/echo"):
                page.goto(url)
                with page.expect_response(target) as posted:
                    page.evaluate(POST_A_FORM, target)
                assert posted.value.status in (401, 403)
                page.wait_for_url(target)
            assert len(person.json("asks")) == 1

        person.cli("logout").ok()
        assert page.goto(url).status == 401


def test_a_bad_certificate_stops_the_start(own_daemon, tmp_path):
    (tmp_path / "cert").write_text("nonsense")
    for name, phrase in (("cert", "no certificate"), ("missing", "No such file")):
        own_daemon().hopd("serve", "--tls-cert", tmp_path / name).refused(2, phrase)


def test_an_app_that_does_not_answer_says_why_and_can_be_tried_again(newcomer):
    url = serve(newcomer, "app")
    with chromium() as browser, logged_in(browser, newcomer) as page:
        assert page.goto(f"{url}/hang").status == 504
        assert "has not answered in 20 seconds" in page.inner_text("body")
        newcomer.cli("suspend app").ok()
        assert page.goto(f"{url}/echo").status == 502
        assert "its server ended when the box stopped (suspended on request" in page.inner_text("body")
        assert (
            page.get_by_role("link", name="Open the box app").get_attribute("href").endswith(newcomer.box("app")["id"])
        )
        serve(newcomer, "app")
        page.get_by_role("link", name="Try again").click()
        page.get_by_text('"path": "/echo"').wait_for()


def test_a_login_leads_back_to_a_slow_app_that_redirects_to_localhost(newcomer):
    url, other = serve(newcomer, "app"), newcomer.json("expose app 8001")["url"]
    for target, expected in {
        "http://127.0.0.1:8001/a": f"{other}/a",
        "http://localhost:9/": "http://localhost:9/",
    }.items():
        token = bearer(newcomer, "attach app")
        assert fetch(f"{url}/redirect?{target}", headers=token).headers["location"] == expected
    newcomer.ssh("app", "box-guest service add slow -- sh -c 'sleep 5; exec python3 app.py 8001'").ok()
    newcomer.cli("suspend app").ok()
    with chromium() as browser, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{other}/redirect?http://localhost:8001/echo")
        page.goto(newcomer.json("login")["url"])
        page.get_by_role("button", name="Log in").click()
        expect(page.locator("body")).to_contain_text('"path": "/echo"')
        assert page.url == f"{other}/echo"
