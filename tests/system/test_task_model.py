"""Random operations on tasks, some at the same moment, against a real daemon with real boxes and the real git.

Each attempt makes a file whose name is a marker, and then notes that in /wrk. Every marker must be had back, in one
of the ways that the manual gives. A task that is ready must pass its check on a fresh clone of what a fetch gives.
MODEL_SEEDS=50 tries more seeds.
"""

import json
import os
import random
import re
import signal
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from functools import partial

import pytest

from tests.support import stand_in
from tests.support.daemon import run
from tests.support.laptop import Laptop
from tests.support.waiting import eventually

SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.extended) for seed in range(1, int(os.getenv("MODEL_SEEDS", "4"))))]
ROUNDS, MOST_TASKS = 24, 4
WEIGHTS = {"continue": 6, "retry": 3, "rm": 2}
WEIGHTS |= dict.fromkeys(
    ("delegate", "stop", "suspend", "fetch", "push", "fork", "trash restore", "say", "rewind", "attach"), 1
)
MARKER = re.compile(r"marker-\w+")
STYLES = {
    "uncommitted": "touch $marker",
    "committed": "commit",
    "on-a-new-branch": "git switch -qc $HOPBOX_RUN origin/main; commit",
    "on-a-side-branch": "git switch -qc $HOPBOX_RUN; commit; git switch -q --detach HEAD~",
    "stashed": "touch $marker; git add $marker; git stash -q -- $marker",
    "ignored": "touch $marker.log",
    "in-the-home": "touch ~/$marker",
    "in-another-repository": "cd ~/lib; commit",
}
AGENT = f"""set -e; marker=marker-$HOPBOX_RUN
commit() {{ touch $marker; git add $marker; git commit -qm Work $marker; }}
read -r style ending < /wrk/plan
case $style in {" ".join(f"{name}) {script};;" for name, script in STYLES.items())} esac >&2
echo $TASK > /wrk/written/$marker
case $ending in fails) exit 1;; hangs) sleep infinity;; esac
{stand_in.SUCCESS}"""
PREPARE = """git init -qb main app; cd app; echo '*.log' > .gitignore; git add .; git commit -qm Start
    git clone -q . ../lib; git init -q --bare /wrk/origin; git remote add origin file:///wrk/origin
    git push -q origin main; mkdir /wrk/written"""
JUDGE = "ls | grep -q marker"
"""In the agent's own box, an ignored marker would pass it."""
STEPS = {"setup": "test ! -e /wrk/broken-setup", "check": f"test ! -e /wrk/broken-check; {JUDGE}"}
SEARCH_THE_DISK = "ls . app lib; for it in app lib; do git -C $it log --all --reflog -m --name-only; done"


class Owner:
    """Does things to tasks, and knows only their names."""

    def __init__(self, daemon, person, folder, seed):
        self.daemon, self.me, self.random = daemon, person, random.Random(seed)
        self.laptop, self.backup_file = Laptop(folder, person), folder / "backup.tar"
        self.tasks, self.copies, self.in_the_backup, self.found_ready = [], [], {}, set()
        (self.shared,) = (path.parent for path in daemon.state.glob("drives/**/written"))

    def markers(self):
        """Each with the task that made it. One whose note is still being written does not count yet."""
        notes = {path.name: path.read_text().strip() for path in (self.shared / "written").iterdir()}
        return {marker: task for marker, task in notes.items() if task}

    def plan_the_next_runs(self):
        style = self.random.choice(list(STYLES))
        ending = self.random.choice(["succeeds"] * 4 + ["fails", "hangs"])
        (self.shared / "plan.new").write_text(f"{style} {ending}\n")
        (self.shared / "plan.new").chmod(0o644)
        (self.shared / "plan.new").replace(self.shared / "plan")
        for step in STEPS:
            (self.shared / f"broken-{step}").unlink(missing_ok=True)
            if self.random.random() < 0.15:
                (self.shared / f"broken-{step}").touch()

    def draw(self, task):
        """Returns the operation's name, and a function that does it."""
        is_in_the_trash = task is not None and self.me.box(task) is None
        weights = WEIGHTS | {"trash restore": 30} if is_in_the_trash else WEIGHTS
        (name,) = self.random.choices(list(weights), list(weights.values()))
        if task is None or (name == "delegate" and len(self.tasks) < MOST_TASKS):
            return "delegate", self.plan_a_task()
        if name == "fork":
            self.copies.append(copy := f"copy-{len(self.copies)}")
            return f"fork {task}", partial(self.me.cli, "fork", task, copy)
        if name in ("fetch", "delegate"):
            return f"fetch {task}", partial(run, "git", "ls-remote", f"{task}@hopd:app", env=self.laptop.env)
        if name == "attach":
            return f"attach {task}", partial(self.me.cli, "say --attach notes.txt", task, "Read it", stdin="Notes")
        more = {"say": ["--now", "Go on"], "rewind": ["0"], "continue": ["yes"]}.get(name, [])  # "yes" approves a plan.
        return f"{name} {task}", partial(self.me.cli, name, task, *more)

    def plan_a_task(self):
        self.tasks.append(name := f"task-{len(self.tasks)}")
        options = {"key": name, "task": "Work", "agent": True, "fork": "source", "cwd": "app", **STEPS}
        options |= {"retries": self.random.randrange(2), "push": self.random.random() < 0.3}
        options["plan"] = len(self.tasks) == 2
        lines = [f"{key} = {json.dumps(value)}" for key, value in options.items()]
        return partial(self.me.cli, "apply", stdin="\n".join(["[[task]]", *lines, f'env = {{TASK = "{name}"}}']))

    def kill_the_daemon(self):
        self.daemon.stop(signal.SIGKILL)
        self.daemon.start()

    def do_a_round(self):
        """A few operations on one task at the same moment. The daemon may be killed among them."""
        self.plan_the_next_runs()
        task = self.random.choice(self.tasks) if self.tasks else None
        drawn = [self.draw(task) for _ in range(self.random.choice([1, 1, 2, 3]) if task else 1)]
        kills = self.random.random() < 0.15
        print([name for name, _ in drawn], "and a kill" * kills)
        with ThreadPoolExecutor() as pool:
            results = [pool.submit(operation) for _, operation in drawn]
            if kills:
                wait(results, return_when=FIRST_COMPLETED)
                self.kill_the_daemon()
        for result in (future.result() for future in results):
            print("   ", result.status, result.err.strip())
            assert result.status == 0 or kills or " — " in result.err, result
        if self.random.random() < 0.7:
            self.let_the_work_go_on()

    def let_the_work_go_on(self):
        """Until each task has ended, or has written its marker and hangs. Any that hangs is then stopped."""
        before = set(self.markers())

        def at_work():
            return [box["name"] for box in self.me.json("ps") if is_at_work(box)]

        if (self.shared / "plan").read_text().endswith("hangs\n"):
            eventually(lambda: not at_work() or set(self.markers()) - before or self.hanging(), "a run begin")
            return
        for task in self.hanging():
            self.me.cli("stop", task)
        eventually(lambda: set(at_work()) <= set(self.hanging()), "the tasks end")

    def hanging(self):
        running = [box for box in self.me.json("ps") if box["name"] in self.tasks and box["state"] == "running"]
        return [box["name"] for box in running if any(map(is_asleep, self.daemon.machine_processes(box["id"])))]

    def check_what_is_ready(self):
        for entry in self.me.json("digest")["ready"]:
            if entry["name"] in self.tasks and (entry["name"], entry["commit"]) not in self.found_ready:
                self.found_ready.add((entry["name"], entry["commit"]))
                clone = f"git clone -q --branch {entry['branch']} {entry['name']}@hopd:app ../clone; cd ../clone"
                assert (
                    self.laptop.shell(f"rm -rf ../clone; {clone}; {JUDGE}; git rev-parse HEAD").ok()
                    == f"{entry['commit']}\n"
                )

    def back_up(self):
        """It must hold the work of each task that is not at work."""
        busy = {box["name"] for box in self.me.json("ps") if is_at_work(box)}
        self.in_the_backup = {marker: task for marker, task in self.markers().items() if task not in busy}
        self.daemon.hopd("backup", self.backup_file, "--with-key").ok()


def is_at_work(box):
    return box["name"].startswith("task-") and (box["status"] == "working" or box["state"] == "queued")


def is_asleep(pid):
    return run("cat", f"/proc/{pid}/cmdline").stdout == b"sleep\0infinity\0"


def what_can_be_had_back(me, laptop, task):
    me.cli("trash restore", task)
    me.cli("stop", task)
    me.cli("wait", task)
    detail = me.json("show", task)
    found = []
    for attempt in detail["attempts"]:
        found.append(me.cli("diff --all --attempt", attempt["number"], task).out)
        receipt = me.json("show --attempt", attempt["number"], task)["run"] or {"outputs": []}
        found += [output["path"] for output in receipt["outputs"] or []]
    for folder in ("app", "lib"):
        place = f"../{task}-{folder}"
        fetch = f"git init -q {place}; cd {place}; git fetch -q {task}@hopd:{folder} 'refs/*:refs/got/*'"
        if (fetched := laptop.shell(fetch)).status:
            assert "has no saved" in fetched.err or "has no disk" in fetched.err, fetched
        found.append(laptop.shell(f"cd {place}; git fsck; git log --all -m --name-only").ok())
    if detail["state"] != "archived":
        found.append(me.ssh(task, SEARCH_THE_DISK).out)
    for snapshot in me.json("snapshot ls"):
        if snapshot["name"].startswith(f"{task}-attempt-"):
            me.cli("new searched --snapshot", snapshot["name"]).ok()
            found.append(me.ssh("searched", SEARCH_THE_DISK).out)
            me.cli("rm --purge searched").ok()
    return set(MARKER.findall(" ".join(found)))


def assert_nothing_is_lost(me, laptop, markers):
    for task in sorted(set(markers.values())):
        made = {marker for marker, maker in markers.items() if maker == task}
        assert made <= what_can_be_had_back(me, laptop, task), me.cli("show", task).out


@pytest.mark.parametrize("seed", SEEDS)
def test_every_attempts_work_can_be_had_back(own_daemon, tmp_path, seed):
    daemon = own_daemon("--driver", "container").start()
    me = daemon.person("owner")
    stand_in.install_everywhere(me, AGENT)
    me.ssh("source:claude", PREPARE).ok()
    owner = Owner(daemon, me, tmp_path / "laptop", seed)
    for number in range(ROUNDS):
        owner.do_a_round()
        owner.check_what_is_ready()
        if number == ROUNDS * 2 // 3:
            owner.back_up()

    assert {box["name"] for box in me.json("ps")} <= {"source", *owner.tasks, *owner.copies}
    assert all(me.json("show", box["name"])["attempts"] for box in me.json("ps") if box["name"] in owner.tasks)
    for task in owner.tasks:
        me.cli("stop", task)
    markers = owner.markers()
    assert markers
    assert_nothing_is_lost(me, owner.laptop, markers)

    me.cli("rm --purge", *(box["name"] for box in me.json("ps"))).ok()
    me.cli("trash empty").ok()
    for snapshot in me.json("snapshot ls"):
        me.cli("snapshot rm", snapshot["name"]).ok()
    eventually(lambda: not [*daemon.state.glob("snapshots/*"), *daemon.state.glob("boxes/*")], "every disk go")

    (elsewhere := own_daemon("--driver", "container")).hopd("restore", owner.backup_file).ok()
    moved = elsewhere.start().same_person(me)
    assert_nothing_is_lost(moved, Laptop(tmp_path / "other", moved), owner.in_the_backup)
