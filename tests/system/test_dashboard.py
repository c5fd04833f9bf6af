"""The dashboard in a real browser: logging in, and following and answering runs."""

import json

from playwright.sync_api import expect

from tests.support import project, stand_in
from tests.support.daemon import finished
from tests.support.model_api import bash, say, use
from tests.support.receipts import delegated
from tests.support.web import DESKTOP, PHONE, fetch, login_headers

MARKUP = "<img src=x onerror=alert(1)>"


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
        for path in ("", "/boxes/fixer", "/boxes/fixer/diff", "/boxes/later", "/boxes/none", "/surfaces", "/new"):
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


def test_a_task_that_is_sent_again_after_a_restart_is_made_once(newcomer, api, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    headers = login_headers(daemon, newcomer)
    form = {"text": str(api.script(say("Done"))), "once": "1-2-3"}
    first = fetch(f"{daemon.url}/tasks", "POST", headers, data=form)
    daemon.restart_in_place()
    again = fetch(f"{daemon.url}/tasks", "POST", headers, data=form)
    assert again.headers["location"] == first.headers["location"] and len(newcomer.json("ps")) == 1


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


def test_a_failed_task_is_run_again_from_its_page(phone, newcomer, daemon):
    delegated(newcomer, "--name again -", stdin="echo try >> /wrk/tries; test $(wc -l < /wrk/tries) = 2")
    phone.goto(f"{daemon.url}/boxes/again")
    phone.get_by_role("button", name="Retry").click()
    newcomer.await_box("again", status="done")
    expect(phone.get_by_role("button", name="Retry")).to_have_count(0)


def test_a_task_whose_clone_is_done_is_not_shown_as_done(page, newcomer, daemon):
    project.make_origin(newcomer)
    newcomer.cli(f"delegate --name slow --repo {project.ORIGIN} --setup 'sleep 999' -- echo the task").ok()
    page.goto(f"{daemon.url}/boxes/slow")
    expect(page.locator(".activity")).to_contain_text("Set-up 2 is running")
    expect(page.locator("#talk .turn")).to_have_text("echo the task")
    newcomer.cli("stop slow").ok()
    expect(page.locator(".ending")).to_have_text("stopped before the task began")
