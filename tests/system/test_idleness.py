"""Sleep follows the work."""

import psutil
import pytest

from tests.support.daemon import daemon_at_work
from tests.support.model_api import bash, say
from tests.support.stand_in import install, start_run


@pytest.fixture(scope="module")
def daemon(api):
    with daemon_at_work(api.url, "--idle-suspend", "2") as it:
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


def test_a_question_times_out_in_a_sleeping_box(me):
    me.ssh("idle:claude:small", "nohup box-guest ask Late --timeout 15 --default none > answer 2>/dev/null &").ok()
    me.await_ask("Late")
    me.cli("suspend idle").ok()
    me.await_box("idle", state="running")
    assert me.ssh("idle", "until [ -s answer ]; do sleep 0.1; done; cat answer").ok() == "none\n"


def test_at_capacity_idle_boxes_make_room_and_working_ones_do_not(own_daemon):
    room_for_two = 2.5 * 2**30 / psutil.virtual_memory().total
    daemon = own_daemon("--overcommit", str(room_for_two), "--warm", "1").start()
    person = daemon.person("alice")
    person.ssh("first::small", "echo kept > /dev/shm/file").ok()
    with person.start("second::small", "echo in; sleep 600") as client:
        client.stdout.readline()
        person.cli("new third --size small --always-on").ok()
        assert [box["state"] for box in person.json("ps")] == ["suspended", "running", "running"]
        refused = person.cli("new fourth --size small")
        assert refused.status == 75 and "no room" in refused.err and person.box("fourth") is None
        assert "no room" in person.ssh("first", "true").err
    person.cli("rm second").ok()
    assert person.ssh("first", "cat /dev/shm/file").ok() == "kept\n"
