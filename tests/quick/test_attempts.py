"""A task's history: each attempt's own record and save, `retry`, and what a further attempt is made from."""

import json

import pytest

from tests.support.receipts import COST, delegated, settled


def changed(box):
    return [file["path"] for file in box["run"]["files"]]


def again(person, command):
    person.cli(command).ok()
    return settled(person, "job")[0]


def test_each_attempt_has_its_own_prompt_options_result_cost_check_and_save(me, daemon):
    delegated(me, "--agent --name job --check false -- touch first; model; say one")
    box = again(
        me, "continue job --model opus --timeout 1h --check test -e second -- touch second; model; model; say two"
    )
    told = [(it["kind"], it["model"], it["timeout"], it["status"], it["result"]) for it in box["attempts"]]
    assert told == [("first", None, None, "failed", "one"), ("follow-up", "opus", 3600, "done", "two")]
    assert [round(it["cost_usd"] / COST) for it in box["attempts"]] == [1, 2]
    assert [it["check"]["command"] for it in box["attempts"]] == ["false", "test -e second"]
    assert any("opus" in word for word in daemon.host.launches[-2]["argv"])
    first = me.json("show job --attempt 1")
    assert (first["status"], first["result"], first["run"]["check"]["state"]) == ("failed", "one", "failed")
    assert changed(first) == ["first"] and first["cost_usd"] == pytest.approx(COST)
    assert "second" not in me.cli("diff job --attempt 1").ok() and "say one" in me.cli("log job --attempt 1").ok()
    assert "attempt 2  follow-up, done" in me.cli("show job").ok()
    for command in ("show", "diff", "log"):
        me.cli(command, "job --attempt 3").refused(3, "no attempt 3", "1 to 2")
    assert again(me, "continue job --timeout never more")["attempts"][2]["timeout"] is None


def test_an_earlier_attempt_can_be_read_during_a_later_one_and_after_a_failed_save(me):
    delegated(me, "--agent --name job echo precious > first")
    me.cli("continue job box-guest ask Wait; touch unreadable").ok()
    ask = me.await_ask("Wait")
    assert "+precious" in me.cli("diff job --attempt 1").ok() and me.json("show job --attempt 1")["status"] == "done"
    me.cli("answer", ask["id"], "yes").ok()
    assert [it["saved"] for it in settled(me, "job")[0]["attempts"]] == [True, False]
    me.cli("diff job").refused(3, "no saved diff", "--attempt 1")
    assert "+precious" in me.cli("diff job --attempt 1").ok()


def test_a_fix_and_a_change_by_hand_are_attempts_and_a_push_is_none(me):
    check = "--check echo touch fixed; test -e fixed --"
    delegated(me, "--agent --keep --name job --retries 1", check, "touch repository")
    assert len(again(me, "push job")["attempts"]) == 2
    me.ssh("job", "touch mine").ok()
    attempts = again(me, "push job")["attempts"]
    assert [(it["kind"], it["status"]) for it in attempts] == [
        ("first", "failed"),
        ("fix", "done"),
        ("by-hand", "done"),
    ]
    assert ["mine" in me.cli("diff job --attempt", number).ok() for number in (2, 3)] == [False, True]


def test_a_failed_night_is_run_again(me, daemon):
    file = '[defaults]\nagent = true\nlabel = "night=1"\n[[task]]\nkey = "good"\ntask = "true"\n'
    me.cli("apply", stdin=file).ok()
    settled(me, "good")
    daemon.host.fails_to_boot = True
    file += '[[task]]\nkey = "bad"\ntask = "touch made"\nsize = "small"\n'
    me.cli("apply", stdin=file).ok()
    assert settled(me, "bad")[0]["status"] == "failed"
    daemon.host.fails_to_boot = False
    me.cli("continue bad").refused(3, "no conversation", "retry bad")
    assert "retry bad" in me.cli("apply", stdin=file).err
    assert me.cli("retry --label night=1 --status failed").ok() == "bad\n"
    (box,) = settled(me, "bad")
    assert (box["status"], changed(box), [it["kind"] for it in box["attempts"]]) == (
        "done",
        ["made"],
        ["first", "retry"],
    )
    assert "none of those" in me.cli("retry --label night=1 --status failed").err


def test_apply_says_when_a_key_names_a_different_task(alice):
    file = '[[task]]\nkey = "job"\ntask = "true"\n'
    alice.cli("apply", stdin=file).ok()
    assert alice.cli("apply", stdin=f"{file}timeout = 60").err == ""
    for other in (file.replace("true", "false"), f'{file}check = "true"', f'{file}setup = "true"'):
        applied = alice.cli("apply --json", stdin=other)
        assert json.loads(applied.ok())[0]["differs"] and "different task" in applied.err


def test_a_retry_starts_from_nothing_and_keeps_what_came_before(me):
    delegated(me, "--agent --name job echo x >> count")
    again(me, "continue job touch extra")
    box = again(me, "retry job --check test -e count")
    assert changed(box) == ["count"] and me.cli("diff job").ok().count("+x") == 1
    first, _, retried = box["attempts"]
    assert retried["conversation"] != first["conversation"] and retried["check"]["state"] == "passed"
    assert "extra" in me.cli("diff job --attempt 2").ok()
    assert again(me, "continue job more")["attempts"][3]["conversation"] == retried["conversation"]


@pytest.mark.parametrize(("task", "snapshots"), [("touch stash", ["job-attempt-1"]), ("limit", [])])
def test_a_retry_keeps_a_disk_that_holds_more_than_its_save(me, task, snapshots):
    assert delegated(me, "--agent --name job", task)["state"] == "suspended"
    again(me, "retry job")
    assert [it["name"] for it in me.json("snapshot ls")] == snapshots
    for name in snapshots:
        me.cli("new old --snapshot", name).ok()
        me.ssh("old", "test -e stash").ok()


def test_a_retry_that_is_refused_changes_nothing(me):
    delegated(me, "--keep --name job --label night=1 true")
    me.cli("delegate --name busy --label night=1 sleep 600").ok()
    me.cli("new plain --label night=1").ok()
    me.cli("retry job busy").refused(4, "busy is still at work")
    me.cli("retry job plain").refused(3, "no delegated task")
    me.cli("retry job --model opus").refused(2, "for an agent")
    me.cli("retry job --batch-cost 5").refused(2, "in no batch")
    me.cli("retry job --status faild").refused(2, "did you mean failed?")
    with me.start("job", "sleep 600"):
        me.await_box("job", state="running")
        me.cli("retry job").refused(4, "in use")
    assert len(me.json("show job")["attempts"]) == 1 and me.json("snapshot ls") == []
    retried = me.cli("retry --label night=1")
    assert retried.ok() == "job\n" and retried.err.count("passing over") == 2


def test_a_follow_up_can_raise_the_budgets(me):
    me.cli(f"delegate --agent --name job --max-cost {COST:f} --batch-cost {COST:f} model").ok()
    settled(me, "job")
    box = again(me, "continue job --max-cost 5 --batch-cost 5 model; model")
    assert (box["status"], box["max_cost"], box["run"]["asks"]) == ("done", 5, [])


def test_a_follow_up_begins_from_the_tasks_start_whatever_has_become_of_its_source(me):
    me.ssh("source:claude", "echo then > file").ok()
    delegated(me, "--agent --name job --fork source touch first")
    me.ssh("source", "echo later > file").ok()
    assert again(me, "continue job recite file")["result"] == "then\n"
    me.cli("rm --purge source").ok()
    assert again(me, "continue job recite file")["result"] == "then\n"


def test_an_idle_start_is_dropped_before_anything_is_refused_and_the_follow_up_says_so(me, daemon):
    me.ssh("source:claude", "echo then > file").ok()
    delegated(me, "--agent --name job --fork source touch first")
    me.ssh("source", "echo later > file").ok()
    assert me.json("whoami")["use"]["starts"] > 0
    daemon.free_disk = 0
    me.cli("new other").refused(75, "disk is full")
    daemon.free_disk = 100 << 30
    assert me.json("whoami")["use"]["starts"] == 0
    box = again(me, "continue job recite file")
    assert box["result"] == "later\n"
    assert box["run"]["notices"] == ["the new machine is a copy of source in its present state"]


def test_a_set_up_that_never_worked_is_retried_on_the_source_as_it_is_now(me):
    me.cli("new source").ok()
    assert delegated(me, "--name job --fork source --setup 'test -e tool' true")["status"] == "failed"
    me.ssh("source", "touch tool").ok()
    assert again(me, "retry job")["status"] == "done"


@pytest.mark.parametrize("ending", ["stop job", "rm job"])
def test_a_half_built_machine_is_never_entered_copied_or_kept(me, daemon, ending):
    delegated(me, "--agent --name job --setup 'sleep 60' echo precious > first")
    me.cli("continue job touch second").ok()
    me.await_box("job", state="running")
    me.ssh("job", "touch mine").refused(125, "being rebuilt")
    for command in ("fork job copy", "snapshot save job copy", "session start job"):
        me.cli(command).refused(75, "being rebuilt")
    me.cli(ending).ok()
    me.cli("trash restore job")
    assert me.box("job")["state"] == "archived" and not list(daemon.state.glob("boxes/*"))
    assert changed(again(me, "continue job")) == ["first", "second"]


@pytest.mark.parametrize("removal", ["rm", "rm --purge"])
def test_a_continue_that_races_rm_leaves_no_snapshot(me, daemon, removal):
    me.cli("new source --image claude").ok()
    for pause in (0, 0.001, 0.2):
        delegated(me, "--agent --name job --fork source true")
        with me.start("cli", "continue job --fork source more") as follow_up:
            daemon.sleep(pause)
            me.cli(removal, "job").ok()
            assert follow_up.result().status in (0, 3)
        daemon.sleep(5)
        me.cli("trash empty").ok()
        assert not list(daemon.state.glob("snapshots/*")) and [it["name"] for it in me.json("ps")] == ["source"]


def test_an_output_is_read_as_any_attempt_left_it(me):
    assert delegated(me, "--agent --name job echo one > ~report")["run"]["outputs"] == [{"path": "report", "size": 4}]
    again(me, "continue job echo two > ~report")
    assert [me.cli("output job", it).ok() for it in ("report", "/home/dev/report --attempt 1")] == ["two\n", "one\n"]
    me.cli("output job reprot").refused(3, "did you mean report?")
