"""A user who hands out work in every way there is, with a ledger of all that the daemon has acknowledged."""

import json
from collections import Counter

import httpx2

from tests.soak.worker import Stepper, is_busy
from tests.support.archives import tar_of
from tests.support.stand_in import SUCCESS
from tests.support.web import fetch

ORIGIN = "/wrk/origin.git"
MAKE_ORIGIN = f"""git init -q origin; cd origin; git -c user.name=a -c user.email=a@b commit -qm start --allow-empty
    git clone -q --bare . {ORIGIN}; echo kept > ~/mark; sync"""
AGENT = f"""#!/bin/bash
echo '{{"type":"system","subtype":"init","session_id":"soak"}}'
echo run >> runs; git add runs; git commit -qm run
{SUCCESS}
"""
ONCE = "echo once >> /wrk/$(hostname).runs"
_MOST_BUSY, _MOST_IMAGES = 2, 3


class Delegator(Stepper):
    def __init__(self, daemon, person, random):
        super().__init__(person, random)
        self._daemon, self._key = daemon, {"X-API-KEY": person.json("e2b")["E2B_API_KEY"]}
        self.steps = [self.branch, self.branch, self.follow_up, self.follow_up, self.push, self.batch, self.scheduled]
        self.steps += [self.child, self.image, self.sandbox]
        self.tasks, self.batches, self.images, self.sandboxes, self.pushed = [], [], [], [], set()
        self.runs_acknowledged, self.runs_asked = Counter(), Counter()
        person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        person.cli("home set", stdin=tar_of({".local/bin/claude": AGENT})).ok()
        person.cli("new parent --size small --spawn 100").ok()
        person.ssh("parent", MAKE_ORIGIN).ok()
        person.cli("schedule set now --every 365d", stdin=f'[[task]]\nkey = "it"\nsize = "small"\ntask = "{ONCE}"').ok()

    def _at_rest(self):
        """The boxes whose work has ended, or None if no more is to be started now."""
        listing = self.person.cli("ps --json")
        boxes = json.loads(listing.out) if listing.status == 0 else None
        if boxes is None or sum(map(is_busy, boxes)) >= _MOST_BUSY:
            return None
        return [it["name"] for it in boxes if not is_busy(it)]

    def _run(self, name, *words):
        self.runs_asked[name] += 1
        if done := self._cli(*words):
            self.runs_acknowledged[name] += 1
            self.pushed.discard(name)
        return done

    def branch(self, name):
        if self._at_rest() is None:
            return None
        return self._run(name, "delegate --agent --size small --repo", ORIGIN, "--name", name, "commit")

    def _finished_branch(self):
        names = [it for it in self._at_rest() or () if it in self.runs_acknowledged]
        return self.random.choice(names) if names else None

    def follow_up(self, _):
        return self._run(name, "continue", name, "again") if (name := self._finished_branch()) else None

    def push(self, _):
        if (name := self._finished_branch()) is None:
            return None
        if done := self._cli("push", name):
            self.pushed.add(name)
        return done

    def batch(self, name):
        if self._at_rest() is None:
            return None
        self.batches.append(name)
        return self._note(self.person.cli("delegate --json --size small --copies 2 --parallel 1 --name", name, ONCE))

    def scheduled(self, _):
        return None if self._at_rest() is None else self._note(self.person.cli("schedule run now --json"))

    def child(self, name):
        command = f"box-guest fleet delegate --json --size small --name {name} '{ONCE}'"
        return None if self._at_rest() is None else self._note(self.person.ssh("parent", command))

    def _note(self, result):
        if result.status == 0:
            self.tasks += [it["name"] for it in json.loads(result.out)]
        return result.status == 0

    def image(self, name):
        if len(self.images) >= _MOST_IMAGES or self.random.random() < 0.9:
            return None
        if done := self._cli("image save parent", name):
            self.images.append(name)
        return done

    def sandbox(self, name):
        url = f"{self._daemon.url}/e2b/sandboxes"
        try:
            for it in fetch(url, headers=self._key).raise_for_status().json():
                if it["sandboxID"] not in self.sandboxes[-1:]:
                    self.sandboxes = self.sandboxes[-1:]
                    fetch(f"{url}/{it['sandboxID']}", "DELETE", self._key)
            made = fetch(url, "POST", self._key, json={"timeout": 36000}).raise_for_status().json()
        except httpx2.HTTPError:
            return False
        self.sandboxes = [made["sandboxID"]]
        return True

    def losses(self, hurt):
        person, listed = self.person, {box["name"]: box for box in self.person.json("ps")}
        yield from (
            f"the box {it}" for it in (*self.tasks, *self.runs_acknowledged, *self.sandboxes) if it not in listed
        )
        yield from (f"half of {it}" for it in self.batches if (f"{it}-1" in listed) != (f"{it}-2" in listed))
        look = f"cd /wrk; grep -H ^ *.runs; git -C {ORIGIN} for-each-ref --format='%(refname:short) %(objectname)'"
        seen = person.ssh("inspector::small", look).out.splitlines()
        for name in self.images:
            if person.ssh(f"of-{name}:{name}:small", "cat ~/mark").out != "kept\n":
                yield f"the image {name}"
        for name in (it for it in (*self.tasks, *self.runs_acknowledged) if it in listed):
            box = person.json("show", name)
            self.counts[f"tasks {box['status']}"] += 1
            if seen.count(f"{name}.runs:once") > 1:
                yield f"{name} ran twice"
            if box["id"] not in hurt:
                yield from self._losses_of(box, seen)

    def _losses_of(self, box, seen):
        name = box["name"]
        if box["status"] != "done":
            yield f"the task {name}: {box['status']}, {box['message']}"
        elif name in self.tasks and f"{name}.runs:once" not in seen:
            yield f"the work of {name}"
        elif name in self.runs_acknowledged:
            runs = self.person.cli("diff", name).out.count("+run\n")
            if not self.runs_acknowledged[name] <= runs == len(box["run"]["commits"]) <= self.runs_asked[name]:
                yield f"{name} has {runs} runs, of {self.runs_acknowledged[name]} to {self.runs_asked[name]}"
            is_certain = self.runs_acknowledged[name] == self.runs_asked[name]
            if name in self.pushed and is_certain and f"hopd/{name} {box['run']['head_commit']}" not in seen:
                yield f"the push of {name}"
