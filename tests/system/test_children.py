"""A box that runs boxes of its own, over its link."""

import json
import signal

import pytest

from tests.support import wheels
from tests.support.daemon import finished, run
from tests.support.model_api import bash, say, use
from tests.support.receipts import delegated

PROJECT = "git init -q app; cd app; echo 0 > base; git add .; git commit -qm Start"
FROM_PYTHON = """
from hopd.client import Hopd, PermissionDeniedError
with Hopd() as hopd, hopd.boxes.create("by-python") as box:
    box.files.write("file", "from its parent")
    print(box.exec("cat file").output, [(it.name, it.info.parent) for it in hopd.boxes.list()])
    try:
        hopd.secrets.list()
    except PermissionDeniedError as error:
        print(error.message)
"""


@pytest.fixture
def me(newcomer):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    yield newcomer
    newcomer.cli("rm", *(box["name"] for box in newcomer.json("ps"))).ok()


def test_claude_code_delegates_two_tasks_waits_and_merges_their_branches(me, api):
    one, two = (api.script(bash(f"echo {it} > {it}; git add .; git commit -qm 'Add {it}'"), say("Done")) for it in "ab")
    parent = api.script(
        bash(f'box-guest fleet delegate --agent --name part-a --fork . --check "test -s a" -- "Write a: {one}"'),
        use("mcp__hopd__box_delegate", task=f"Write b: {two}", agent=True, name="part-b", fork="."),
        bash("box-guest fleet wait part-a part-b"),
        bash("for it in a b; do git pull -q --no-rebase --no-edit part-$it@hopd:app; done; cat a b"),
        say("Merged"),
    )
    me.ssh("source:claude", PROJECT).ok()
    box = delegated(me, f"--name lead --agent --fork source --spawn 2 --check cat a b -- {parent}")
    last = parent.requests[-1]
    assert (box["status"], box["run"]["check"]["output"].split()) == ("done", ["a", "b"]), last.tool_results
    assert "up to 2 boxes of your own" in last.text and "passed" in last.tool_results[2]
    assert "boxes of your own" not in one.requests[0].text and "mcp__hopd" not in json.dumps(
        one.requests[0].body["tools"]
    )
    children = [me.box(name) for name in ("part-a", "part-b")]
    assert [it["parent"] for it in children] == ["lead"] * 2 and "└ part-a" in me.cli("ps").ok()
    assert me.json("show lead")["children_cost_usd"] == pytest.approx(sum(it["cost_usd"] for it in children))


def test_ssh_and_scp_reach_only_its_children_and_a_wait_outlasts_the_daemon(me, daemon):
    for command in ("new parent --spawn 2", "new other"):
        me.cli(command).ok()
    assert me.ssh("parent", "echo 1 > file; scp -q file child@hopd:; ssh child@hopd cat file").ok() == "1\n"
    assert "no box" in me.ssh("parent", "ssh other@hopd true").err
    for box in ("other", "child"):
        me.ssh(box, "box-guest fleet ps").refused(4, "--spawn N")
        assert me.ssh(box, "HOPD_HOST=x box-guest fleet ps; ssh cli@hopd ps").status == 255
    me.ssh("parent", "box-guest fleet delegate --name asks box-guest ask Colour").ok()
    ask = me.await_ask("Colour")
    me.ssh("parent", "(box-guest fleet wait asks --json; echo $?) > waited 2> /dev/null < /dev/null &").ok()
    daemon.stop(signal.SIGKILL)
    daemon.start()
    me.cli("answer", ask["id"], "blue").ok()
    waited = me.eventually(lambda: (it := me.ssh("parent", "cat waited").ok()).endswith("\n0\n") and it, "the wait end")
    assert json.loads(waited.splitlines()[0])[0]["result"].strip() == "blue"


@pytest.mark.extended
def test_the_sdk_needs_no_arguments(me):
    needed = [
        it.name
        for name in ("asyncssh", "cryptography", "cffi", "pycparser", "typing_ext")
        for it in wheels.NEWEST.glob(f"{name}*")
    ]
    packed = run(
        "tar", "-c", "-C", wheels.NEWEST, *needed, "-C", wheels.CHECKOUT, "hopd/__init__.py", "hopd/client"
    ).stdout
    me.cli("new parent --spawn 1").ok()
    me.ssh("parent", "tar -x; python3 -m pip install -q --user --no-index -f . asyncssh", stdin=packed).ok()
    with me.start("parent", "python3 -") as program:
        program.stdin.write(FROM_PYTHON.encode())
        printed = finished(program).ok()
    assert printed == "from its parent [('by-python', 'parent')]\na box may not manage the account\n"


def test_a_vm_forks_itself_in_the_middle_of_the_call(own_daemon):
    me = own_daemon("--driver", "vm").start().person("alice")
    me.cli("new parent --spawn 1").ok()
    assert (
        me.ssh(
            "parent", "echo 1 > /dev/shm/file; box-guest fleet fork . copy >&2; ssh copy@hopd cat /dev/shm/file"
        ).ok()
        == "1\n"
    )
    assert me.ssh("copy", "box-guest fleet ps").status == 4
