"""What a new daemon makes of what the last one left."""

from datetime import datetime

import pytest

from tests.support.receipts import lines, settled


def took(box):
    start, end = (datetime.fromisoformat(box["run"][it]) for it in ("started_at", "ended_at"))
    return round((end - start).total_seconds())


def down(daemon, how, seconds):
    getattr(daemon, how)()
    daemon.sleep(seconds)
    daemon.start()


@pytest.mark.parametrize(
    ("seconds", "status", "length"), [(5, "done", 5), (10, "timed-out", 10), (600, "timed-out", 13)]
)
def test_a_run_is_judged_by_when_it_ended_and_not_by_when_a_daemon_saw_it(alice, daemon, seconds, status, length):
    alice.cli("delegate --name job --timeout 8 sleep", seconds).ok()
    alice.await_box("job", log=True)
    daemon.sleep(1)
    down(daemon, "kill", 12)
    (box,) = settled(alice, "job")
    assert (box["status"], took(box)) == (status, length)


@pytest.mark.parametrize(("seconds", "status"), [(5, "done"), (10, "timed-out")])
def test_the_time_for_which_a_stopped_daemon_had_a_box_suspended_is_not_counted(alice, daemon, seconds, status):
    alice.cli("delegate --name job --timeout 8 sleep", seconds).ok()
    alice.await_box("job", log=True)
    down(daemon, "stop", 60)
    assert settled(alice, "job")[0]["status"] == status


def test_a_box_cannot_backdate_an_end_that_the_daemon_saw_had_not_come(alice, daemon):
    alice.cli("delegate --name job --timeout 8 sleep 600").ok()
    alice.await_box("job", log=True)
    (guest := alice.guest("job")).is_deaf = True
    daemon.sleep(10)
    (job,) = guest.jobs.values()
    job.ending, job.ended_at = {"exit": 0, "errors": ""}, 1
    guest.disconnect()
    assert settled(alice, "job")[0]["status"] == "timed-out"


def test_a_box_that_ignores_a_stop_does_not_hold_it_up(alice):
    alice.cli("delegate --name job sleep 600").ok()
    alice.await_box("job", log=True)
    alice.guest("job").is_deaf = True
    assert "did not confirm the stop" in alice.cli("stop job").ok()


@pytest.mark.parametrize("how", ["kill", "stop"])
def test_a_transcript_has_no_gap_and_no_repeat(alice, daemon, how):
    alice.cli("delegate --name job", "; ".join(f"echo {number}; sleep 1" for number in range(12))).ok()
    for _ in range(3):
        daemon.sleep(2)
        down(daemon, how, 1)
    assert settled(alice, "job")[0]["status"] == "done" and lines(alice, "job") == list(map(str, range(12)))


def test_a_stopping_daemon_suspends_all_and_the_next_wakes_those_that_were_working(alice, daemon):
    alice.ssh("resting", "echo kept > /dev/shm/file").ok()
    alice.ssh("loaded", "spin &").ok()
    alice.cli("new pinned --always-on").ok()
    alice.cli("delegate --name working sleep 600").ok()
    alice.await_box("working", log=True)
    daemon.stop()
    assert not daemon.host.running
    daemon.start().sleep(5)
    assert [box["name"] for box in alice.json("ps") if box["state"] == "running"] == ["loaded", "pinned", "working"]
    assert alice.ssh("resting", "cat /dev/shm/file").ok() == "kept\n"


def test_a_box_that_ended_while_the_daemon_was_down_is_off_and_its_run_failed(me, daemon):
    me.ssh("box:claude", "box-guest agent 'sleep 5; sudo poweroff' &").ok()
    me.await_box("box", log=True)
    down(daemon, "kill", 10)
    box = me.await_box("box", status="failed")
    assert (box["state"], box["message"]) == ("off", "the run was cut short: the box ended while the daemon was down")


def test_a_box_whose_memory_is_lost_boots_from_its_disk_and_says_so(alice, daemon):
    alice.ssh("box", "echo kept > file").ok()
    alice.cli("suspend box").ok()
    daemon.host.saved.clear()
    woken = alice.ssh("box", "cat file")
    assert (
        woken.ok() == "kept\n"
        and "boots from its disk" in woken.err
        and "processes are lost" in alice.box("box")["message"]
    )


def test_a_full_disk_delays_a_runs_record_and_loses_nothing(alice, daemon):
    alice.cli("delegate --name job sleep 3; echo work > made; echo finished").ok()
    alice.await_box("job", log=True)
    daemon.sleep(1)
    daemon.database_is_full = True
    daemon.sleep(20)
    assert alice.box("job")["status"] == "working"
    daemon.database_is_full = False
    assert settled(alice, "job")[0]["result"] == "finished" and "+work" in alice.cli("diff job").ok()


def test_a_box_that_ends_on_a_full_disk_is_recorded_once_there_is_room(alice, daemon):
    alice.ssh("box", "true").ok()
    daemon.database_is_full = True
    alice.guest("box").end_machine("the box was killed")
    daemon.sleep(20)
    daemon.database_is_full = False
    assert alice.await_box("box", state="off")["message"] == "the box was killed"


def kill_during(daemon, person, command, nth):
    """Returns whether the command was acknowledged before the daemon's nth effect, at which it was killed."""
    daemon.kill_at = daemon.effects + nth
    done = person.cli(command)
    daemon.kill_at = None
    if daemon.is_dead:
        daemon.start()
    return done.status == 0


@pytest.mark.parametrize(
    "command", ["new other", "fork box other", "snapshot save box saved", "suspend box", "restart box"]
)
def test_a_kill_at_any_step_of_a_command_leaves_the_box_whole_and_no_stray_files(alice, daemon, command):
    alice.ssh("box", "echo kept > file").ok()
    for nth in range(1, 1000, 3):
        acknowledged = kill_during(daemon, alice, command, nth)
        assert alice.ssh("box", "cat file").ok() == "kept\n"
        boxes, snapshots = alice.json("ps"), alice.json("snapshot ls")
        assert {path.name for path in daemon.state.glob("boxes/*")} == {box["id"] for box in boxes}
        assert len(list(daemon.state.glob("snapshots/*"))) == len(snapshots)
        if acknowledged or boxes[1:] or snapshots:
            break
    assert 3 < nth < 990


def test_a_kill_at_any_step_of_a_purge_leaves_the_box_whole_or_gone(alice, daemon):
    for nth in range(1, 1000, 2):
        alice.ssh("box", "echo kept > file").ok()
        acknowledged = kill_during(daemon, alice, "rm --purge box", nth)
        if alice.box("box"):
            assert not acknowledged and alice.ssh("box", "cat file").ok() == "kept\n"
        else:
            assert not list(daemon.state.glob("boxes/*")) and not daemon.host.running
        if acknowledged:
            break
    assert 3 < nth < 990
