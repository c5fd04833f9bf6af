"""Tasks that build on others: --after, and merge."""

import pytest

from hopd.fleet.forges.destinations import free_branch
from hopd.store.combinations import Combination, Part
from tests.support.fakes.folder import ORIGIN
from tests.support.fakes.forge_work import LONG_ENOUGH, ON_THE_FORGE, store_the_token
from tests.support.receipts import delegated, settled

COMMAND = f"--repo {ORIGIN}"


def files_of(box):
    return sorted(file["path"] for file in box["run"]["files"])


def states_of(box):
    return {branch["name"]: branch["reason"] or branch["state"] for branch in box["merged"]}


def night(me, options, **tasks):
    for name, task in tasks.items():
        me.cli("delegate --label night=1 --name", name, options, "--", task).ok()
    return settled(me, *tasks)


def merged(me, *words):
    me.cli("merge --name all", *words).ok()
    return settled(me, "all")[0]


def test_a_task_waits_for_the_first_and_starts_from_its_branch_and_machine(me, daemon):
    me.cli("delegate --name first --env A=1", COMMAND, "--setup 'cat lock > ignored' sleep 20; echo 2 > lock").ok()
    me.cli("delegate --name second --after first cat ignored > seen; echo $A >> seen").ok()
    assert me.box("second")["message"] == "waiting for first"
    assert files_of(settled(me, "second")[0]) == ["seen"] and "+2\n+1\n" in me.cli("diff second").ok()


def test_if_the_first_fails_the_second_waits_and_says_why(me, daemon):
    me.cli("delegate --name first", ON_THE_FORGE, "touch work; exit 1").ok()
    me.cli("delegate --name second --after first test -e work").ok()
    daemon.sleep(60)
    assert me.box("second")["state"] == "queued" and "first, which ended as failed" in me.cli("digest").ok()
    assert delegated(me, "true")["status"] == "done"
    me.cli("continue first true").ok()
    assert settled(me, "second")[0]["status"] == "done"


def test_a_first_that_is_gone_fails_the_second_only_once_it_is_purged(me, daemon):
    me.cli("delegate --name first sleep 100").ok()
    me.cli("delegate --name second --after first true").ok()
    me.cli("rm first").ok()
    daemon.sleep(60)
    assert "first, which is in the trash" in me.box("second")["message"]
    me.cli("trash empty").ok()
    assert "has been deleted" in settled(me, "second")[0]["message"]


def file_of(**after):
    tasks = (
        f'[[task]]\nkey = "{key}"\ntask = "touch {key}"\n' + (f'after = "{first}"\n' if first else "")
        for key, first in after.items()
    )
    return f'[defaults]\nrepo = "{ORIGIN}"\npr = true\n' + "".join(tasks)


def test_a_task_files_pull_requests_are_stacked_and_follow_a_merge(me, daemon):
    store_the_token(me)
    stage = daemon.host.origin
    me.cli("apply", stdin=file_of(third="second", second="first", first=None)).ok()
    settled(me, "first", "second", "third")
    assert [pull.base for pull in stage.pulls] == ["main", "hopd/first", "hopd/second"]
    stage.merge(1)
    daemon.sleep(LONG_ENOUGH)
    assert [pull.base for pull in stage.pulls] == ["main", "main", "hopd/second"]


def test_a_cycle_or_an_unknown_key_is_refused(me):
    store_the_token(me)
    me.cli("apply", stdin=file_of(a="c", b="a", c="b")).refused(2, "wait for each other: a after c after b after a")
    me.cli("apply", stdin=file_of(a="a")).refused(2, "wait for each other")
    me.cli("apply", stdin=file_of(a=None, b="nosuch")).refused(3, "nosuch")
    assert me.json("ps") == []


def test_each_run_of_a_schedule_has_its_own_chain(me, daemon):
    file = '[[task]]\nkey = "a"\ntask = "sleep 100"\n[[task]]\nkey = "b"\ntask = "true"\nafter = "a"'
    me.cli("schedule set nightly --every 24h", stdin=file).ok()
    first, second = me.json("schedule run nightly")
    assert me.box(second["name"])["message"] == f"waiting for {first['name']}"
    me.cli("stop", second["name"]).ok()
    assert [box["created"] for box in me.json("schedule run nightly")] == [False, False]


def test_merge_combines_what_is_ready_and_names_the_rest(me, daemon):
    store_the_token(me)
    night(me, f"{COMMAND} --check true", a="touch a", broken="touch b; exit 1", idle="true", c="touch c")
    box = merged(me, "--label night=1 --pr")
    assert files_of(box) == ["a", "c"] and box["run"]["check"]["passed"] and len(box["attempts"]) == 1
    assert states_of(box) == {
        "a": "merged",
        "broken": "is not ready: its status is failed",
        "idle": "has no branch with changes",
        "c": "merged",
    }
    (pull,) = daemon.host.origin.pulls
    assert pull.title == "Combine the branches of a, c" and "Left out: broken" in pull.body
    assert "left out: broken" in me.cli("digest").ok()
    refused = me.cli("merge broken idle --name none")
    assert refused.status == 4 and "Left out: idle, which has no branch" in refused.err


def test_a_branch_that_fails_with_an_earlier_one_is_found_by_halving(me, daemon):
    names = [f"t{number}" for number in range(16)]
    night(me, f"{COMMAND} --check apart t2 t11", **{name: f"touch {name}" for name in names})
    before = daemon.host.tasks_run.count("apart t2 t11")
    box = merged(me, *names, "--push")
    assert daemon.host.tasks_run.count("apart t2 t11") - before == 6 and len(daemon.host.pushes) == 1
    assert files_of(box) == sorted(set(names) - {"t11"}) and box["status"] == "done"
    assert "t11, which fails the check with those before it" in me.cli("show all").ok()


@pytest.mark.parametrize("bad", [{0}, {6}, {2, 3}, {0, 6}, set(range(7))])
def test_halving_leaves_out_exactly_the_branches_that_fail(bad):
    combination = Combination(parts=[Part(box_id="", name=str(number)) for number in range(7)])
    while combination.kept:
        combination.tried = combination.next_to_try
        has_passed = bad.isdisjoint(int(part.name) for part in combination.kept[: combination.tried])
        if has_passed and combination.is_whole:
            break
        combination.learn(has_passed=has_passed)
    assert {int(part.name) for part in combination.parts if part.left_out} == bad


@pytest.mark.parametrize(
    ("options", "path", "state"),
    [
        (COMMAND, "same", "conflicts in same"),
        (ON_THE_FORGE, "same", "merged"),
        (ON_THE_FORGE, "hard", "conflicts in hard, and the agent did not resolve that"),
    ],
)
def test_an_agent_resolves_a_conflict_if_the_tasks_had_one(me, options, path, state):
    night(me, f"{options} --check true", a=f"echo a > {path}", b=f"echo b > {path}; touch b", c="touch c")
    box = merged(me, "--label night=1")
    assert states_of(box) == {"a": "merged", "b": state, "c": "merged"} and box["run"]["check"]["passed"]
    assert ("b" in files_of(box)) == (state == "merged")


def test_branches_stay_merged_while_their_merge_is_pushed(me):
    night(me, COMMAND, a="touch a", b="touch b")
    merged(me, "--label night=1")
    me.cli("push all").ok()
    box = me.json("show all")
    assert box["busy"] and states_of(box) == {"a": "merged", "b": "merged"}


def test_a_merge_that_is_stopped_halfway_is_never_ready_and_a_retry_takes_in_what_was_mended(me, daemon):
    check = "sleep 10; apart a d"
    night(me, f"{ON_THE_FORGE} --check {check}", a="touch a", b="touch b", c="touch c; exit 1", d="touch d")
    me.cli("merge --label night=1 --name all --push").ok()
    me.eventually(lambda: len(me.json("show all")["attempts"]) == 3, "a part pass")
    me.cli("stop all").ok()
    assert me.box("all")["status"] == "cancelled" and daemon.host.pushes == []
    me.cli("continue all go on").refused(4, "retry all")
    me.cli("push all")
    assert settled(me, "all")[0]["status"] != "done"
    me.cli("continue c true").ok()
    settled(me, "c")
    me.cli("retry all").ok()
    assert files_of(settled(me, "all")[0]) == ["a", "b", "c"]
    me.cli("continue all touch more").ok()
    assert files_of(settled(me, "all")[0]) == ["a", "b", "c", "more"]


def test_a_merge_survives_kills(me, daemon):
    night(me, f"{ON_THE_FORGE} --check apart a d", a="touch a", b="echo b > b", c="echo c > b", d="touch d")
    me.cli("merge --label night=1 --name all --push").ok()
    for lifetime in range(60, 600, 9):
        daemon.kill_at = daemon.effects + lifetime
        daemon.sleep(3)
        daemon.kill_at = None
        if daemon.is_dead:
            daemon.start()
    (box,) = settled(me, "all")
    assert list(states_of(box).values()) == ["merged", "merged", "merged", "fails the check with those before it"]
    assert len(daemon.host.pushes) == 1


@pytest.mark.parametrize(
    ("tips", "chosen"),
    [
        ({}, "hopd/job"),
        ({"hopd/job": "own"}, "hopd/job"),
        ({"hopd/job": "other", "hopd/job-2": "other"}, "hopd/job-3"),
        ({"hopd/job": "other", "hopd/job-2": "own"}, "hopd/job-2"),
        ({"hopd/job/part": "other"}, "hopd/job-2"),
        ({"hopd": "other", "hopd-job": "other"}, "hopd-job-2"),
    ],
)
def test_a_first_push_overwrites_nobodys_branch(tips, chosen):
    assert free_branch("hopd/job", tips, ["own"]) == chosen


def test_nobody_writes_in_a_box_whose_files_merge_is_replacing(me):
    night(me, f"{COMMAND} --check sleep 10", a="touch a")
    me.cli("merge a --name all").ok()
    me.await_box("all", state="running")
    me.ssh("all", "touch mine").refused(125, "is combining branches")


def test_a_branch_is_left_out_with_the_one_that_it_builds_on(me):
    night(me, f"{ON_THE_FORGE} --check apart a b", a="touch a", b="touch b")
    delegated(me, "--name c --after b touch c")
    states = states_of(merged(me, "c a b"))
    assert states == {"b": "merged", "c": "merged", "a": "fails the check with those before it"}
    me.cli("rm all").ok()
    assert states_of(merged(me, "a b c"))["c"] == "builds on b"


def test_merge_runs_the_first_set_up_that_any_task_has(me):
    night(me, COMMAND, a="touch a")
    night(me, f"{COMMAND} --setup 'touch tool' --check 'test -e tool'", b="touch b")
    night(me, f"{COMMAND} --setup 'touch other' --check 'test -e other'", c="touch c")
    states = states_of(merged(me, "a b c"))
    assert states["b"] == "merged" and "another task's set-up" in states["c"]


def test_a_scheduled_stack_adds_to_both_its_pull_requests(me, daemon):
    store_the_token(me)
    file = file_of(a=None, b="a").replace("touch a", "touch a$HOPBOX_RUN").replace("touch b", "touch b$HOPBOX_RUN")
    me.cli("schedule set nightly --every 24h", stdin=file).ok()
    for _ in range(2):
        boxes = settled(me, *(box["name"] for box in me.json("schedule run nightly")))
        assert [(box["status"], box["pull_request"]["number"]) for box in boxes] == [("done", 1), ("done", 2)]
        daemon.sleep(LONG_ENOUGH)
