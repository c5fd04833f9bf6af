"""Random commands, several at once, on a daemon that is killed at random moments. A model of what was acknowledged
says what must be true afterwards. To try more seeds: MODEL_SEEDS=1000 pytest tests/quick/test_model.py
"""

import json
import os
import random
import re
from dataclasses import dataclass, field
from itertools import count

import pytest

from tests.support.fakes.folder import ORIGIN
from tests.support.fakes.forge_work import push_as_a_reviewer, store_the_token

STEPS = 60
SET_UP = "sleep 2; cat lock > installed"
PROJECT = f'repo = "https://forge.example/app"\nimage = "claude"\nsetup = "{SET_UP}"'


@dataclass
class Expected:
    """Of a box whose making was acknowledged."""

    id: str
    is_fork: bool = False
    task: str | None = None
    outcome: str | None = None
    files: set[str] = field(default_factory=set)
    """Acknowledged writes."""
    session: str | None = None
    turns: list[str] = field(default_factory=list)
    disturbed: bool = False
    """A command that may end its work has been sent, whether or not it was acknowledged."""
    doomed: bool = False
    removed: bool = False
    oldest_commit: int | None = None
    """For a project's task: the newest commit when it was handed out."""
    after: "Expected | None" = None
    parts: "list[Expected]" = field(default_factory=list)
    """For a task that `merge` made: the tasks that it was given."""
    branch: str | None = None
    """For a task with a pull request: its branch."""


class Model:
    def __init__(self, daemon, seed, keeps_memory):
        self.daemon, self.random, self.keeps_memory = daemon, random.Random(seed), keeps_memory
        self.me = daemon.person("alice")
        self.me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        self.boxes, self.answers, self.pending, self.kills = [], {}, [], 0
        self.me.cli("project set app", stdin=PROJECT).ok()
        store_the_token(self.me)
        self.reviewers_files = {}
        """The files that reviewers have pushed, by branch."""
        self.has_stopped = False
        self.words = (f"w{number:03}" for number in count())

    def send(self, login, command, acknowledged=lambda _: None):
        print(f"{self.daemon.loop.time():7.2f} {login}: {command}")
        self.pending.append((self.me.start(login, command), acknowledged))

    def collect(self):
        ended = [it for it in self.pending if it[0].ended.is_set()]
        self.pending = [it for it in self.pending if it not in ended]
        for client, acknowledged in ended:
            assert b"internal error" not in client.stderr
            if client.status == 0:
                acknowledged(client.stdout.decode())

    def step(self):
        choices = {self.delegate: 5, self.new: 1, self.answer: 3, self.arm_kill: 4, self.stop_daemon: 0.5}
        choices |= {self.delegate_in_the_project: 4, self.commit: 2, self.refresh: 0.5}
        choices |= {self.propose: 3}
        if self.proposed():
            choices |= {self.delegate_after: 2, self.merge: 2, self.push_as_a_reviewer: 3}
        if self.boxes:
            choices |= {self.write: 8, self.turn: 3, self.sleep_or_wake: 2, self.disturb: 2, self.fork: 1}
        self.random.choices(list(choices), choices.values())[0]()
        self.daemon.sleep(self.random.choice([0, 0, 0.05, 0.3, 1, 2]))
        self.collect()
        if self.daemon.is_dead:
            print(f"{self.daemon.loop.time():7.2f} the daemon is dead")
            self.kills += 1
            self.daemon.sleep(self.random.choice([0, 3]))
            if self.random.random() < 0.3:  # So that recovery is itself cut short.
                self.arm_kill()
            self.daemon.start()

    def pick(self):
        return self.random.choice(self.boxes[-4:])

    def arm_kill(self):
        self.daemon.kill_at = self.daemon.effects + self.random.randrange(1, 300)

    def stop_daemon(self):
        self.has_stopped = True
        self.daemon.stop()

    def delegate(self):
        word, pick = next(self.words), self.random.choice
        middle, outcome = pick(
            [
                ("sleep 2", "done"),
                (f"box-guest ask {word} > answer", "done"),
                ("touch stash", "done"),
                ("exit 1", "failed"),
            ]
        )
        task = f"echo {word} > {word}; {middle}"
        options = [pick(["", "--agent"]), pick(["", "", "--keep"]), pick(["", "--check sleep 3; touch built"])]
        source = self.pick() if self.boxes and self.random.random() < 0.2 else None
        self.send(
            "cli",
            f"delegate --json {f'--fork {source.id}' if source else '--image claude'} {' '.join(options)} -- {task}",
            lambda out: self.boxes.append(Expected(json.loads(out)[0]["id"], bool(source), task, outcome)),
        )

    def delegate_in_the_project(self):
        word, newest = next(self.words), len(self.daemon.host.remote) - 1
        task = f"echo {word} > {word}; cat .commit > saw; echo >> saw; cat lock installed >> saw"
        check = self.random.choice(["", "--check sleep 3; touch built"])

        def accepted(out):
            self.boxes.append(Expected(json.loads(out)[0]["id"], False, task, "done", oldest_commit=newest))

        self.send("cli", f"delegate --json --project app {check} -- {task}", accepted)

    def proposed(self):
        return [box for box in self.boxes if box.branch]

    def propose(self, after=None):
        word = next(self.words)
        task = f"echo {word} > {word}" + (f"; cat {after.task.split()[1]}" if after else "")
        start = f"--after {after.id}" if after else f"--repo {ORIGIN}"

        def accepted(out):
            self.boxes.append(
                Expected(json.loads(out)[0]["id"], False, task, "done", after=after, branch=f"hopd/{word}")
            )

        self.send("cli", f"delegate --json --agent --name {word} --pr {start} --check true -- {task}", accepted)

    def delegate_after(self):
        self.propose(self.random.choice(self.proposed()))

    def merge(self):
        parts = self.proposed()[-3:]
        self.send(
            "cli",
            f"merge {' '.join(part.id for part in parts)} --name {next(self.words)} --json",
            lambda out: self.boxes.append(Expected(json.loads(out)["id"], parts=parts)),
        )

    def push_as_a_reviewer(self):
        """Pushes a commit to a pull request, and asks for more."""
        stage = self.daemon.host.origin
        for pull in stage.pulls[-1:]:
            word = next(self.words)
            push_as_a_reviewer(self.daemon.host, pull.branch, **{word: "theirs\n"})
            self.reviewers_files.setdefault(pull.branch, set()).add(word)
            stage.comment("writer", pull.number, f"@me; touch {next(self.words)}")

    def commit(self):
        remote = self.daemon.host.remote
        remote.append(remote[-1] | {self.random.choice(["source", "lock"]): f"{next(self.words)}\n"})

    def refresh(self):
        self.send("cli", "project refresh app")

    def new(self):
        self.send(
            "cli",
            f"new {next(self.words)} --image claude --json",
            lambda out: self.boxes.append(Expected(json.loads(out)["id"])),
        )

    def fork(self):
        source = self.pick()
        files = set(source.files)
        self.send(
            "cli",
            f"fork {source.id} {next(self.words)} --json",
            lambda out: self.boxes.append(Expected(json.loads(out)[0]["id"], True, files=files)),
        )

    def write(self):
        box, word = self.pick(), next(self.words)
        self.send(box.id, f"sleep {self.random.choice([0, 0, 1])}; echo {word} > {word}", lambda _: box.files.add(word))

    def turn(self):
        box, word = self.pick(), next(self.words)
        text = f"sleep 1; echo {word} > {word}"

        def started(out):
            box.session = out.strip()
            box.turns.append(text)

        if box.session:
            self.send("cli", f"session send {box.session} {text}", lambda _: box.turns.append(text))
        elif (box.task is None and not box.parts) or box.is_fork:
            self.send("cli", f"session start {box.id} {text}", started)

    def answer(self):
        def answer_one(out):
            for ask in json.loads(out)[:1]:
                word = next(self.words)
                self.send(
                    "cli",
                    f"answer {ask['id']} {word}",
                    lambda _, ask=ask, word=word: self.answers.update({ask["question"]: word}),
                )

        self.send("cli", "asks --json", answer_one)

    def sleep_or_wake(self):
        box, command = self.pick(), self.random.choice(["suspend", "resume"])
        box.disturbed |= command == "suspend" and not self.keeps_memory
        self.send("cli", f"{command} {box.id}")

    def disturb(self):
        box, command = self.pick(), self.random.choice(["stop", "stop", "restart", "rm"])
        box.disturbed, box.doomed = True, box.doomed or command == "rm"
        self.send("cli", f"{command} {box.id}", lambda _: setattr(box, "removed", box.removed or command == "rm"))

    def settle(self):
        """Lets all work end, as its owner would: by answering questions, and waking what was put to sleep."""
        self.daemon.kill_at = None
        if self.daemon.is_dead:
            self.daemon.start()

        def nothing_is_under_way():
            self.collect()
            for ask in self.me.json("asks"):
                self.me.cli("answer", ask["id"], "late")
            working = [
                box
                for box in self.me.json("ps")
                if box["status"] in ("working", "needs-you") or box["state"] == "queued"
            ]
            for box in working:
                if "which ended as" in box["message"]:
                    next((one for one in self.boxes if one.id == box["id"]), Expected("")).disturbed = True
                    self.me.cli("stop", box["id"])
                if box["state"] == "suspended":
                    self.me.start("cli", "resume", box["id"])
            self.daemon.sleep(3)
            return not working and not self.pending

        self.daemon.eventually(nothing_is_under_way, "all work end")
        self.daemon.sleep(200)  # The forge is polled meanwhile, and its news may start more work.
        self.daemon.eventually(nothing_is_under_way, "all follow-ups end")

    def check(self):
        found, host = {box["id"]: box for box in self.me.json("ps")}, self.daemon.host
        repeatable = ("sleep 3; touch built", SET_UP, "true", "/", "echo 'Combined", "Take in what")
        tasks = [task for task in host.tasks_run if not task.startswith(repeatable)]
        assert len(tasks) == len(set(tasks))
        branches = [pull.branch for pull in host.origin.pulls]
        assert len(branches) == len(set(branches))
        for branch, files in self.reviewers_files.items():
            assert files <= host.commits[host.origin.branches[branch]].keys(), f"{branch} lost a reviewer's commit"
        with_disks = {box["id"] for box in found.values() if box["state"] != "archived"}
        with_disks |= {box["id"] for box in self.me.json("trash ls") if box["has_disk"]}
        assert {path.name for path in self.daemon.state.glob("boxes/*")} == with_disks
        for box in self.boxes:
            assert box.id not in found if box.removed else box.id in found or box.doomed
            if box.id in found:
                self.check_box(box, found[box.id])
        self.me.cli("rm", *found)
        self.me.cli("trash empty").ok()
        self.me.cli("project rm app").ok()
        assert not list(self.daemon.state.glob("snapshots/*"))

    def check_merge(self, box, diff):
        shown = self.me.json("show", box.id)
        assert len(shown["merged"]) == len(box.parts)
        for part, branch in zip(box.parts, shown["merged"], strict=True):
            if shown["status"] == "done":
                assert branch["reason"] or f"+{part.task.split()[1]}\n" in diff, f"{box.id} dropped a branch"

    def check_box(self, box, view):
        host, diff = self.daemon.host, self.me.cli("diff", box.id).out
        if box.parts:
            self.check_merge(box, diff)
            return
        if view["state"] == "archived":
            disk = host.freed.get(box.id, {})
            before = json.loads(disk.get(".before", "{}"))
            unsaved = {path for path in disk if path[0] != "." and path not in before and f"b/{path}\n" not in diff}
            prepared = set() if ".before" in disk else {"repository", "lock", "source", "installed"}
            assert unsaved <= {"built", *prepared}, f"{box.id} was freed with unsaved work"
            assert all(f"+{word}\n" in diff for word in box.files), f"{box.id} lost an acknowledged write"
        else:
            disk = json.loads((self.daemon.layout.box(box.id) / "disk.json").read_text())
            assert box.files <= disk.keys(), f"{box.id} lost an acknowledged write"
        if not box.disturbed and (self.keeps_memory or not self.has_stopped):
            assert [it for it in host.tasks_run if it in box.turns] == box.turns
            if box.task:
                word = box.task.split()[1]
                assert box.task in host.tasks_run and f"+{word}\n" in diff
                assert box.turns or view["status"] == box.outcome
                assert word not in self.answers or f"+{self.answers[word]}\n" in diff
            if box.branch:
                assert view["pull_request"] and box.branch in host.origin.branches
            if box.oldest_commit is not None:
                commit, lock, installed = re.search(r"b/saw\n@@\n\+(.*)\n\+(.*)\n\+(.*)\n", diff).groups()
                assert int(commit, 16) >= box.oldest_commit and lock == installed


@pytest.mark.parametrize("seed", range(int(os.environ.get("MODEL_SEEDS", 8))))
def test_nothing_acknowledged_is_lost_and_no_disk_is_freed_with_unsaved_work(own_daemon, seed):
    keeps_memory = seed % 2 == 0
    daemon = own_daemon(keeps_memory=keeps_memory, memory_gb=12, idle_suspend="4").start()
    model = Model(daemon, seed, keeps_memory)
    for _ in range(STEPS):
        model.step()
    model.settle()
    model.check()
    assert model.boxes and model.kills
