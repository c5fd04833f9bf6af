"""Running the fleet with only a phone. With HOPD_SCREENSHOTS set to a folder, each page is saved there."""

import json
import shlex

from playwright.sync_api import expect

from tests.support import project, stand_in
from tests.support.daemon import finished
from tests.support.model_api import say
from tests.support.receipts import delegated, settled
from tests.support.web import look, tap


def test_a_task_is_handed_to_a_project(phone, newcomer, api):
    project.make_origin(newcomer)
    newcomer.cli("project set shop", stdin=f'repo = "{project.ORIGIN}"\ncheck = "test -e Müller.txt"').ok()
    tap(phone, "New task", "link")
    phone.get_by_label("Task").fill(f"Fix the flaky checkout {project.fix_and_take_review(api)}")
    phone.get_by_label("Project").select_option("shop")
    tap(phone, "Start")
    expect(phone.locator(".ending")).to_contain_text("done")
    newcomer.cli("wait --label project=shop").ok()
    assert [entry["check"] for entry in newcomer.json("digest --label project=shop")["ready"]] == ["passed"]


def test_a_task_is_handed_out_reviewed_pushed_and_removed(phone, newcomer, api, daemon):
    project.make_origin(newcomer)
    script = project.fix_and_take_review(api)
    tap(phone, "New task", "link")
    phone.get_by_label("Task").fill(f"Fix the flaky checkout {script}")
    for label, value in {"Repository": project.ORIGIN, "Check": "true", "Name": "fix", "Budget": "lots"}.items():
        phone.get_by_label(label).fill(value)
    tap(phone, "Start")
    expect(phone.locator(".fault")).to_contain_text("the budget 'lots' is not an amount")
    phone.get_by_label("Budget").fill("5")
    look(phone, "new")
    tap(phone, "Start")
    expect(phone.locator(".ending")).to_contain_text("done")
    reply = phone.locator("#talk .text")
    expect(reply.locator("strong")).to_have_text("the limit")
    assert [it.get_attribute("href") for it in reply.locator("a").all()] == [
        "http://docs.test/retries",
        "http://docs.test/chart.png",
    ]
    assert "<script>" in reply.inner_text() and not reply.locator("img, script").count()
    look(phone, "box")
    tap(phone, "Trace", "link")
    expect(phone.locator(".request").first).to_contain_text("model calls Bash")
    look(phone, "trace")

    tap(phone, "Changes", "link")
    expect(phone.locator(".commits")).to_contain_text("Retry more often")
    expect(phone.locator(".commits li")).to_have_count(1)
    expect(phone.locator(".file summary code")).to_have_text(["Müller.txt", project.MODULE])
    for line, words in (("+RETRIES = 9", "Three is enough"), ("+note", "Why this?")):
        phone.get_by_text(line).tap()
        phone.keyboard.type(words)
    phone.reload()
    expect(phone.locator(".comment").last).to_have_value("Three is enough")
    look(phone, "changes")
    tap(phone, "Send")
    expect(phone.get_by_text("Changed it to three")).to_be_visible()
    expect(phone.locator("#talk .turn")).to_have_text(
        f"Comments on your changes: Müller.txt:1 > note Why this? {project.MODULE}:2 > RETRIES = 9 Three is enough"
    )
    assert "Why this?" in script.requests[-1].text and settled(newcomer, "fix")[0]["max_cost"] == 5

    tap(phone, "Remove…", "link")
    expect(phone.locator(".losses")).to_contain_text("hopd/fix, with 2 changed files, which has not been fetched")
    look(phone, "removal")
    tap(phone, "Keep", "link")
    tap(phone, "Push")
    expect(phone.locator("#facts")).to_contain_text("pushed to origin")
    assert settled(newcomer, "fix")[0]["state"] == "archived" and "= 3" in project.pushed_module(newcomer, "fix")
    assert (run := newcomer.json("show fix")["run"])["check"]["run"] == run["number"] + 1  # It was not run again.
    tap(phone, "Remove…", "link")
    expect(phone.get_by_text("No work is lost")).to_be_visible()
    tap(phone, "Remove")
    expect(phone.locator(".row .name")).to_have_text(["keeper"])
    tap(phone, "New task", "link")
    expect(phone.get_by_label("Repository")).to_have_value(project.ORIGIN)
    expect(phone.get_by_label("Task")).to_have_value("")


def test_a_check_can_be_stopped_from_anywhere_and_a_failure_is_at_the_top(phone, newcomer, daemon):
    newcomer.cli("delegate --name slow --check sleep 999 -- seq 1000").ok()
    phone.goto(f"{daemon.url}/boxes/slow")
    expect(phone.locator(".activity")).to_contain_text("Check 2 is running")
    phone.locator("#facts").scroll_into_view_if_needed()
    expect(phone.get_by_role("button", name="Stop")).to_be_in_viewport()
    tap(phone, "Stop")
    expect(phone.locator(".ending")).to_contain_text("cancelled")
    delegated(newcomer, "--name bad --check 'seq 500; echo 2 tests FAILED; exit 1' -- seq 300")
    phone.goto(f"{daemon.url}/boxes/bad")
    expect(phone.locator(".failure")).to_be_in_viewport()
    assert phone.inner_text(".failure pre").endswith("500\n2 tests FAILED")
    reason = "the check `seq 500; echo 2 tests FAILED; exit 1` exited with status 1: 2 tests FAILED"
    expect(phone.locator(".ending.failed")).to_contain_text(reason)
    look(phone, "failed")


def test_waiting_turns_are_marked_and_cancelled_and_a_session_is_ended(phone, newcomer, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    stand_in.install(newcomer, "echo ran >> turns; sleep 999")
    session = newcomer.cli("session start odd first").ok().strip()
    for text in ("second", "third"):
        newcomer.cli("session send", session, text).ok()
    phone.goto(f"{daemon.url}/boxes/odd")
    expect(phone.locator("#talk .badge")).to_have_text(["waiting", "waiting"])
    tap(phone, "Cancel")
    expect(phone.locator("#talk .badge")).to_have_text(["cancelled", "waiting"])
    look(phone, "session")
    newcomer.ssh("odd", "until [ -e turns ]; do sleep 0.1; done").ok()
    tap(phone, "Stop all")
    expect(phone.locator(".ending")).to_contain_text("This session has stopped")
    expect(phone.locator(".activity")).to_have_count(0)
    assert newcomer.ssh("odd", "cat turns").ok() == "ran\n"


def test_a_later_turn_has_its_own_receipt_and_the_changes_say_what_they_cover(phone, newcomer, api, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    delegated(newcomer, "--agent --keep --name kept", api.script(say("Done")))
    newcomer.cli("session start kept", api.script(say("More"))).ok()
    settled(newcomer, "kept")
    phone.goto(f"{daemon.url}/boxes/kept")
    receipt = phone.locator("#facts section").first
    expect(receipt).to_contain_text("run 2")
    expect(receipt).to_contain_text("tokens100 input, 20 output")
    expect(receipt).to_contain_text("200 input, 40 output")
    tap(phone, "Changes", "link")
    expect(phone.locator(".warning")).to_contain_text("The box has worked since")
    phone.get_by_text("Fork…").tap()
    tap(phone, "Fork")
    expect(phone.locator("h1")).to_contain_text("kept-copy")
    tap(phone, "Suspend")
    newcomer.await_box("kept-copy", state="suspended")


def test_the_digest_search_batches_and_schedules(phone, newcomer, daemon):
    stem = "fix-flaky-checkout-tests"
    newcomer.cli(f"delegate --name {stem} --copies 3 --label team=payments --label by=Müller sleep 999").ok()
    delegated(newcomer, "--name broken --check 'echo 3 tests FAILED; false' -- true")
    delegated(newcomer, "--name good touch made")
    with newcomer.start("asker", "box-guest ask 'Ship it?' --options yes,no --timeout 2h --default no") as asker:
        expect(phone.locator(".expiry")).to_have_text("This question times out in 1h, and then takes no.")
        expect(phone.locator(".section")).to_have_text(["Needs you 1", "Failed 1", "Ready 1", "Still at work 3"])
        expect(phone.locator(".why")).to_have_text("3 tests FAILED")
        look(phone, "digest")
        for words, count in {"team=payments": 3, "müller": 3, "needs you": 1, "check failed": 1}.items():
            phone.get_by_role("searchbox").fill(words)
            with phone.expect_navigation():
                phone.keyboard.press("Enter")
            expect(phone.locator(".row")).to_have_count(count)
            expect(phone.locator(".row").first).to_be_in_viewport()
        tap(phone, "Fleet", "link")
        answer = phone.locator(".ask").get_attribute("action")
        tap(phone, "yes")
        assert finished(asker).ok() == "yes\n"
    again = "([to, it]) => import('/static/page.js').then(({post}) => post(to, new URLSearchParams(it)))"
    assert "fault" not in phone.evaluate(again, [answer, "option=0"])
    assert phone.evaluate(again, [answer, "option=1"]) == {"fault": "this question was already answered: yes"}

    tap(phone, "Compare", "link")
    tap(phone, "Stop all")
    expect(phone.locator(".attempt .badge")).to_have_text(["cancelled"] * 3)
    look(phone, "batch")
    tap(phone, "Remove all…", "link")
    tap(phone, "Remove")
    expect(phone.locator("#toast")).to_have_text("Removed")
    assert sorted(it["name"] for it in newcomer.json("ps")) == ["asker", "broken", "good"]
    newcomer.cli("schedule set nightly --at 02:00", stdin='[[task]]\nkey = "lint"\ntask = "echo clean"').ok()
    tap(phone, "Schedules", "link")
    look(phone, "schedules")
    tap(phone, "Run now")
    expect(phone.locator(".lines")).to_have_text("clean")
    newcomer.cli("schedule set nightly --at 02:00", stdin='[[task]]\nkey = "slow"\ntask = "sleep 999"').ok()
    for _ in range(2):
        newcomer.cli("schedule run nightly").ok()
    for link in ("Schedules", "Fleet"):
        tap(phone, link, "link")
        expect(phone.get_by_text("still at work").filter(has_text="skipped")).to_be_visible()
    tap(phone, "Schedules", "link")
    tap(phone, "Run now")
    expect(phone.get_by_text("nothing was started")).to_be_visible()


def test_a_draft_is_never_lost_and_each_send_acts_once(phone, newcomer, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    stand_in.install(newcomer, stand_in.SUCCESS)
    newcomer.cli("session start odd").ok()
    phone.goto(f"{daemon.url}/boxes/odd")
    field, fault = phone.get_by_label("Your next turn"), phone.locator("#turn .fault")
    field.fill("   ")
    tap(phone, "Send")
    expect(fault).to_have_text("the message is empty — write something first")
    field.fill("a long thought")
    tap(phone, "Changes", "link")
    tap(phone, "Conversation", "link")
    expect(field).to_have_value("a long thought")
    phone.context.set_offline(True)
    tap(phone, "Send")
    expect(fault).to_contain_text("out of reach")
    phone.context.set_offline(False)
    expect(fault).to_contain_text("back online")
    phone.route("**/turns", lambda route: (route.fetch(), route.abort()), times=1)  # It arrives, and the reply is lost.
    tap(phone, "Send")
    expect(fault).to_contain_text("out of reach")
    phone.reload()
    tap(phone, "Send")
    expect(phone.locator("#toast")).to_have_text("Sent")
    expect(field).to_have_value("")
    settled(newcomer, "odd")
    phone.reload()
    expect(phone.locator("#talk .turn")).to_have_text(["a long thought"])


def test_a_large_diff_loads_each_file_when_it_is_opened(phone, newcomer, daemon):
    delegated(newcomer, "--name wide for n in $(seq 10 40); do seq 1500 > file$n; done")
    phone.goto(f"{daemon.url}/boxes/wide/diff")
    assert phone.locator(".line").count() == 600
    last = phone.locator(".file").last
    last.locator("summary").tap()
    for count in (600, 1200):
        expect(last.locator(".line")).to_have_count(count)
        last.get_by_text("Show more").tap()
    expect(last.locator(".line").last).to_have_text("+1500")
    assert last.locator("button").last.get_attribute("data-number") == "1500"


def test_an_answer_that_is_being_typed_outlasts_its_question(phone, newcomer, daemon):
    with newcomer.start("asker", "box-guest ask 'Its name?'"):
        ask = newcomer.await_ask("Its name?")["id"]
        phone.goto(f"{daemon.url}/asks/{ask}")
        phone.get_by_role("textbox").fill("half a thought")
        newcomer.cli("answer", ask, "from elsewhere").ok()
        expect(phone.locator(".outcome")).to_have_text("Answered: from elsewhere")
        expect(phone.locator("textarea")).to_have_value("half a thought")


def test_a_reviewers_findings_are_beside_the_diff_as_text(phone, newcomer):
    finding = {"file": "<i>work", "line": 1, "text": "<script>alert(1)</script>"}
    verdict = json.dumps({"verdict": "request-changes", "summary": "Not yet", "findings": [finding]})
    result = json.dumps({"type": "result", "is_error": False, "result": verdict})
    stand_in.install_everywhere(newcomer, f"echo done > work; echo {shlex.quote(result)}")
    project.make_origin(newcomer)
    box = delegated(newcomer, "--agent --review --repo", project.ORIGIN, "Add the work")
    phone.reload()
    expect(phone.get_by_role("heading", name="Its reviewer asks for changes")).to_be_visible()
    phone.get_by_role("link", name=box["name"]).click()
    tap(phone, "Changes", "link")
    expect(phone.locator("#findings")).to_contain_text("<i>work:1 <script>alert(1)</script>")
