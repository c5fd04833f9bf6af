"""The main job: the real Claude Code in a real VM, over the real ssh. Only the model is scripted."""

import json
import re

import pytest

from tests.support.daemon import finished
from tests.support.model_api import bash, say, use
from tests.support.scenarios import out_of_memory
from tests.support.waiting import eventually

TOKEN = "sk-ant-oat01-made-up-for-alice"
BOX = "fixer:claude-code"
DEPLOY_KEY = 'p@ss"wo\\rd/é\nsecond line of the key'
DRIVER = "vm"


@pytest.fixture(scope="module")
def owner(alice):
    alice.set_secret("CLAUDE_CODE_OAUTH_TOKEN", f"{TOKEN[:12]}\r\n  {TOKEN[12:]}\r\n")
    alice.set_secret("DEPLOY_KEY", DEPLOY_KEY + "\n")
    alice.ssh(BOX, "echo 'def fetch(): return get()' > api.py").ok()
    return alice


def test_the_agent_edits_runs_asks_and_finishes(owner, api, daemon):
    script = api.script(
        [say("I will read the file first."), use("Read", file_path="/home/dev/api.py")],
        use("Edit", file_path="/home/dev/api.py", old_string="get()", new_string="retry(get)"),
        bash("box-guest status working testing && python3 -m py_compile api.py && env && cat /proc/$PPID/environ"),
        bash('box-guest ask "How many retries?" --options "Three,Five"'),
        lambda request: say(f"Added retries: {request.tool_results[-1]}"),
    )
    task = f'add retry logic to api.py; don\'t touch get() [really] > "ever" & run the $TESTS {script}'
    with owner.start(BOX, "box-guest", "agent", task, "--out", "out/result.txt") as client:
        ask = owner.await_ask("How many retries?")
        assert (ask["box"], ask["kind"], ask["options"]) == ("fixer", "choice", ["Three", "Five"])
        assert (owner.box("fixer")["status"], owner.box("fixer")["message"]) == ("needs-you", "How many retries?")
        owner.cli("answer", ask["id"], "five").ok()
        run = finished(client)

    *story, outcome = run.ok().splitlines()
    assert story[:3] == ["I will read the file first.", "  → Read /home/dev/api.py", "  → Edit /home/dev/api.py"]
    assert story[-1] == "Added retries: Five"
    assert re.fullmatch(r"✓ done in \w+, \$0\.\d+", outcome)
    assert re.match(r"hopd: run 1 continues if you disconnect.* log fixer --follow .* stop fixer\n", run.err)
    assert (
        owner.ssh("fixer", "cat api.py out/result.txt").ok() == "def fetch(): return retry(get)\nAdded retries: Five\n"
    )

    first = script.requests[0]
    assert task in first.text
    assert "box-guest ask" in first.text and "box-guest status" in first.text
    assert {"Agent", "Bash", "Edit", "Glob", "Grep", "Read", "Skill", "Write"} <= set(first.tools)
    assert {request.headers["authorization"] for request in script.requests} == {f"Bearer {TOKEN}"}
    assert "oauth-2025-04-20" in first.headers["anthropic-beta"] and "x-api-key" not in first.headers
    seen_in_the_box = script.requests[3].tool_results[-1]
    assert DEPLOY_KEY in seen_in_the_box and TOKEN not in seen_in_the_box

    box = owner.box("fixer")
    assert (box["status"], box["exit_code"], box["task"], box["result"]) == ("done", 0, task, "Added retries: Five")
    assert box["log"] is True and box["cost_usd"] > 0
    page = owner.json("log", "fixer")
    assert [event["seq"] for event in page["events"]] == list(range(page["next"])) and not page["truncated"]
    events = [json.loads(event["data"]) for event in page["events"]]
    assert events[-1]["result"] == "Added retries: Five"
    assert "DEPLOY_KEY=[secret:DEPLOY_KEY]" in json.dumps(events)
    assert owner.json("log", "fixer", "--from", 3)["events"] == page["events"][3:]
    assert owner.cli("log", "fixer").ok().endswith(run.out)
    for value in (TOKEN, "p@ss", "second line of the key"):
        assert value.encode() not in daemon.stored_bytes()


def test_in_a_small_box_the_agent_outlives_what_it_started(owner, api):
    out_of_memory(owner, api)


def test_a_run_outlives_its_client_and_stop_ends_all_its_children(owner, api):
    script = api.script(
        bash("box-guest ask 'Client gone?'"),
        bash("setsid sleep 7001 >/dev/null 2>&1 & sudo sleep 7002 & box-guest ask 'Never answered?'"),
    )
    with owner.start("fixer", "box-guest agent", script):
        ask = owner.await_ask("Client gone?")
    owner.cli("answer", ask["id"], "yes, it's gone").ok()
    owner.await_ask("Never answered?")
    assert script.requests[-1].tool_results == ["yes, it's gone"]
    eventually(lambda: owner.ssh("fixer", "pgrep -cx sleep").out == "2\n", "both children")

    with owner.start("cli", "log fixer --follow") as follower:
        assert follower.stdout.readline().startswith(b"run ")
        assert "cancelled" in owner.cli("stop fixer").ok()
        assert finished(follower).ok().splitlines()[-1].startswith("■ cancelled")
    assert owner.ssh("fixer", "pgrep -a 'sleep|claude'").out == ""
    assert owner.json("asks") == []
    owner.ssh("fixer", "box-guest status done").ok()
    assert (owner.box("fixer")["status"], owner.box("fixer")["exit_code"]) == ("cancelled", 130)


@pytest.mark.parametrize("options", [(), ("--in-box",)])
def test_an_api_key_pays_from_outside_the_box_or_inside(owner, api, daemon, options):
    key = f"sk-ant-api03-made-up{len(options)}"
    owner.set_secret("ANTHROPIC_API_KEY", key, "-w", "default", *options)
    try:
        script = api.script(bash("echo key=$ANTHROPIC_API_KEY"), say("ok"))
        owner.ssh("fixer", "box-guest agent", script).ok()
    finally:
        owner.cli("secret rm -w default ANTHROPIC_API_KEY").ok()
    assert script.requests[-1].tool_results == [f"key={key if options else ''}"]
    assert script.requests[0].headers["x-api-key"] == key and "authorization" not in script.requests[0].headers
    assert key.encode() not in daemon.stored_bytes()


@pytest.mark.parametrize("name", ["ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"])
def test_a_rejected_credential_fails_without_retries(owner, api, name):
    owner.set_secret(name, "sk-ant-rejected", "-w", "default")
    before = len(api.requests)
    try:
        run = owner.ssh("fixer", "box-guest agent anything")
    finally:
        owner.cli("secret rm -w default", name).ok()
    assert run.status == 1
    assert f"rejected the credential — set a valid one with ssh cli@HOST secret set -w default {name}" in run.err
    assert 1 <= len(api.requests) - before <= 3
    assert owner.box("fixer")["status"] == "failed"


def test_the_image_has_its_tools(owner):
    versions = owner.ssh(
        "fixer", "node -v && rg -V && gcc --version && python3 -m pip -V && npm config get prefix"
    ).ok()
    assert versions.startswith("v24.") and versions.endswith("/usr/local\n")


def test_rm_removes_the_box_and_its_transcripts(owner, daemon):
    box_id = owner.box("fixer")["id"]
    refused = owner.ssh("fixer", "box-guest agent --effort extreme anything")
    assert refused.status == 2 and "'extreme'" in refused.err and "xhigh" in refused.err
    assert owner.cli("rm fixer").ok() == "removed fixer\n"
    owner.cli("log fixer").refused(3)
    assert not list(daemon.state.rglob(box_id))
    eventually(lambda: not daemon.machine_processes(box_id), "the VM end")
