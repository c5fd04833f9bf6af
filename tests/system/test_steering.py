"""Messages, plans, steps, rewinds, attachments and moved conversations, with the real agents."""

import base64
import json
import signal
from io import BytesIO

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.support.laptop import Laptop
from tests.support.model_api import bash, say, use
from tests.support.receipts import settled
from tests.support.tasks import commit
from tests.support.waiting import eventually
from tests.support.web import chromium, logged_in

WAITING = "touch /tmp/waiting; until test -e /tmp/go; do sleep 0.1; done"


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.set_secret("OPENAI_API_KEY", "sk-proj-made-up")
    alice.ssh(
        "source:claude", f"git init -qb main app; cd app; echo '*.log' > .gitignore; git add .; {commit('start')}"
    ).ok()
    return alice


def start(me, script, *options, **more):
    (name,) = me.cli("delegate --agent --fork source", *options, "--", script, **more).ok().split()
    return name


def await_its_command(me, name):
    eventually(lambda: me.box(name)["status"] == "working" and me.json("show", name)["run"], "the run begin")
    eventually(lambda: me.ssh(name, "test -e /tmp/waiting").status == 0, "the command begin")


def changed(me, name, *options):
    return [file["path"] for file in me.json("diff --stat", *options, name)["files"]]


def a_png():
    file = BytesIO()
    Image.new("RGB", (40, 30), "red").save(file, "PNG")
    return file.getvalue()


def images_in(request):
    def search(value):
        if isinstance(value, dict) and value.get("type") == "image":
            yield base64.b64decode(value["source"]["data"])
        elif isinstance(value, dict | list):
            for item in value.values() if isinstance(value, dict) else value:
                yield from search(item)

    return [Image.open(BytesIO(content)).size for content in search(request.body["messages"])]


def test_a_message_is_in_the_very_next_request_once_whatever_happens_to_the_daemon(me, api, daemon):
    script = api.script(bash(f"touch early; {WAITING}"), bash("true"), say("Done"))
    name = start(me, script)
    await_its_command(me, name)
    assert changed(me, name) == ["early"]
    assert "has your message" in me.cli("say --attach shot.png", name, "/use-tabs", stdin=a_png()).ok()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    me.ssh(name, "touch /tmp/go").ok()
    (box,) = settled(me, name)
    assert (box["status"], box["result"], len(box["attempts"])) == ("done", "Done", 1), box["message"]
    assert [request.text.count("/use-tabs") for request in script.requests] == [0, 1, 1]
    assert images_in(script.requests[1]) == [(40, 30)] and me.cli("log", name).ok().count("> /use-tabs") == 1


@pytest.mark.parametrize("agent", ["claude-code", "codex", "opencode"])
def test_a_message_for_now_interrupts_the_command(me, api, agent):
    def finish(request):
        """Codex goes on while a command still runs."""
        return say("Done") if "use-tabs" in request.text else bash("sleep 100")

    script = api.script(bash(f"touch early; {WAITING}"), *[finish] * 20)
    name = start(me, script, "--agent-cli", agent)
    await_its_command(me, name)
    me.cli("say --now", name, "use-tabs").ok()
    (box,) = settled(me, name)
    assert (box["status"], box["result"]) == ("done", "Done") and "interrupted" not in box["message"]
    assert script.requests[-1].text.count("use-tabs") == 1 and changed(me, name) == ["early"]
    assert len(box["attempts"]) == (1 if agent == "claude-code" else 2)


def test_a_message_reaches_an_agent_that_sleeps_on_a_question(me, api):
    script = api.script(bash("box-guest ask Which"), say("Done"))
    name = start(me, script)
    ask = me.await_ask("Which")
    me.cli("say", name, "use-tabs").ok()
    me.cli("answer", ask["id"], "blue").ok()
    assert settled(me, name)[0]["status"] == "done" and script.requests[1].text.count("use-tabs") == 1


@pytest.fixture(scope="module")
def three_steps(me, api):
    """A task that has ended, and its script. A rewind's own steps are chosen by what it is told."""

    def unless_rewound(turn):
        def choose(request):
            if "another-way" not in request.text:
                return turn
            return (
                say("Better")
                if "looked-around" in request.text
                else bash("git status -s; git log --oneline; ls; touch better; echo looked-around")
            )

        return choose

    turns = [
        bash(f"git switch -qc topic; {commit('one')}; echo loose > loose; echo built > a.log; rm start"),
        use("Read", file_path="/home/dev/app/one"),
        bash(f"echo later-secret >> one; {commit('two')}; rm loose; false"),
        say("Done"),
        say("Done"),
    ]
    script = api.script(*map(unless_rewound, turns))
    name = start(me, script, "--attach notes.txt --check true", stdin="from-the-owner")
    assert settled(me, name)[0]["state"] == "archived"
    return name, script


def test_steps_have_what_shell_commands_changed(me, three_steps):
    name, _ = three_steps
    steps = [(step["tool"], step["files"]) for step in me.json("steps", name)]
    assert steps == [("Bash", ["loose", "one", "start"]), ("Read", []), ("Bash", ["loose", "one", "two"])]
    assert [changed(me, name, "--step", number) for number in (0, 2, 3)] == [
        [],
        ["loose", "one", "start"],
        ["one", "start", "two"],
    ]
    me.cli("diff --step 4", name).refused(3, "steps 0 to 3")


def test_a_rewind_makes_a_new_task_that_knows_nothing_of_the_later_steps(me, three_steps, tmp_path):
    name, script = three_steps
    before = me.json("show", name)
    assert me.cli("rewind", name, "1 --as better another-way").ok() == "better\n"
    (box,) = settled(me, "better")
    assert (box["status"], box["run"]["check"]["state"]) == ("done", "passed"), box["message"]
    seen = script.requests[-1]
    assert "later-secret" not in seen.text and "?? loose" in seen.tool_results[1] and " D start" in seen.tool_results[1]
    assert changed(me, "better") == ["better", "loose", "one", "start"] and me.json("show", name) == before
    assert [step["files"] for step in me.json("steps better")] == [["loose", "one", "start"], ["better"]]
    laptop = Laptop(tmp_path, me)
    subjects = laptop.shell(
        "git init -q; git fetch -q better@hopd:app hopd/better; git log --format=%s FETCH_HEAD"
    ).ok()
    assert subjects.splitlines()[1:] == ["one", "start"]


def test_a_rewind_drops_the_note_of_a_later_call_that_was_written_ahead_of_its_turn(me, three_steps):
    name, script = three_steps
    lines = me.cli("conversation", name).ok().splitlines()
    entries = [json.loads(line) for line in lines]
    last_note = max(number for number, entry in enumerate(entries) if entry["type"] == "call-started")
    first_result = next(number for number, entry in enumerate(entries) if "toolUseResult" in entry)
    assert "later-secret" in lines[last_note]
    lines.insert(first_result, lines.pop(last_note))
    moved = start(me, "go on", "--conversation", stdin="\n".join(lines))
    settled(me, moved)
    me.cli("rewind", moved, "1 another-way").ok()
    assert settled(me, moved)[0]["result"] == "Better" and "later-secret" not in script.requests[-1].text


def test_a_rewind_in_place_keeps_the_abandoned_attempt(me, three_steps):
    name, script = three_steps
    me.cli("rewind", name, "3 --as copy").ok()
    settled(me, "copy")
    me.cli("rewind copy 0 another-way").ok()
    (box,) = settled(me, "copy")
    assert (box["result"], [attempt["kind"] for attempt in box["attempts"]]) == ("Better", ["first", "rewind"])
    assert changed(me, "copy") == ["better"] and changed(me, "copy", "--attempt 1") == ["one", "start", "two"]
    assert "notes.txt" in script.requests[-1].text


@pytest.mark.parametrize("agent", ["claude-code", "codex"])
def test_nothing_that_is_written_before_a_plan_is_approved_is_part_of_the_work(me, api, agent):
    script = api.script(bash("touch too-early"), say("Plan A"), say("Plan B"), bash("touch work"), say("Done"))
    name = start(me, script, "--plan --check 'test -e work' --agent-cli", agent)
    me.cli("answer", me.await_ask("Plan A")["id"], "Think again").ok()
    ask = me.await_ask("Plan B")
    assert (me.box(name)["status"], me.box(name)["state"]) == ("needs-you", "suspended")
    me.cli("answer", ask["id"], "yes").ok()
    (box,) = settled(me, name)
    assert (box["status"], box["result"], changed(me, name)) == ("done", "Done", ["work"]), box["message"]
    assert "Think again" in script.requests[-1].text


def test_an_attachment_outlives_the_disk_and_is_no_part_of_the_work(me, api):
    read = "cat ~/.cache/box-guest/attachments/*/crash.log > seen"
    script = api.script(say("Looked"), say("Read"), bash(read), say("Done"))
    name = start(me, script, "--attach shot.png", stdin=a_png())
    settled(me, name)
    assert images_in(script.requests[0]) == [(40, 30)]
    me.cli("continue --attach crash.log", name, stdin="it-crashed").ok()
    settled(me, name)
    me.cli("say", name, "again").ok()
    (box,) = settled(me, name)
    assert "+it-crashed" in me.cli("diff", name).ok() and (changed(me, name), box["run"]["outputs"]) == (["seen"], [])


def test_a_conversation_moves_out_of_an_archived_box_and_into_another(me, api):
    script = api.script(bash("touch one"), say("Remember-this"), bash("touch two"), say("Moved"))
    name = start(me, script)
    settled(me, name)
    session = me.cli("conversation", name).ok()
    as_windows_saves_it = session.replace("\n", "\r\n").encode("utf-16")
    moved = start(me, "go on", "--keep --conversation", stdin=as_windows_saves_it)
    (box,) = settled(me, moved)
    assert (box["result"], changed(me, moved)) == ("Moved", ["two"]) and "Remember-this" in script.requests[-1].text
    assert [step["files"] for step in me.json("steps", moved)] == [[], ["two"]]
    assert f"claude --resume {box['attempts'][0]['conversation']}" in me.cli("show", moved).ok()
    assert all(map(json.loads, me.cli("conversation", moved).ok().splitlines()))
    me.cli("session start --conversation talker go on", stdin=session).refused(3)
    me.cli("new talker --image claude-code").ok()
    me.cli("session start --conversation talker go on", stdin=session).ok()
    assert settled(me, "talker")[0]["result"] == "Moved"
    me.cli("delegate --agent --conversation go on", stdin=session[:-20]).refused(2, "cut short")


PASTE = """(field, content) => {
    const clipboardData = new DataTransfer();
    clipboardData.items.add(new File([Uint8Array.from(content)], "image.png", { type: "image/png" }));
    field.dispatchEvent(new ClipboardEvent("paste", { clipboardData, bubbles: true }));
}"""


def test_the_dashboard_approves_steers_and_rewinds(me, api):
    script = api.script(say("The plan"), bash(f"touch one; {WAITING}"), say("Done"), say("Done"))
    name = start(me, script, "--plan")
    me.await_ask("The plan")
    with chromium() as browser, logged_in(browser, me) as page:
        page.get_by_role("link", name=name).first.click()
        page.get_by_role("button", name="Yes").click()
        await_its_command(me, name)
        field = page.get_by_label("Tell the working agent")
        field.fill("look-at-this")
        field.evaluate(PASTE, list(a_png()))
        expect(page.get_by_text("Attached: image.png")).to_be_visible()
        page.get_by_role("button", name="Say").click()
        expect(field).to_have_value("")
        me.ssh(name, "touch /tmp/go").ok()
        settled(me, name)
        assert images_in(script.requests[-1]) == [(40, 30)]
        page.get_by_role("link", name="Steps").click()
        expect(page.locator("#talk")).to_contain_text("1. Bash")
        page.get_by_label("Go on from after step").fill("1")
        page.get_by_label("As a new task").fill("clicked")
        page.get_by_role("button", name="Rewind").click()
        expect(page.get_by_role("heading", name="clicked")).to_be_visible()
    assert settled(me, "clicked")[0]["status"] == "done" and changed(me, "clicked") == ["one"]


def test_a_rewind_to_before_an_approval_plans_again_and_sees_no_later_call(me, api):
    script = api.script([bash("ls"), bash("ls later-call")], say("Plan A"), bash("touch work"), say("Done"))
    name = start(me, script, "--plan")
    me.cli("answer", me.await_ask("Plan A")["id"], "yes").ok()
    settled(me, name)
    first = next(step["number"] for step in me.json("steps", name) if step["subject"] == "ls")
    me.cli("rewind", name, first, "--as replanned think again").ok()
    assert me.await_ask("Approve this plan?")["box"] == "replanned"
    assert ("later-call" in script.requests[-1].text) == (first == 2)
    me.cli("rm --purge replanned").ok()


def test_an_interrupted_step_is_not_taken_for_one_that_changed_nothing(me, api):
    script = api.script(bash("touch one; box-guest ask 'Still there?'"), bash(WAITING), say("Done"), say("Done"))
    name = start(me, script)
    me.await_ask("Still there?")
    me.cli("say", name, "--now never mind").ok()
    await_its_command(me, name)
    assert me.box(name)["status"] == "working"
    me.ssh(name, "touch /tmp/go").ok()
    settled(me, name)
    assert me.json("steps", name)[0]["files"] in (None, ["one"])
