"""Sleep follows the work."""

import pytest

from tests.support.daemon import daemon_at_work
from tests.support.model_api import bash, say
from tests.support.stand_in import install, start_run


@pytest.fixture(scope="module")
def daemon(templates, api):
    with daemon_at_work(api.url, "--idle-suspend", "2", templates=templates) as it:
        yield it.start()


@pytest.fixture(scope="module")
def me(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    return alice


def let_an_idle_box_fall_asleep(me):
    """Twice, so that any box as idle as it has had longer than it needs."""
    for _ in range(2):
        me.ssh("idle:claude:small", "true").ok()
        me.await_box("idle", state="suspended")


def test_only_a_box_with_no_client_no_run_and_no_load_is_idle(me):
    install(me, "sleep 600", "quiet:claude:small")
    start_run(me, "quiet")
    me.ssh("busy:claude:small", "nohup sh -c 'while :; do :; done' >/dev/null 2>&1 &").ok()
    me.cli("new pinned --image claude --size small --always-on").ok()
    with me.start("visited:claude:small", "echo in; sleep 600") as client:
        client.stdout.readline()
        let_an_idle_box_fall_asleep(me)
        states = {box["name"]: box["state"] for box in me.json("ps")}
    assert states == dict.fromkeys(("quiet", "busy", "pinned", "visited"), "running") | {"idle": "suspended"}
    me.await_box("visited", state="suspended")
    me.cli("rm quiet busy pinned visited").ok()


def test_an_agent_that_only_waits_sleeps_until_its_answer(me, api):
    script = api.script(
        bash("box-guest ask 'In the background?' >/dev/null 2>&1 & until [ -e go ]; do sleep 1; done"),
        bash("touch started; sleep 600; true"),
        bash("box-guest ask 'Awake?'"),
        lambda request: say(f"It said {request.tool_results[-1]}"),
    )
    with me.start("waiter:claude:small", "box-guest agent", script):
        background = me.await_ask("In the background?")
        me.ssh("waiter", "touch go; until [ -e started ]; do sleep 0.2; done").ok()
    let_an_idle_box_fall_asleep(me)
    assert me.box("waiter")["state"] == "running"

    me.cli("answer", background["id"], "yes").ok()
    me.ssh("waiter", "pkill -fx 'sleep 600'").ok()
    ask = me.await_ask("Awake?")
    me.await_box("waiter", state="suspended", status="needs-you")
    me.cli("answer", ask["id"], "good morning").ok()
    assert me.await_box("waiter", status="done")["result"] == "It said good morning"
