"""The rules of messages, plans, attachments and moved conversations."""

import json
from io import BytesIO

import pytest
from PIL import Image

from tests.support.fakes.forge_work import ON_THE_FORGE, prompts_of
from tests.support.receipts import delegated, settled


def at_work(me, daemon, task, options=""):
    me.cli("delegate --name job", ON_THE_FORGE, options, "-- -", stdin=task).ok()
    me.eventually(lambda: task in daemon.host.tasks_run, "the run begin")


def times_given(daemon, text):
    return sum(given.count(text) for given in daemon.host.tasks_run)


def test_a_message_during_the_check_becomes_the_next_attempt_before_anything_is_pushed(me, daemon):
    at_work(me, daemon, "touch work", "--push --check 'sleep 100'")
    me.eventually(lambda: "sleep 100" in daemon.host.tasks_run, "the check begin")
    assert "gets it next" in me.cli("say job touch more").ok()
    (box,) = settled(me, "job")
    assert (box["status"], prompts_of(me, "job"), len(daemon.host.pushes)) == ("done", ["touch work", "touch more"], 1)


@pytest.mark.parametrize("delay", [tenths / 10 for tenths in range(0, 30, 3)])
def test_a_message_is_given_once_however_near_the_end_it_comes(me, daemon, delay):
    at_work(me, daemon, "sleep 1; touch work")
    daemon.sleep(delay)
    me.cli("say job touch more").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["run"]["file_count"], times_given(daemon, "touch more")) == ("done", 2, 1)


@pytest.mark.parametrize("takes_messages", [True, False])
@pytest.mark.parametrize("first_kill", range(1, 40, 6))
def test_a_message_is_given_once_across_kills(me, daemon, takes_messages, first_kill):
    daemon.host.takes_messages = takes_messages
    at_work(me, daemon, "touch work; sleep 20")
    me.cli("say job touch more").ok()
    for lifetime in range(first_kill, 300, 23):
        daemon.kill_at = daemon.effects + lifetime
        daemon.sleep(4)
        daemon.kill_at = None
        if daemon.is_dead:
            daemon.start()
    assert (settled(me, "job")[0]["status"], times_given(daemon, "touch more")) == ("done", 1)


def test_a_kill_while_a_task_is_stored_leaves_no_attachment_without_its_task(me, daemon):
    def folders():
        return list(daemon.layout.root.glob("runs/*"))

    def die_once_it_is_written(_):
        if any(daemon.layout.root.glob("runs/*/saves/attachment-*")):
            daemon.kill_at = daemon.effects + 1

    daemon.on_effect = die_once_it_is_written
    me.cli("delegate --agent --attach notes.txt touch work", stdin="Notes")
    assert daemon.is_dead and folders()
    daemon.on_effect = lambda _: None
    daemon.start()
    assert me.json("ps") == [] and folders() == []


@pytest.mark.parametrize("commands", [["stop job"], ["rm job", "trash restore job"]])
def test_a_stop_keeps_a_message_for_the_next_run_and_starts_none(me, daemon, commands):
    at_work(me, daemon, "hang")
    me.cli("say job touch more").ok()
    for command in commands:
        me.cli(command).ok()
    daemon.sleep(100)
    assert (me.box("job")["status"], times_given(daemon, "touch more")) == ("cancelled", 0)
    assert me.json("show job")["waiting_messages"] == ["touch more"] and "not yet taken" in me.cli("show job").ok()
    me.cli("continue job").ok()
    assert (settled(me, "job")[0]["status"], times_given(daemon, "touch more")) == ("done", 1)
    assert me.json("show job")["waiting_messages"] == []


def test_a_run_that_is_no_task_is_interrupted_and_goes_on_with_the_message(me, daemon):
    daemon.host.takes_messages = False
    me.cli("new own --image claude-code").ok()
    with me.start("own", "box-guest agent hang"):
        me.eventually(lambda: daemon.host.tasks_run, "the run begin")
        me.cli("say own say heard").ok()
    assert (settled(me, "own")[0]["result"], times_given(daemon, "say heard")) == ("heard", 1)


def test_a_command_is_told_nothing(me):
    me.cli("delegate --name job sleep 100").ok()
    me.cli("say job hello").refused(4, "no agent at work")


def planned(me, task="say Step one"):
    box = delegated(me, ON_THE_FORGE, "--name job --plan --push --check true -- -", stdin=task)
    assert (box["status"], box["state"]) == ("needs-you", "suspended")
    return me.json("asks")[0]["id"]


def test_a_plan_waits_and_its_approval_goes_on_in_the_same_conversation(me, daemon):
    ask = planned(me)
    assert f"answer {ask} yes" in me.cli("digest").ok() and not daemon.host.pushes
    me.cli("push job").refused(4, "only a plan")
    me.cli("answer", ask, "Yes").ok()
    first, second = settled(me, "job")[0]["attempts"]
    assert first["conversation"] == second["conversation"] and not me.json("asks")
    agents = [launch for launch in daemon.host.launches if "claude" in launch["argv"]]
    assert ["--permission-mode=plan" in launch["argv"] for launch in agents] == [True, False]


def test_a_declined_plan_ends_the_task_and_a_retry_plans_again(me):
    me.cli("answer", planned(me, "touch early"), "no").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["state"], box["message"]) == ("cancelled", "archived", "its plan was not approved")
    me.cli("retry job").ok()
    assert settled(me, "job")[0]["status"] == "needs-you"


def image(size=(8, 8), kind="PNG"):
    file = BytesIO()
    Image.effect_noise(size, 50).save(file, kind)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "phrase"),
    [
        ("a.log", lambda: b"", "empty"),
        ("a.log", lambda: bytes(26 << 20), "25 MiB"),
        ("..", lambda: b"x", "name"),
        ("a.png", lambda: b"<html>", "not a whole image"),
        ("a.png", lambda: image((64, 64))[:-200], "not a whole image"),
        ("a.png", lambda: image((8001, 1)), "8000 pixels"),
        ("a.png", lambda: image() + bytes(4 << 20), "3.75 MiB"),
    ],
)
def test_an_attachment_that_would_spoil_the_run_is_refused(me, name, content, phrase):
    me.cli("delegate --agent --attach", name, "look", stdin=content()).refused(2, phrase)
    assert me.json("ps") == []


def test_an_image_goes_by_its_content_and_comes_again_with_a_retry(me, daemon):
    me.cli("delegate --name job --agent --attach dir/shot.png look", stdin=image(kind="JPEG")).ok()
    settled(me, "job")
    me.cli("retry job").ok()
    settled(me, "job")
    sent = [json.loads(launch["stdin"])["message"]["content"][0]["source"] for launch in daemon.host.launches]
    assert [source["media_type"] for source in sent] == ["image/jpeg"] * 2 and len(daemon.host.unpacked) == 2


@pytest.mark.parametrize(
    ("words", "stdin", "status", "phrase"),
    [
        ("--attach a.log -", "x", 2, "only one thing"),
        ("--attach a.log --conversation go", "x", 2, "only one thing"),
        ("--conversation go", "", 2, "no conversation"),
        ("--conversation go", "# Notes\n", 2, "not a session file"),
        ("--conversation go", '{"type": "user", "uuid": "1", "message": {"role": "user"}}\n', 2, "no conversation"),
        ("--conversation go", '{"type": "user", "uu', 2, "cut short"),
        ("--conversation --agent-cli opencode go", "{}", 4, "of opencode"),
    ],
)
def test_what_cannot_be_read_makes_no_task(me, words, stdin, status, phrase):
    me.cli("secret set ANTHROPIC_API_KEY", stdin="sk-ant-made-up").ok()
    me.cli("delegate --agent", words, stdin=stdin).refused(status, phrase)
    assert me.json("ps") == []


def test_a_plan_that_is_restored_from_the_trash_still_waits_for_approval(me, daemon):
    planned(me, "touch early")
    me.cli("rm job").ok()
    me.cli("trash restore job").ok()
    me.cli("delegate --after job --name next touch more").ok()
    daemon.sleep(100)
    assert (me.box("job")["status"], me.box("next")["message"]) == (
        "needs-you",
        "waiting for job, which has a question",
    )
    assert "is declined" in me.cli("continue job no").ok()


def test_a_message_from_before_a_stop_comes_before_the_follow_up(me, daemon):
    me.cli("delegate --agent --name job --check 'sleep 99' -- true").ok()
    daemon.sleep(30)
    me.cli("say job echo older").ok()
    me.cli("stop job").ok()
    settled(me, "job")
    me.cli("continue job echo newer").ok()
    settled(me, "job")
    assert any("echo older\\n\\necho newer" in launch["stdin"] for launch in daemon.host.launches)
