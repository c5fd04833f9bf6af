"""When boxes sleep, wake and expire."""

import pytest

from tests.support.receipts import settled

pytestmark = pytest.mark.daemon(idle_suspend="20")


def states(person):
    return {box["name"]: box["state"] for box in person.json("ps")}


def test_an_idle_box_sleeps_after_the_set_time_and_wakes_whole(alice, daemon):
    alice.ssh("box", "echo kept > /dev/shm/file").ok()
    daemon.sleep(19)
    assert states(alice) == {"box": "running"}
    daemon.sleep(12)
    assert states(alice) == {"box": "suspended"} and alice.ssh("box", "cat /dev/shm/file").ok() == "kept\n"


@pytest.mark.parametrize(
    ("login", "command"),
    [
        ("box", "sleep 600"),
        ("box", "spin &"),
        ("box", "box-guest agent sleep 600 &"),
        ("box", "box-guest ask Client"),
        ("box", "box-guest agent 'box-guest ask Aside & sleep 1; model; sleep 600' &"),
        ("box", "box-guest agent box-guest ask One & box-guest agent sleep 600 &"),
        ("cli", "extend box --always-on"),
        ("cli", "session start box sleep 600"),
        ("cli", "attach box --keep-alive"),
    ],
)
def test_what_keeps_a_box_awake(me, daemon, login, command):
    me.ssh("box:claude", "true").ok()
    with me.start(login, command):
        daemon.sleep(90)
        assert states(me) == {"box": "running"}


def test_looking_at_a_box_does_not_keep_it_awake_or_wake_it(me):
    me.ssh("box:claude", "box-guest agent true").ok()
    me.eventually(lambda: me.cli("log box").ok() and me.json("show box")["state"] == "suspended", "it sleep")
    assert me.cli("wait box").ok() and states(me) == {"box": "suspended"}


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
@pytest.mark.parametrize("way", ["delegate --name box --agent", "session start box"])
def test_an_agent_that_only_waits_sleeps_until_its_answer(me, daemon, way, restart):
    if way.startswith("session"):
        me.ssh("box:claude", "true").ok()
    me.cli(way, "model; box-guest ask Awake; say good morning").ok()
    ask = me.await_ask("Awake")
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    me.await_box("box", state="suspended", status="needs-you")
    me.cli("answer", ask["id"], "yes").ok()
    assert settled(me, "box")[0]["result"] == "good morning"


def test_a_new_daemon_knows_that_a_question_is_in_the_background(me, daemon):
    me.cli("delegate --name box --agent box-guest ask Aside & sleep 1; model; sleep 600").ok()
    me.eventually(lambda: daemon.model_requests, "its request")
    daemon.kill()
    daemon.start().sleep(90)
    assert states(me) == {"box": "running"}


def test_a_question_times_out_in_a_sleeping_box(me):
    me.ssh("idle", "box-guest ask Late --timeout 60 --default none > answer &").ok()
    me.await_ask("Late")
    me.await_box("idle", state="suspended")
    me.await_box("idle", state="running")
    assert me.ssh("idle", "sleep 1; cat answer").ok() == "none\n"


def test_a_run_times_out_in_a_sleeping_box(me):
    me.cli("delegate --name job --timeout 100 sleep 1000").ok()
    me.await_box("job", state="running", log=True)
    me.cli("suspend job").ok()
    assert settled(me, "job")[0]["status"] == "timed-out"


def test_an_answer_that_comes_as_the_box_falls_asleep_is_not_slept_through(me, daemon):
    me.cli("delegate --name job box-guest ask Anyone").ok()
    ask, who, answering = me.await_ask("Anyone"), me.principal, []

    def answer_during_the_suspend(effect):
        if effect == "suspend" and not answering:
            answering.append(daemon.loop.create_task(daemon.fleet.inbox.answer(who, ask["id"], "yes")))

    daemon.on_effect = answer_during_the_suspend
    assert settled(me, "job")[0]["result"] == "yes" and answering


@pytest.mark.daemon(keeps_memory=False, idle_suspend="20")
def test_where_a_suspend_ends_processes_any_process_keeps_the_box_awake(alice, daemon):
    alice.ssh("server", "sleep 600 &").ok()
    alice.ssh("empty", "true").ok()
    daemon.sleep(90)
    assert states(alice) == {"server": "running", "empty": "suspended"}
    assert "from its disk (it was suspended while idle, which ends its processes)" in alice.ssh("empty", "true").err


@pytest.mark.daemon(memory_gb=2, warm=1)
def test_at_capacity_idle_boxes_make_room_and_working_ones_do_not(alice):
    alice.ssh("first::small", "echo kept > /dev/shm/file").ok()
    with alice.start("second::small", "echo in; sleep 600") as client:
        alice.eventually(lambda: client.stdout, "the client get in")
        alice.cli("new third --size small --always-on").ok()
        assert [box["state"] for box in alice.json("ps")] == ["suspended", "running", "running"]
        refused = alice.cli("new fourth --size small")
        assert refused.status == 75 and "no room" in refused.err and alice.box("fourth") is None
        assert "no room" in alice.ssh("first", "true").err
    alice.cli("rm second").ok()
    assert alice.ssh("first", "cat /dev/shm/file").ok() == "kept\n"


@pytest.mark.daemon(memory_gb=4)
def test_the_box_that_has_been_idle_for_longest_makes_room(alice, daemon):
    for name in ("a", "b", "a", "c"):
        alice.ssh(name, "true").ok()
        daemon.sleep(1)
    assert states(alice) == {"a": "running", "b": "suspended", "c": "running"}


def test_a_host_short_of_memory_suspends_a_working_box_and_says_so_until_it_has_some(alice, daemon):
    alice.cli("delegate --name job sleep 20; echo finished").ok()
    alice.await_box("job", log=True)
    daemon.spare_memory = -1
    assert alice.await_box("job", state="suspended")["message"] == "suspended until the host has memory for it"
    daemon.spare_memory = 8 << 30
    assert alice.await_box("job", state="running")["message"] == "" and settled(alice, "job")[0]["result"] == "finished"


def test_a_ttl_suspends_even_a_box_in_use_and_extend_moves_it(alice):
    alice.cli("new timed --ttl 1h").ok()
    with alice.start("timed", "echo in; sleep 600") as client:
        alice.eventually(lambda: client.stdout, "the client get in")
        alice.cli("extend timed --ttl 0.2").ok()
        assert "--ttl" in client.result().err
    alice.await_box("timed", state="suspended")
    alice.cli("resume timed").ok()
    alice.cli("extend timed --always-on").ok()
    shown = alice.json("show timed")
    assert (shown["state"], shown["always_on"], shown["suspend_at"]) == ("running", True, None)


def test_delete_after_holds_across_a_dead_client_and_a_dead_daemon(alice, daemon):
    with alice.start("cli", "new doomed --delete-after 50") as client:
        alice.eventually(lambda: b"making doomed" in client.stderr, "it begin")
    alice.eventually(lambda: '"delete_at": "' in alice.cli("show doomed --json").out, "it be made")
    daemon.kill()
    daemon.start().sleep(45)
    assert alice.box("doomed")
    daemon.sleep(6)
    assert alice.box("doomed") is None and not daemon.host.running
    assert [box["name"] for box in alice.json("trash ls")] == ["doomed"]


def test_never_takes_a_deletion_back(alice, daemon):
    alice.cli("new box --delete-after 10").ok()
    alice.cli("extend box --delete-after never").ok()
    daemon.sleep(60)
    assert alice.box("box")


def test_a_deadline_is_met_soon_after_the_host_has_slept_through_it(alice, daemon):
    alice.cli("new box --delete-after 2d").ok()
    daemon.loop.skipped += 3 * 86400
    daemon.sleep(31)
    assert alice.box("box") is None
