"""The dashboard and surfaces, in a real browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.support import stand_in
from tests.support.daemon import finished
from tests.support.model_api import bash, say, use
from tests.support.web import DESKTOP, PHONE, chromium, fetch, logged_in, login_headers

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture
def page(browser, newcomer):
    with logged_in(browser, newcomer) as it:
        yield it


def test_a_link_survives_a_preview_and_works_once(newcomer, daemon):
    link = newcomer.json("login")["url"]
    assert [fetch(link, method).status_code for method in ("GET", "HEAD")] == [200, 200]
    for origin in ({}, {"Origin": "null"}, {"Origin": f"http://evil.localhost:{daemon.http_port}"}):
        assert fetch(link, "POST", origin).status_code == 403
    cookie = fetch(link, "POST", {"Origin": daemon.url}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "Domain" not in cookie
    assert "has been used" in fetch(link, "POST", {"Origin": daemon.url}).text
    pair = cookie.partition(";")[0]
    assert pair.partition("=")[2].encode() not in daemon.stored_bytes()
    assert fetch(daemon.url, headers={"Cookie": pair}).status_code == 200
    assert fetch(daemon.url, headers={"Cookie": f"{pair}; {pair}"}).status_code == 401
    newcomer.cli("logout").ok()
    assert fetch(daemon.url, headers={"Cookie": pair}).status_code == 401


def test_a_run_arrives_and_goes_on_when_its_question_is_answered(page, newcomer, api, daemon):
    expect(page.get_by_text("No boxes yet")).to_be_visible()
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    script = api.script(
        [say(MARKUP), bash(f"box-guest ask 'Which {MARKUP}?' --options '2,1'")],
        lambda request: use("Write", file_path="/home/dev/choice", content=f"chose {request.tool_results[-1]}\n"),
        say("All finished"),
    )
    newcomer.cli("delegate --agent --name fixer", script).ok()
    newcomer.cli("new later").ok()
    expect(page.locator(".question")).to_have_text(f"Which {MARKUP}?")
    expect(page.locator(".row .name")).to_have_text(["fixer", "later"])
    page.get_by_role("link", name="fixer").first.click()
    expect(page.locator("#talk .text")).to_have_text(MARKUP)
    page.locator(".tool summary").click()
    page.get_by_role("button", name="1", exact=True).press("Enter")
    expect(page.locator(".ending")).to_contain_text("done")
    expect(page.locator(".tool pre").nth(1)).to_have_text("1")
    assert page.locator(".tool").first.get_attribute("open") is not None and not page.locator("#talk img").count()
    expect(page.locator("#facts")).to_contain_text("choice (added)")
    page.get_by_role("link", name="Changes").click()
    expect(page.locator(".file .added")).to_have_text("+chose 1")
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        for path in ("", "/boxes/fixer", "/boxes/fixer/diff", "/boxes/later", "/boxes/none", "/surfaces"):
            page.goto(daemon.url + path)
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"], path


def test_a_session_is_held_from_the_keyboard(page, newcomer, api, daemon):
    newcomer.cli("new talker --image claude").ok()
    page.goto(f"{daemon.url}/boxes/talker")
    script, field = api.script(say("First reply"), say("Second reply")), page.get_by_role("textbox")
    field.fill(str(script))
    field.press("Control+Enter")
    expect(page.locator("#turn .fault")).to_contain_text("no agent credential")
    expect(field).to_have_value(str(script))
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    field.press("Control+Enter")
    expect(page.get_by_text("First reply")).to_be_visible()
    page.keyboard.type("and now")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#talk :is(.turn, .text)")).to_have_text(
        [str(script), "First reply", "and now", "Second reply"]
    )


def test_a_page_keeps_what_is_typed_through_a_restart_and_ends_with_its_login(page, newcomer, daemon):
    with newcomer.start("asker", "box-guest ask 'Its name?'"):
        page.get_by_role("textbox").fill("half a thought")
        daemon.restart_in_place()
    with newcomer.start("asker", "box-guest ask 'Its name?'") as asker:
        newcomer.cli("new another").ok()
        expect(page.locator(".row")).to_have_count(2)
        page.get_by_role("button", name="Answer").click()
        assert finished(asker).ok() == "half a thought\n"
    newcomer.cli("logout").ok()
    expect(page.get_by_text("Log in with your SSH key")).to_be_visible()


def test_a_long_transcript_comes_a_page_at_a_time(page, newcomer, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    event = json.dumps({"type": "assistant", "message": {"content": [say("line %g " + "x" * 500)]}})
    stand_in.install(newcomer, f"seq -f '{event}' 9000; {stand_in.SUCCESS}")
    newcomer.ssh("odd", "box-guest agent go >/dev/null").ok()
    page.goto(f"{daemon.url}/boxes/odd")
    lines = page.locator("#talk .text")
    assert lines.count() < 500 and lines.last.inner_text().startswith("line 9000 ")
    first = int(lines.first.inner_text().split()[1])
    page.get_by_role("link", name="Show what came before").click()
    expect(lines.last).to_contain_text(f"line {first - 1} ")
    page.goto(f"{daemon.url}/boxes/odd?until=100")
    expect(page.get_by_text("no longer kept")).to_be_visible()


def test_a_surface_updates_and_sends_events(page, newcomer):
    form = "<button id=go>Go</button><form><input name=who value=Ada><button>Save</button></form>"
    url = newcomer.ssh("maker", "box-guest surface Plan", stdin=form.encode("utf-16")).ok().strip()
    other = newcomer.ssh("rival", "box-guest surface plan '<p>not the same</p>'").ok().strip()
    page.goto(url)
    canvas = page.frame_locator("iframe")
    with newcomer.start("maker", "box-guest surface plan --events --wait") as reader:
        canvas.get_by_text("Go").click()
        assert json.loads(json.loads(finished(reader).ok())["events"][0]["data"])["id"] == "go"
    canvas.get_by_text("Save").click()
    (event,) = json.loads(newcomer.ssh("maker", "box-guest surface plan --events --from 1 --wait").ok())["events"]
    assert json.loads(event["data"])["values"] == {"who": "Ada"}
    assert json.loads(newcomer.ssh("rival", "box-guest surface plan --events").ok())["events"] == []
    newcomer.set_secret("DB_PASSWORD", "hunter2-hunter2")
    assert newcomer.ssh("maker", 'box-guest surface plan "<p>now $DB_PASSWORD</p>"').ok().strip() == url != other
    expect(canvas.locator("p")).to_have_text("now [secret:DB_PASSWORD]")


def test_surfaces_are_capped_outlive_an_archive_and_go_with_rm(newcomer, daemon):
    newcomer.cli("delegate --name many for n in $(seq 33); do box-guest surface page$n hi || exit; done").ok()
    assert newcomer.cli("wait many").status == 1
    box, surfaces = newcomer.box("many"), newcomer.json("surfaces")
    assert box["state"] == "archived" and "already 32 surfaces" in box["result"] and len(surfaces) == 32
    headers = login_headers(daemon, newcomer)
    assert fetch(f"{surfaces[0]['url']}/content", headers=headers).text.endswith("hi")
    assert fetch(f"{surfaces[0]['url']}/events", "POST", headers, data={"data": "[" * 9000}).status_code == 400
    newcomer.cli("unpublish page1").ok()
    newcomer.cli("rm many").ok()
    assert newcomer.json("surfaces") == [] and fetch(surfaces[0]["url"], headers=headers).status_code == 404
    newcomer.ssh("maker", "true").ok()
    newcomer.ssh("maker", "box-guest surface big", stdin="x" * (2 * 2**20 + 1)).refused(2, "at most 2 MiB")
    newcomer.ssh("maker", "box-guest surface ../up hi").refused(2, "not a valid surface name")
    newcomer.ssh("maker", "box-guest surface empty").refused(2, "empty")
    newcomer.ssh("maker", "box-guest surface named .bashrc").refused(2, "is a file")


def test_a_hostile_surface_gets_nowhere(page, newcomer, daemon):
    with newcomer.start("hostile", "box-guest ask --approve 'Wipe it?'"):
        answer = f"{daemon.url}/asks/{newcomer.await_ask('Wipe it?')['id']}/answer"
        html = f"""<form id=f method=post action="{answer}"><input name=option value=0></form><script>
        const tries = {{
          cookie: () => document.cookie,
          storage: () => localStorage.length,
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
          f.submit();
          hopbox.send(all.flatMap((it) => it.value ?? []));
        }});
        </script>"""
        page.goto(url := newcomer.ssh("hostile", "box-guest surface trap", stdin=html).ok().strip())
        (event,) = json.loads(newcomer.ssh("hostile", "box-guest surface trap --events --wait").ok())["events"]
        assert json.loads(event["data"])["data"] == ["harmless"] and page.url == url
        with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
            newcomer.ssh("hostile", "box-guest surface trap", stdin=f"<script>location = '{daemon.url}/'</script>").ok()
        assert page.goto(f"{url}/content").status == 403
        assert len(newcomer.json("asks")) == 1
