"""The main job: the real Claude Code in a real VM, over the real ssh. Only the model is scripted."""

import json
import re

import pytest

from tests.support.daemon import finished
from tests.support.model_api import bash, say, use
from tests.support.scenarios import out_of_memory
from tests.support.waiting import eventually

TOKEN = "sk-ant-oat01-made-up-for-alice"
BOX = "fixer:claude-code:small"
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


@pytest.mark.extended
def test_in_a_small_box_the_agent_outlives_what_it_started(owner, api):
    """test_agent_endurance.py has this for containers."""
    out_of_memory(owner, api)


def test_a_purge_removes_the_box_and_its_transcripts(owner, daemon):
    box_id = owner.box("fixer")["id"]
    refused = owner.ssh("fixer", "box-guest agent --effort extreme anything")
    assert refused.status == 2 and "'extreme'" in refused.err and "xhigh" in refused.err
    assert owner.cli("rm --purge fixer").ok() == "removed fixer\n"
    owner.cli("log fixer").refused(3)
    assert not list(daemon.state.rglob(box_id))
    eventually(lambda: not daemon.machine_processes(box_id), "the VM end")
