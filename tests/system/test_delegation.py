"""Delegated tasks, from the queue to the diff."""

import json
import os

import pytest

from tests.support.daemon import finished, run
from tests.support.model_api import LIMIT, bash, say
from tests.support.receipts import delegated, lines, settled
from tests.support.waiting import eventually

# What the scripted API's 100 tokens in and 20 out cost, on the default model for an OAuth token.
TURN_COST = (100 * 2 + 20 * 10) / 1e6


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up")
    return alice


def test_a_shell_task_is_recorded_raw_and_its_box_archived(me, daemon):
    me.set_secret("WORD", "hunter2")
    box = delegated(
        me, "--name raw", r"""echo '{"type":"result"}' hunter2 $WORD; printf 'a\0\377\n\n' >&2; printf end; exit 3"""
    )
    assert (box["state"], box["status"], box["exit_code"]) == ("archived", "failed", 3)
    assert lines(me, "raw") == ['{"type":"result"} [secret:WORD] [secret:WORD]', "a\0\ufffd", "", "end"]
    assert not (daemon.state / "boxes" / box["id"]).exists() and not daemon.machine_processes(box["id"])
    assert "a\\x00" in me.cli("log raw").ok() and b"hunter2" not in daemon.stored_bytes()
    me.cli("resume raw").refused(4, "is archived")
    me.ssh("raw", "true").refused(125, "is archived")
    me.cli("rm --purge raw").ok()
    assert not list(daemon.state.rglob(box["id"]))


def test_the_diff_holds_all_that_changed_and_applies(me, tmp_path):
    prepare = """git init -q .; seq 5 > edited; echo a > deleted; echo a > tool; echo '*.log' > .gitignore
        git add .; git commit -qm one"""
    me.ssh("prepared", f"mkdir app; cd app; {prepare}; echo before > untracked").ok()
    (tmp_path / "copy.tar").write_bytes(me.ssh("prepared", "tar -cC app .").stdout)
    run("tar", "-xf", "copy.tar", "--no-same-owner", cwd=tmp_path).ok()
    work = r"""echo 6 >> edited; git commit -qam two; rm deleted; chmod +x tool
        printf 'a\0\377\r\n' > 'new é.bin'; ln -s tool link
        echo kept > ignored.log; git init -q nested; printf 'crlf\r\n' > nested/file
        mkdir __pycache__; touch __pycache__/x"""
    box = delegated(me, "--fork prepared --check touch built && test -x tool -- -", stdin=work)

    assert box["state"] == "archived" and box["run"]["check"]["passed"] and box["run"]["cwd"] == "/home/dev/app"
    changed = {it["path"]: it["change"] for it in box["run"]["files"]}
    added = dict.fromkeys(("new é.bin", "link", "nested/file"), "added") | {"ignored.log": "ignored"}
    assert changed == added | {"edited": "modified", "tool": "modified", "deleted": "deleted"}
    main = me.cli("diff", box["name"])
    assert b"ignored.log" not in main.stdout and "--all" in main.err
    run("git", "apply", "--check", stdin=main.stdout, cwd=tmp_path).ok()
    run("git", "apply", stdin=me.cli("diff --all", box["name"]).stdout, cwd=tmp_path).ok()
    assert (tmp_path / "ignored.log").read_text() == "kept\n"
    assert (tmp_path / "new é.bin").read_bytes() == b"a\0\xff\r\n" and (
        tmp_path / "nested/file"
    ).read_bytes() == b"crlf\r\n"
    assert os.access(tmp_path / "link", os.X_OK) and (tmp_path / "edited").read_text().endswith("6\n")
    assert me.box("prepared")["state"] == "running" and me.json("snapshot ls") == []


@pytest.mark.parametrize(
    ("task", "why"),
    [
        ("head -c 40M /dev/urandom > work", "over the limit"),
        ("echo a > work; sudo chown root work; sudo chmod 0 work", "could not be saved"),
        ("git init -q; git commit -qm a --allow-empty; echo a > work; git stash -qu; touch work", "in a stash"),
        ("git init -q; git commit -qm a --allow-empty; git worktree add -qd /tmp/w; touch /tmp/w/a work", "worktree"),
    ],
)
def test_a_box_whose_work_cannot_all_be_saved_is_kept(me, task, why):
    box = delegated(me, task)
    assert box["state"] == "suspended" and why in box["message"]
    me.ssh(box["name"], "ls work").ok()
    me.cli("rm", box["name"]).ok()


def test_a_box_that_was_used_during_its_check_is_kept(me):
    me.cli("delegate --name visited --check box-guest ask Checking -- true").ok()
    ask = me.await_ask("Checking")
    me.ssh("visited", "touch late").ok()
    me.cli("answer", ask["id"], "done").ok()
    assert "kept, because" in settled(me, "visited")[0]["message"]
    me.ssh("visited", "ls late").ok()


def test_a_timeout_kills_the_whole_tree_and_keeps_the_output(me):
    box = delegated(me, "--keep --timeout 2 echo begun; echo a > work; (setsid sleep 7040 &); trap '' TERM; sleep 7041")
    assert (box["status"], box["exit_code"], box["result"], box["state"]) == ("timed-out", 124, "begun", "suspended")
    assert "+a" in me.cli("diff", box["name"]).ok()
    assert me.ssh(box["name"], "pgrep -x sleep").status == 1


def test_stop_keeps_what_was_done(me):
    (name,) = me.cli("delegate echo half > work; echo begun; sleep 600").ok().split()
    with me.start("cli", "log", name, "--follow") as follower:
        eventually(lambda: follower.stdout.readline() == b"begun\n", "it begin")
        me.cli("stop", name).ok()
        finished(follower).ok()
    assert (me.box(name)["state"], me.box(name)["status"]) == ("archived", "cancelled")
    assert "+half" in me.cli("diff", name).ok()


def test_three_attempts_by_the_agent_are_checked_and_compared(me, api):
    me.ssh(
        "repo:claude",
        "git init -q app; printf 'test:\\n\\tgrep -q [12] answer\\n' > app/Makefile; echo 'Be terse.' > app/CLAUDE.md",
    ).ok()
    script = api.script(bash("hostname | tail -c 2 > answer; box-guest ask Sure"), say("attempted"))
    names = (
        me.cli("delegate --agent --fork repo --name try --copies 3 --check make test -- don't fail", script)
        .ok()
        .split()
    )
    for ask in eventually(lambda: len(asks := me.json("asks")) == 3 and asks, "three questions"):
        me.cli("answer", ask["id"], "quite").ok()
    boxes = settled(me, *names)

    assert [(box["status"], box["run"]["check"]["passed"]) for box in boxes] == [("done", True)] * 2 + [
        ("failed", False)
    ]
    assert [line.split()[:2] for line in me.cli("wait", *names).out.splitlines()[1:]] == [
        [box["name"], box["status"]] for box in boxes
    ]
    receipt = boxes[0]["run"]
    assert boxes[0]["cost_usd"] == pytest.approx(2 * TURN_COST) and receipt["tokens"]["output"] == 40
    assert [(ask["question"], ask["answer"]) for ask in receipt["asks"]] == [("Sure", "quite")]
    assert receipt["files"] == [{"path": "answer", "change": "added"}] and "Be terse." in script.requests[0].text
    assert "make test: failed" in me.cli("show try-3").ok() and me.events("try-3")[-1]["result"] == "attempted"


def test_at_its_budget_a_run_waits_for_the_owner(me, api):
    script = api.script(*[bash("true")] * 5, say("never"))
    (name,) = me.cli(f"delegate --agent --max-cost {TURN_COST * 0.9:f}", script).ok().split()
    first = me.await_ask("budget")
    assert len(script.requests) == 1 and me.box(name)["status"] == "needs-you"
    me.cli("answer", first["id"], "1").ok()
    me.cli("answer", me.await_ask(f"budget of ${2 * TURN_COST:g}")["id"], "stop").ok()
    (box,) = settled(me, name)
    assert len(script.requests) == 2 and box["cost_usd"] == pytest.approx(2 * TURN_COST) and box["status"] != "done"


def test_a_budget_has_no_back_door_and_its_question_ends_with_the_run(me, api):
    script = api.script(say("paid for"))
    body = json.dumps({"model": "claude-sonnet-5-6", "messages": [{"role": "user", "content": script.tag}]})
    call = f"curl -s -d '{body}' $ANTHROPIC_BASE_URL/v1/messages?count_tokens"
    (name,) = me.cli("delegate --max-cost 0.0001 -", stdin=f"{call}; {call}").ok().split()
    me.await_ask("budget")
    me.cli("stop", name).ok()
    assert settled(me, name)[0]["status"] == "cancelled" and me.json("asks") == [] and len(script.requests) == 1


def test_a_subscription_limit_keeps_the_box_and_continue_goes_on(me, api):
    limits = [LIMIT]
    script = api.script(
        bash("echo a > first"),
        lambda _: limits.pop() if limits else bash("echo b > second"),
        say("whole"),
        say("whole"),
    )
    box = delegated(me, "--agent", script)
    assert (box["state"], box["status"]) == ("suspended", "rate-limited")
    assert box["run"]["resets_at"].startswith("2096-10-02") and "2096-10-02" in box["message"]
    me.cli("continue", box["name"]).ok()
    (box,) = settled(me, box["name"])
    assert (box["state"], box["result"]) == ("archived", "whole")
    assert [it["path"] for it in box["run"]["files"]] == ["first", "second"]
