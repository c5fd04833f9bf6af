"""Reviewing in the dashboard, at a phone's width: changes, outputs, merges, removals and the account's pages."""

import shlex
import signal
from io import BytesIO

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support import project
from tests.support.model_api import bash, say
from tests.support.receipts import delegated, settled
from tests.support.web import look, tap

COMMIT = "git add -A; git commit -qm"


@pytest.fixture
def me(with_a_stand_in):
    project.make_origin(with_a_stand_in)
    return with_a_stand_in


def task(me, name, script, *options):
    return delegated(me, "--agent --name", name, "--repo", project.ORIGIN, *options, "-", stdin=script)


def follow_up(me, name, script):
    me.cli("continue", name, "-", stdin=script).ok()
    return settled(me, name)[0]


def test_what_changed_since_a_review_is_beside_its_comments(phone, newcomer, api, daemon):
    project.make_origin(newcomer)
    script = project.fix_and_take_review(api)
    check = "--check \"printf '\\033[32m3 passed\\033[0m'\""
    delegated(newcomer, "--agent --name fix --repo", project.ORIGIN, check, "--", script)
    phone.goto(f"{daemon.url}/boxes/fix/diff")
    for line, words in (("+RETRIES = 9", "Three is enough"), ("+note", "Why this?")):
        phone.get_by_text(line).tap()
        phone.keyboard.type(words)
    tap(phone, "Send")
    expect(phone.get_by_text("Changed it to three")).to_be_visible()
    (box,) = settled(newcomer, "fix")
    tap(phone, "Changes", "link")
    expect(phone.locator(".compare h2")).to_contain_text("Since your last review")
    expect(phone.locator(".line:is(.added, .removed)")).to_have_text(["-RETRIES = 9", "+RETRIES = 3"])
    expect(phone.locator(".yours")).to_contain_text(["the file has not changed since", "Three is enough"])
    expect(phone.locator(".commits li")).to_contain_text(["Three is enough"])
    expect(phone.locator("#verdict h2")).to_have_text(f"check passed {box['run']['head_commit'][:12]}")
    phone.get_by_text("The end of its output").tap()
    expect(phone.locator("#verdict pre")).to_have_text("3 passed")
    look(phone, "since-the-review")
    tap(phone, "Show all the changes", "link")
    expect(phone.locator(".line.removed")).to_have_text(["-RETRIES = 1"])
    phone.get_by_text("Compare two attempts").tap()
    phone.get_by_label("From", exact=True).select_option("2")
    phone.get_by_label("To", exact=True).select_option("1")
    tap(phone, "Compare")
    expect(phone.locator(".line:is(.added, .removed)")).to_have_text(["-RETRIES = 3", "+RETRIES = 9"])
    expect(phone.locator("#review")).to_have_count(0)


def test_a_comment_that_is_typed_while_another_is_sent_stays(phone, newcomer, api, daemon):
    project.make_origin(newcomer)
    script = project.fix_and_take_review(api)
    delegated(newcomer, "--agent --name fix --repo", project.ORIGIN, script)
    phone.goto(f"{daemon.url}/boxes/fix/diff")
    held = []
    phone.route("**/review", lambda route: held.append(route), times=1)
    phone.get_by_text("+RETRIES = 9").tap()
    phone.keyboard.type("Three is enough")
    with phone.expect_request("**/review"):
        tap(phone, "Send")
    phone.get_by_text("+note").tap()
    phone.keyboard.type("Why")
    held[0].continue_()
    expect(phone.locator("#toast")).to_have_text("Sent")
    settled(newcomer, "fix")
    expect(phone.locator(".compare")).to_contain_text("Attempt 2")
    expect(phone.get_by_text("This diff is out of date").first).to_be_visible()
    phone.keyboard.type(" this?")
    expect(phone.locator(".comments li span")).to_have_text(["Why this?"])
    phone.locator(".comment:focus").blur()
    expect(phone.locator(".outdated")).to_have_count(0)


def test_a_stop_shows_the_message_that_is_kept_and_moves_the_draft_to_the_next_form(phone, newcomer, api, daemon):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    newcomer.cli("delegate --agent --name busy", api.script(bash("sleep 999"), say("Done"))).ok()
    phone.goto(f"{daemon.url}/boxes/busy")
    expect(phone.locator("#talk")).to_contain_text("sleep 999")
    newcomer.cli("say busy use tabs").ok()
    expect(phone.locator(".waiting-messages")).to_contain_text("use tabs")
    phone.get_by_label("Tell the working agent").fill("half a thought")
    newcomer.cli("stop busy").ok()
    settled(newcomer, "busy")
    expect(phone.get_by_label("Tell the working agent")).to_have_count(0)
    expect(phone.locator("#turn textarea")).to_have_value("half a thought")


def test_a_rename_and_a_sessions_commits_are_shown(phone, me, daemon):
    task(me, "moved", f"git mv {project.MODULE} retry.py; {COMMIT} Move", "--keep --push")
    phone.goto(f"{daemon.url}/boxes/moved/diff")
    expect(phone.locator(".file[data-path] summary")).to_contain_text([f"retry.py renamed from {project.MODULE}"])
    expect(phone.locator("#facts")).to_contain_text("pushdone")
    me.cli("session start moved -", stdin=f"cd ~/shop; echo more > later; {COMMIT} 'In a session'").ok()
    expect(phone.locator(".commits li")).to_contain_text(["Move", "In a session"])
    expect(phone.locator(".line.added")).to_have_text(["+more"])
    expect(phone.locator("#facts")).to_contain_text("the box has worked since its last push")
    expect(phone.locator("#facts")).not_to_contain_text("pushdone")
    settled(me, "moved")
    me.cli("suspend moved").ok()
    tap(phone, "Wake it, and show that too")
    expect(phone.locator(".line.added")).to_have_text(["+more"])


def test_a_removal_says_what_is_true_now_and_can_be_undone(phone, me, daemon):
    task(me, "job", "touch one")
    me.cli("push job").ok()
    settled(me, "job")
    phone.goto(f"{daemon.url}/boxes/job/removal")
    expect(phone.get_by_text("No work is lost")).to_be_visible()
    stale = phone.locator("[name=shown]").input_value()
    follow_up(me, "job", "touch two; echo '*.csv' > .gitignore; echo 1 > data.csv")
    expect(phone.locator(".losses")).to_contain_text("has not been fetched or pushed")
    expect(phone.locator(".losses")).to_contain_text("git ignores them or they were untracked: data.csv")
    phone.route("**/remove", lambda route: route.continue_(post_data=f"shown={stale}"), times=1)
    tap(phone, "Remove")
    expect(phone.locator(".fault")).to_contain_text("what would be lost has changed")
    with phone.expect_websocket() as opened:
        phone.reload()
    socket = opened.value

    def reply_after_the_page_has_lost_its_box(route):
        with socket.expect_event("close"):
            reply = route.fetch()
        route.fulfill(response=reply)

    phone.route("**/remove", reply_after_the_page_has_lost_its_box, times=1)
    tap(phone, "Remove")
    expect(phone.locator("#undo")).to_contain_text("job is in the trash")
    look(phone, "undo")
    tap(phone, "Undo")
    expect(phone.locator("h1")).to_contain_text("job")

    delegated(me, "--name child --fork keeper true")
    phone.goto(f"{daemon.url}/boxes/keeper/removal")
    expect(phone.locator(".losses")).to_contain_text("the starting point of child")
    me.cli("rm job child").ok()
    tap(phone, "Trash", "link")
    look(phone, "trash")
    tap(phone, "Delete for good")
    expect(phone.locator("#items h2")).to_have_count(1)
    phone.get_by_label("Restore it as").fill("back")
    tap(phone, "Restore")
    expect(phone.locator("h1")).to_contain_text("back")
    assert me.json("trash ls") == []


def test_ready_tasks_are_chosen_and_merged_and_failures_give_their_cause(phone, me, daemon):
    for name in ("one", "two", "three"):
        task(me, name, f"touch {name}")
    for name in ("broken", "too"):
        task(me, name, f"touch {name}", "--then", shlex.quote("echo 'DeployError: no token'; exit 1"))
    expect(phone.locator(".section")).to_contain_text(["Failed 2", "Ready 3"])
    expect(phone.locator(".why")).to_have_text(["DeployError: no token"])
    expect(phone.locator(".alike")).to_have_text("And the same for broken")
    expect(phone.locator(".row:has(.choose) .about")).to_have_text(["all good"] * 3)
    tap(phone, "Merge the chosen")
    expect(phone.locator("#chosen .fault")).to_contain_text("no task is chosen")
    tap(phone, "Choose all")
    phone.get_by_label("Choose three").uncheck()
    look(phone, "chosen")
    tap(phone, "Open their pull requests")
    expect(phone.locator("#chosen .fault")).to_contain_text("0 of the 2 are getting a pull request")
    phone.get_by_label("The merge's name").fill("both")
    tap(phone, "Merge the chosen")
    expect(phone.locator("h1")).to_have_text("both done")
    assert [file["path"] for file in me.json("diff --stat both")["files"]] == ["one", "two"]
    assert [branch["name"] for branch in me.json("show both")["merged"]] == ["one", "two"]
    phone.goto(f"{daemon.url}/boxes/one/removal")
    expect(phone.locator(".losses")).to_contain_text("has not been fetched or pushed")
    me.cli("push both").ok()
    settled(me, "both")
    phone.reload()
    expect(phone.get_by_text("No work is lost")).to_be_visible()


def test_choosing_says_when_more_tasks_are_ready_than_are_shown(phone, me):
    me.cli("delegate --agent --copies 21 --name many --repo", project.ORIGIN, "-", stdin="touch work").ok()
    settled(me, *(box["name"] for box in me.json("ps") if box["name"].startswith("many")))
    expect(phone.get_by_role("button", name="Choose those shown")).to_be_visible()
    tap(phone, "See 1 more", "link")
    tap(phone, "Choose all")
    expect(phone.locator(".choose input:checked")).to_have_count(21)


def test_no_button_goes_on_without_what_has_been_typed(phone, newcomer, api, daemon):
    project.make_origin(newcomer)
    script = api.script(say("## Steps\n\nAdd **a queue**"), say("Done"), say("Done again"))
    delegated(newcomer, "--agent --name job --plan --repo", project.ORIGIN, "--check false --", script)
    phone.goto(f"{daemon.url}/boxes/job")
    expect(phone.locator(".question strong")).to_have_text("a queue")
    expect(phone.get_by_role("button", name="Push")).to_have_count(0)
    phone.get_by_placeholder("Your answer").fill("but leave billing alone")
    look(phone, "plan")
    tap(phone, "Yes")
    expect(phone.locator(".ask .fault")).to_contain_text("would leave out what you have written")
    expect(phone.get_by_placeholder("Your answer")).to_have_value("but leave billing alone")
    phone.get_by_placeholder("Your answer").clear()
    tap(phone, "Yes")
    expect(phone.locator("h1")).to_have_text("job failed")
    settled(newcomer, "job")
    phone.get_by_label("Ask for more").fill("use tabs")
    tap(phone, "Continue")
    expect(phone.get_by_text("Done again").first).to_be_visible()
    assert "use tabs" in script.requests[-1].text and "checked with `false`, which failed" in script.requests[-1].text


def test_outputs_are_viewed_in_isolation_and_downloaded(phone, me, daemon):
    picture = BytesIO()
    Image.new("RGB", (40, 30)).save(picture, "PNG")
    me.ssh("keeper", "cat > /wrk/chart.png", stdin=picture.getvalue()).ok()
    page = "<p id=seen></p><script>seen.textContent = origin; parent.document.title = 1</script>"
    script = f"cd; cp /wrk/chart.png .; echo {shlex.quote(page)} | tee report.html > 'Notes für \"you\".txt'"
    task(me, "job", script)
    phone.goto(f"{daemon.url}/boxes/job")
    tap(phone, "Outputs", "link")
    look(phone, "outputs")
    with phone.expect_download() as download:
        tap(phone, "Download chart.png", "link")
    assert download.value.path().read_bytes() == picture.getvalue()
    tap(phone, "report.html", "link")
    expect(phone.frame_locator("iframe").locator("#seen")).to_have_text("null")
    assert phone.title().startswith("report.html")
    assert phone.goto(phone.locator("iframe").evaluate("frame => frame.src")).status == 403
    phone.goto(f"{daemon.url}/boxes/job/outputs")
    tap(phone, 'Notes für "you".txt', "link")
    expect(phone.locator("pre")).to_have_text(page)
    phone.go_back()
    tap(phone, "chart.png", "link")
    expect(phone.frame_locator("iframe").locator("img")).to_have_js_property("naturalWidth", 40)


def test_projects_schedules_and_spending_have_pages(phone, newcomer, api):
    project.make_origin(newcomer)
    newcomer.cli("project set shop", stdin=f'repo = "{project.ORIGIN}"\nsetup = "true"').ok()
    tap(phone, "Projects", "link")
    tap(phone, "Prepare again")
    expect(phone.locator("#items")).to_contain_text("Prepared just now")
    look(phone, "projects")
    tap(phone, "New task", "link")
    expect(phone.get_by_label("Project")).to_have_value("shop")
    tap(phone, "Spending", "link")
    expect(phone.locator("#items h2")).to_have_text(["$0 in 30 days"])
    cost = delegated(newcomer, "--agent --project shop", api.script(bash("touch one"), say("Done")))["cost_usd"]
    expect(phone.locator("#items h2")).to_have_text([f"${cost:.4f} in 30 days", "By project", "By model"])
    expect(phone.locator(".chart rect")).to_have_attribute("height", "100.0")
    look(phone, "spending")
    newcomer.cli("schedule set nightly --at 02:00", stdin='[[task]]\nkey = "lint"\ntask = "echo clean"').ok()
    tap(phone, "Schedules", "link")
    tap(phone, "nightly", "link")
    tap(phone, "Pause")
    expect(phone.get_by_role("button", name="Resume")).to_be_visible()
    newcomer.cli("schedule run nightly").ok()
    expect(phone.locator(".item .badge")).to_have_text("1 done")
    look(phone, "schedule")
    phone.locator(".item a").tap()
    expect(phone.locator(".lines")).to_have_text("clean")


def test_no_page_is_a_dead_end(phone, me, daemon):
    task(me, "job", "touch one")
    phone.goto(f"{daemon.url}/boxes/job?run=1")
    phone.get_by_label("Ask for more").fill("touch two")
    tap(phone, "Send")
    expect(phone.locator("#talk .turn")).to_have_text(["touch two"])

    me.cli("delegate --name blocker sleep 999").ok()
    me.cli("delegate --agent --name queued --after blocker true").ok()
    me.cli("stop queued").ok()
    phone.goto(f"{daemon.url}/boxes/queued")
    expect(phone.get_by_role("button", name="Retry")).to_be_visible()
    expect(phone.locator("#turn form")).to_have_count(0)

    delegated(me, "--name local --fork keeper --cwd shop touch one")
    phone.goto(f"{daemon.url}/boxes/local")
    expect(phone.locator("#facts")).to_contain_text("hopd/local")
    expect(phone.get_by_role("button", name="Push")).to_have_count(0)
    phone.goto(f"{daemon.url}/boxes/locl")
    expect(phone.locator(".notice")).to_contain_text("did you mean local?")

    tap(phone, "Fleet", "link")
    tap(phone, "New task", "link")
    phone.get_by_label("Task").fill("a long and careful text")
    phone.get_by_label("Repository").fill("/wrk/misspelt.git")
    tap(phone, "Start")
    tap(phone, "Change it, and hand it out again", "link")
    expect(phone.get_by_label("Task")).to_have_value("a long and careful text")
    expect(phone.get_by_label("Repository")).to_have_value("/wrk/misspelt.git")


def test_a_hung_daemon_is_reported(phone, daemon):
    phone.goto(daemon.url)  # This returns once the page's scripts have run, and they are what notices.
    daemon.process.send_signal(signal.SIGSTOP)
    try:
        expect(phone.get_by_text("hopd is not answering")).to_be_visible()
    finally:
        daemon.process.send_signal(signal.SIGCONT)
    expect(phone.get_by_text("hopd is not answering")).to_be_hidden()
