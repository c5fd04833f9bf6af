"""Delegated tasks: their endings, their checks, the queue, and when a disk is freed."""

import json

import pytest

from tests.support.receipts import delegated, lines, settled


def test_a_task_runs_and_its_box_is_archived_with_its_diff(me, daemon):
    box = delegated(me, "--name job echo work > made; echo finished")
    assert (box["state"], box["status"], box["exit_code"], box["result"]) == ("archived", "done", 0, "finished")
    assert box["run"]["files"] == [{"path": "made", "change": "added"}] and "+work" in me.cli("diff job").ok()
    assert not daemon.layout.box(box["id"]).exists() and not daemon.host.running
    me.cli("resume job").refused(4, "is archived")
    me.ssh("job", "true").refused(125, "is archived")
    me.cli("rm --purge job").ok()
    assert not list(daemon.state.rglob(box["id"]))


@pytest.mark.parametrize(
    ("words", "status", "message", "check"),
    [
        ("true", "done", "", None),
        ("exit 3", "failed", "the command exited with status 3", None),
        ("echo first; echo last; exit 3", "failed", "the command exited with status 3: last", None),
        ("--timeout 5 sleep 6", "timed-out", "the command ran past its --timeout", None),
        ("--timeout 5 sleep 4", "done", "", None),
        ("--check true -- true", "done", "", "passed"),
        ("--check exit 2 -- true", "failed", "the check `exit 2` exited with status 2", "failed"),
        ("--check true -- exit 3", "failed", "the command exited with status 3", "not run"),
        ("--timeout 5 --check sleep 9 -- true", "failed", "the check `sleep 9` ran past its --timeout", "failed"),
        ("--check test -e made -- touch made", "done", "", "passed"),
        ("--agent say hello", "done", "", None),
        ("--agent exit 1", "failed", "it failed with 1", None),
        ("--cwd nosuch true", "failed", "the working folder cannot be used: nosuch: No such file or directory", None),
    ],
)
@pytest.mark.parametrize("keeps_memory", [True, False], ids=["vm", "container"])
def test_each_ending_has_its_status_and_frees_the_disk(own_daemon, keeps_memory, words, status, message, check):
    daemon = own_daemon(keeps_memory=keeps_memory).start()
    (me := daemon.person("alice")).set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    box = delegated(me, words)
    assert (box["state"], box["status"], box["message"]) == ("archived", status, message)
    assert (check and box["run"]["check"]["state"]) == check and not list(daemon.state.glob("boxes/*"))


def test_what_the_check_builds_is_not_in_the_diff(me):
    box = delegated(me, "--check echo built > out -- echo work > made")
    assert [it["path"] for it in box["run"]["files"]] == ["made"] and "built" not in me.cli("diff", box["name"]).ok()


@pytest.mark.parametrize(
    ("task", "status", "why"),
    [
        ("touch stash", "done", "in a stash"),
        ("touch unreadable", "failed", "could not be saved (unreadable: Permission denied)"),
    ],
)
def test_a_box_whose_work_cannot_all_be_saved_is_kept(me, task, status, why):
    box = delegated(me, f"echo work > made; {task}")
    assert (box["state"], box["status"]) == ("suspended", status) and why in box["message"]
    assert len(me.json("digest")["ready"]) == (status == "done")
    assert me.ssh(box["name"], "cat made").ok() == "work\n"


def test_keep_suspends_the_box_instead(me):
    box = delegated(me, "--keep echo work > made")
    assert (box["state"], box["message"]) == ("suspended", "") and me.ssh(box["name"], "cat made").ok() == "work\n"


def start_checking(me):
    me.cli("delegate --name job --check sleep 15 -- echo work > made").ok()
    me.eventually(lambda: (run := me.json("show job")["run"]) and run["check"]["state"] == "running", "the check")


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
def test_a_visit_during_the_check_keeps_the_box_whatever_becomes_of_the_daemon(me, daemon, restart):
    start_checking(me)
    me.ssh("job", "echo precious > mine").ok()
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    assert settled(me, "job")[0]["message"] == "the box was kept, because it was used after its diff was saved"
    assert me.ssh("job", "cat mine").ok() == "precious\n"


def test_a_client_that_came_before_the_save_and_left_with_the_daemon_keeps_the_box(me, daemon):
    me.cli("delegate --name job --check sleep 15 -- sleep 5").ok()
    me.await_box("job", state="running")
    me.start("job", "sleep 10; echo precious > mine; sleep 600")
    me.eventually(lambda: me.guest("job").read("mine"), "the client write")
    daemon.kill()
    daemon.start()
    assert "kept, because" in settled(me, "job")[0]["message"] and me.ssh("job", "cat mine").ok() == "precious\n"


@pytest.mark.daemon(keeps_memory=False)
def test_a_visit_before_the_run_keeps_the_box(me, daemon):
    daemon.host.boot_time = 5
    me.cli("delegate --name job sleep 5").ok()
    me.await_box("job", state="starting")
    me.ssh("job", "echo precious > mine").ok()
    assert settled(me, "job")[0]["message"] == "the box was kept, because it was used before its run began"
    assert me.ssh("job", "cat mine").ok() == "precious\n"


def test_what_a_visitor_wrote_before_the_save_is_in_the_diff(me):
    me.cli("delegate --name job sleep 5").ok()
    me.eventually(lambda: me.box("job")["log"], "its run")
    me.ssh("job", "echo early > mine").ok()
    assert settled(me, "job")[0]["state"] == "archived" and "+early" in me.cli("diff job").ok()


def test_a_box_that_is_in_use_at_the_end_stays_running(me):
    me.cli("delegate --name job sleep 5").ok()
    me.await_box("job", state="running")
    with me.start("job", "sleep 600"):
        (box,) = settled(me, "job")
    assert (box["state"], box["message"]) == ("running", "the box was kept, because it is in use")


def test_a_box_with_a_session_is_kept(me):
    me.cli("delegate --agent --name job sleep 5").ok()
    me.await_box("job", state="running")
    me.cli("session start job").ok()
    assert settled(me, "job")[0]["message"] == "the box was kept, because it is in use"


def test_stop_keeps_what_was_done(me):
    me.cli("delegate --name job echo half > work; echo begun; sleep 600").ok()
    with me.start("cli", "log job --follow") as follower:
        me.eventually(lambda: b"begun\n" in follower.stdout, "it begin")
        assert "cancelled" in me.cli("stop job").ok() and "cancelled" in follower.result().ok()
    assert (me.box("job")["state"], me.box("job")["status"]) == ("archived", "cancelled")
    assert "+half" in me.cli("diff job").ok() and lines(me, "job") == ["begun"]
    me.cli("stop job").refused(3, "no run under way")


def test_a_stop_during_the_check_cancels_it(me):
    start_checking(me)
    assert "sleep 15: running (log job --run 2)" in me.cli("show job").ok()
    me.cli("stop job").ok()
    box = me.json("show job")
    assert (box["status"], box["message"], box["state"]) == ("cancelled", "stopped during the check", "archived")
    assert (box["run"]["check"]["state"], box["run"]["check"]["passed"]) == ("cancelled", None)
    assert "+work" in me.cli("diff job").ok()


@pytest.mark.parametrize(
    ("check", "status", "message"), [("--check true --", "cancelled", "stopped before the check"), ("", "done", "")]
)
def test_a_stop_during_the_save_lets_it_finish(me, check, status, message):
    me.cli("delegate --name job", check, "echo work > made").ok()
    me.eventually(lambda: me.box("job")["exit_code"] == 0, "its run end")
    me.cli("stop job").ok()
    assert (me.box("job")["status"], me.box("job")["message"]) == (status, message)
    assert "+work" in me.cli("diff job").ok()


def test_a_task_that_is_asleep_is_woken_to_be_stopped(me):
    me.cli("delegate --name job echo half > work; sleep 600").ok()
    me.eventually(lambda: me.box("job")["log"], "its run")
    me.cli("suspend job").ok()
    me.cli("stop job").ok()
    assert me.box("job")["status"] == "cancelled" and "+half" in me.cli("diff job").ok()


def test_a_box_that_powers_off_fails_and_its_work_is_saved(me):
    box = delegated(me, "echo half > work; sudo poweroff")
    assert box["message"] == (
        "the run was cut short: the box was powered off; the box was kept, because the task had not finished"
    )
    assert box["exit_code"] == 125
    assert "+half" in me.cli("diff", box["name"]).ok()


@pytest.mark.parametrize("keeps_memory", [True, False], ids=["template", "box"])
def test_a_task_whose_box_cannot_boot_fails_with_the_cause(own_daemon, keeps_memory):
    daemon = own_daemon(keeps_memory=keeps_memory).start()
    daemon.host.fails_to_boot = True
    box = delegated(daemon.person("alice"), "true")
    assert (box["state"], box["status"], box["message"]) == ("archived", "failed", "the fake host is broken")


def test_copies_of_a_fork_share_one_start_which_goes_with_the_last_of_them(me, daemon):
    me.ssh("source", "echo warm > /dev/shm/cache; echo disk > file").ok()
    names = me.cli("delegate --fork source --name try --copies 3 cat file /dev/shm/cache > seen").ok().split()
    me.ssh("source", "echo later > file").ok()
    assert [box["name"] for box in settled(me, *names)] == ["try-1", "try-2", "try-3"]
    assert all(me.cli("diff", name).ok().endswith("+disk\n+warm\n") for name in names)
    for name in names:
        assert len(list(daemon.state.glob("snapshots/*"))) == 1
        me.cli("rm --purge", name).ok()
    assert not list(daemon.state.glob("snapshots/*"))


def test_a_rate_limit_keeps_the_box_and_continue_saves_and_checks_again(me):
    box = delegated(me, "--name job --agent --check test -e second -- echo a > first; limit")
    assert (box["state"], box["status"], box["run"]["check"]["state"]) == ("suspended", "rate-limited", "not run")
    me.cli("continue job touch second").ok()
    assert me.box("job")["status"] == "working"
    (box,) = settled(me, "job")
    assert (box["state"], box["message"], box["run"]["check"]["state"]) == ("archived", "", "passed")
    assert [it["path"] for it in box["run"]["files"]] == ["first", "second"]


def test_continue_is_refused_unless_there_is_a_conversation_at_rest(me):
    me.cli("continue", delegated(me, "--keep true")["name"]).refused(3, "no conversation")
    me.cli("continue", delegated(me, "true")["name"]).refused(3, "no conversation")
    me.cli("delegate --name job --agent --keep --check sleep 9 -- sleep 9").ok()
    for number in (1, 2):
        me.eventually(lambda number=number: me.cli("log job --json --run", number).status == 0, "the run")
        me.cli("continue job").refused(4, "still at work")


@pytest.mark.daemon(memory_gb=3)
def test_past_capacity_tasks_queue_in_order_across_restarts(alice, daemon):
    alice.cli("delegate --name a box-guest ask Go && spin").ok()
    for name in "bcde":
        alice.cli("delegate --name", name, "echo", name).ok()
    ask = alice.await_ask("Go")
    assert [box["state"] for box in alice.json("ps")] == ["running"] + ["queued"] * 4
    alice.cli("answer", ask["id"], "yes").ok()
    assert "no room" in alice.eventually(lambda: alice.box("b")["message"], "why it waits")
    assert "is queued" in alice.ssh("b", "true").err
    alice.cli("stop c").ok()
    assert alice.box("c")["message"] == "stopped before the task began"
    for end in (daemon.kill, daemon.stop):
        end()
        daemon.start()
    alice.cli("stop a").ok()
    assert [box["status"] for box in settled(alice, *"bcde")] == ["done", "cancelled", "done", "done"]
    assert [task for task in daemon.host.tasks_run if task.startswith("echo")] == ["echo b", "echo d", "echo e"]


@pytest.mark.daemon(memory_gb=2)
def test_removing_a_queued_fork_frees_its_snapshot_and_holds_up_nothing(alice, daemon):
    alice.cli("new source --always-on").ok()
    alice.cli("delegate --fork source --name gone true").ok()
    alice.cli("delegate --name next true").ok()
    alice.cli("rm --purge gone source").ok()
    assert settled(alice, "next")[0]["status"] == "done" and not list(daemon.state.glob("snapshots/*"))


def test_a_task_waits_in_the_queue_while_the_disk_is_nearly_full(alice, daemon):
    daemon.free_disk = 1 << 20
    alice.cli("delegate --name job true").ok()
    assert "disk is full" in alice.eventually(lambda: alice.box("job")["message"], "why it waits")
    daemon.free_disk = 100 << 30
    assert settled(alice, "job")[0]["message"] == ""


@pytest.mark.daemon(memory_gb=3)
def test_a_size_that_could_never_fit_is_refused_rather_than_queued(alice):
    alice.cli("delegate --size large true").refused(4, "more than this host allows")


def test_wait_goes_on_when_one_of_its_boxes_is_removed(alice):
    alice.cli("delegate --name a sleep 600").ok()
    alice.cli("delegate --name b sleep 30").ok()
    with alice.start("cli", "wait a b") as table, alice.start("cli", "wait a b --json") as receipts:
        alice.await_box("a", state="running")
        alice.cli("rm a").ok()
        rows = [line.split(None, 2)[:2] for line in table.result().out.splitlines()[1:]]
        assert (table.status, rows) == (
            1,
            [["a", "cancelled"], ["b", "done"]],
        ) and "it was removed" in table.result().out
        assert [(it["name"], it["removed"]) for it in json.loads(receipts.result().out)] == [("a", True), ("b", False)]


def test_wait_for_one_box_that_is_removed_finds_nothing(alice):
    alice.cli("delegate --name a sleep 600").ok()
    with alice.start("cli", "wait a") as waiting:
        alice.await_box("a", state="running")
        alice.cli("rm a").ok()
        waiting.result().refused(3, "a was removed")


def test_wait_gives_up_at_its_timeout_and_the_task_goes_on(alice):
    alice.cli("delegate --name a sleep 60").ok()
    alice.cli("wait a --timeout 10").refused(124, "still at work")
    assert settled(alice, "a")[0]["status"] == "done"


@pytest.mark.parametrize(
    ("words", "status", "phrase"),
    [
        ("--agent fix it", 4, "no agent credential"),
        ("--agent --image base fix it", 4, "has no agent"),
        ("--check make test fix it", 2, "put -- before the task"),
        ("--agnet fix it", 2, "did you mean --agent?"),
        ("--copies 0 true", 2, "--copies"),
        ("--max-cost nan true", 2, "--max-cost"),
        ("--model opus true", 2, "add --agent"),
        ("--fork nothing true", 3, "no box"),
        ("--keep", 2, "delegate needs"),
    ],
)
def test_a_bad_delegation_makes_no_box(newcomer, words, status, phrase):
    newcomer.cli("delegate", words).refused(status, phrase)
    assert newcomer.json("ps") == []
