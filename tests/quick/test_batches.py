"""Many tasks at once: --each, task files, their shared limits, and labels."""

import pytest

from tests.quick.test_budgets import COST
from tests.support.receipts import delegated, settled

FILE = """parallel = 2
[defaults]
check = "test -e made"
label = { night = 1 }

[[task]]
key = "flaky"
task = "echo naïve > made"

[[task]]
key = "Fix #12, please"
task = '''
echo two > made
echo finished
'''
label = ["kind=bug"]
"""


def test_each_line_is_a_task(me):
    names = me.cli("delegate --name job --each", stdin="\ufeffecho one\r\n\r\n  echo two\r\necho three").ok().split()
    assert [(box["name"], box["result"]) for box in settled(me, *names)] == [
        ("job-1", "one"),
        ("job-2", "two"),
        ("job-3", "three"),
    ]


def test_with_each_the_check_may_end_the_line(me):
    me.cli("delegate --check test -e made --each", stdin="touch made").refused(2, "put --each before --check")
    assert delegated(me, "--each --check test -e made", stdin="touch made")["run"]["check"]["passed"]


@pytest.mark.parametrize("restart", ["kill", "stop"])
def test_no_more_run_at_once_than_parallel_and_others_pass_them(me, daemon, restart):
    names = me.cli("delegate --parallel 2 --each", stdin="".join(f"sleep 3{n}\n" for n in range(5))).ok().split()
    me.cli("delegate --name other true").ok()
    assert settled(me, "other")[0]["status"] == "done"
    getattr(daemon, restart)()
    daemon.start()
    most = 0
    while any(box["status"] == "working" for box in map(me.box, names)):
        most = max(most, len(daemon.host.running))
        daemon.sleep(3)
    assert most == 2 and sorted(daemon.host.tasks_run) == [*(f"sleep 3{n}" for n in range(5)), "true"]


def test_a_batchs_budget_counts_removed_boxes_and_asks_once(me, daemon):
    tasks = "model; model\nsleep 20; model\nsleep 21; model\n"
    me.cli(f"delegate --agent --name job --batch-cost {1.5 * COST:f} --each", stdin=tasks).ok()
    settled(me, "job-1")
    me.cli("rm job-1").ok()
    daemon.kill()
    daemon.start()
    ask = me.await_ask("This batch has used up")
    daemon.sleep(60)
    assert me.json("asks") == [ask] and len(daemon.model_requests) == 2
    me.cli("answer", ask["id"], "1").ok()
    assert [box["status"] for box in settled(me, "job-2", "job-3")] == ["done", "done"]


def test_stop_at_a_batchs_budget_ends_all_of_it_and_keeps_the_work(me, daemon):
    tasks = "touch half; model; model; sleep 600\n" * 3
    names = me.cli(f"delegate --agent --parallel 1 --batch-cost {COST / 2:f} --each", stdin=tasks).ok().split()
    me.cli("answer", me.await_ask("batch")["id"], "stop").ok()
    assert [box["status"] for box in settled(me, *names)] == ["cancelled"] * 3 and len(daemon.model_requests) == 1
    assert "half" in me.cli("diff", names[0]).ok()


@pytest.mark.parametrize(
    "saved",
    [FILE.encode(), FILE.replace("\n", "\r\n").encode("utf-8-sig"), FILE.replace("\n", "\r\n").encode("utf-16")],
    ids=["clean", "notepad", "powershell"],
)
def test_a_task_file_starts_each_key_once(me, daemon, saved):
    assert "would be queued" in me.cli("apply --dry-run", stdin=saved).ok() and me.json("ps") == []
    me.cli("apply", stdin=saved).ok()
    flaky, other = me.json("wait --label night=1")
    assert flaky["name"] == "flaky" and "+naïve" in me.cli("diff flaky").ok()
    assert (other["result"], other["labels"]) == ("finished", {"night": "1", "kind": "bug"})
    daemon.kill()
    again = daemon.start() and me.cli("apply", stdin=FILE + '[[task]]\nkey = "new"\ntask = "touch made"').ok()
    assert again.count("applied before: done") == 2 and len(me.json("wait --label night=1")) == 3
    assert daemon.host.tasks_run.count("echo naïve > made") == 1


def test_two_applies_at_once_start_each_key_once(me):
    with me.start("cli", "apply", stdin=FILE) as one, me.start("cli", "apply", stdin=FILE) as two:
        assert (one.result().ok() + two.result().ok()).count("applied before") == 2 and len(me.json("ps")) == 2


@pytest.mark.parametrize(
    ("more", "status", "phrase"),
    [
        ("task = “curly”", 2, "line 18"),
        ('key = "x"\ntask = "true"\nchek = "make"', 2, "task 3 ('x'): there is no key 'chek' — did you mean check?"),
        ('key = "x"', 2, "task 3 ('x') has no task"),
        ('task = "true"', 2, "task 3 has no key"),
        ('key = "flaky"\ntask = "true"', 2, "an earlier task has that key"),
        ('key = "x"\ntask = "true"\nretries = "two"', 2, "retries"),
        ('key = "x"\ntask = "true"\ntimeout = "soon"', 2, "task 3 ('x'): "),
        ('key = "x"\ntask = "true"\nparallel = 2', 2, "top of the file"),
        ('key = "x"\ntask = "true"\nname = "flaky"', 2, "also called flaky"),
        ('key = "x"\ntask = "true"\nfork = "nosuch"', 3, "task 3 ('x'): "),
        ('key = "x"\ntask = "true"\nimage = "nosuch"', 3, "task 3 ('x'): "),
        ("#" * (1 << 20), 2, "at most 1 MiB"),
    ],
    ids=lambda it: str(it)[-20:],
)
def test_a_mistake_is_named_and_starts_nothing(me, more, status, phrase):
    me.cli("apply", stdin=f"{FILE}[[task]]\n{more}\n").refused(status, phrase)
    assert me.json("ps") == []


def test_a_key_that_is_already_a_boxs_name_leaves_that_box_alone(me):
    me.ssh("flaky", "echo mine > file").ok()
    assert "flaky" not in [it.split()[0] for it in me.cli("apply", stdin=FILE).ok().splitlines()]
    assert len(me.json("wait --label night=1")) == 2 and me.ssh("flaky", "cat file").ok() == "mine\n"


def test_a_label_stands_for_its_boxes(me):
    me.cli("delegate --label night=1 --parallel 1 --copies 3 sleep 600").ok()
    me.cli("delegate --name other sleep 600").ok()
    me.cli("stop --label night=1").ok()
    assert [box["status"] == "cancelled" for box in me.json("ps")] == [True, True, True, False]
    me.cli("rm --label night=2").refused(3, "no box has that label")
    me.cli("rm other --label night=1").refused(2, "one of the two")
    me.cli("rm --label night=1").ok()
    assert [box["name"] for box in me.json("ps")] == ["other"]
