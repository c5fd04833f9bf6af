"""A user with a project on a real Gitea, whose tasks are checked, corrected, rewound, merged, removed and restored.

Each request names a file, which the agent makes. So every attempt's contents can be told from its prompt.
"""

import itertools
import json
import re
from collections import Counter, defaultdict

from tests.soak.worker import Stepper, is_busy
from tests.support.archives import tar_of
from tests.support.gitea import HOST
from tests.support.stand_in import SUCCESS

AGENT = f"""#!/bin/bash
read -r request
echo '{{"type":"system","subtype":"init","session_id":"soak"}}'
for file in $(grep -oE '(good|bad)-n[0-9]+' <<< "$request"); do echo made > $file; done
git add -A; git commit -qm work; sleep 1
{SUCCESS}
"""
PROJECT = f"""repo = "https://{HOST}/me/app.git"
size = "small"
setup = "touch ~/installed"
check = "test -e ~/installed && ! ls bad-*"
agent = true
"""
_FILE = r"(?:good|bad)-n\d+"
_MOST_BUSY = 2


class Maintainer(Stepper):
    def __init__(self, forge, person, random):
        super().__init__(person, random)
        self._forge = forge
        self.steps = [self.task, self.task, self.follow_up, self.say, self.rewind, self.merge]
        self.steps += [self.remove, self.restore]
        self.acknowledged, self.merges = defaultdict(set), {}
        person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        person.cli("home set", stdin=tar_of({".local/bin/claude": AGENT})).ok()
        forge.api("POST", "user/repos", name="app", auto_init=True, default_branch="main", private=True)
        person.cli(f"forge set {HOST} --kind gitea", stdin=forge.tokens[0]).ok()
        person.cli("project set app", stdin=PROJECT).ok()

    def _list(self, command):
        listing = self.person.cli(command, "--json")
        return json.loads(listing.out) if listing.status == 0 else None

    def _at_rest(self):
        """The tasks whose work has ended, or None if no more is to be started now."""
        boxes = self._list("ps")
        if boxes is None or sum(map(is_busy, boxes)) >= _MOST_BUSY:
            return None
        return [box for box in boxes if box["name"] in self.acknowledged and not is_busy(box)]

    def _ask_for(self, file, name, *command):
        if done := self._cli(*command, file):
            self.acknowledged[name].add(file)
        return done

    def task(self, name):
        if self._at_rest() is None:
            return None
        quality = self.random.choice(["good", "good", "good", "bad"])
        options = self.random.choice(["--project app", "--project app --pr"])
        return self._ask_for(f"{quality}-{name}", name, "delegate", options, "--name", name)

    def follow_up(self, unique):
        if not (boxes := self._at_rest()):
            return None
        name = self.random.choice(boxes)["name"]
        return self._ask_for(f"good-{unique}", name, "continue", name)

    def say(self, unique):
        busy = [box["name"] for box in self._list("ps") or () if box["name"] in self.acknowledged and is_busy(box)]
        if not busy or self.random.random() < 0.9:
            return None
        name = self.random.choice(busy)
        return self._ask_for(f"good-{unique}", name, "say", name)

    def rewind(self, name):
        if not (boxes := self._at_rest()):
            return None
        source = self.random.choice(boxes)["name"]
        done = self._ask_for(f"good-{name}", name, "rewind", source, "0 --as", name)
        self.counts["rewinds"] += done
        return done

    def merge(self, name):
        done = [box["name"] for box in self._at_rest() or () if box["status"] == "done"]
        if len(done) < 2:
            return None
        parts = self.random.sample(done, 2)
        self.merges[name] = parts
        return self._cli("merge", *parts, "--name", name)

    def remove(self, _):
        return self._cli("rm", self.random.choice(boxes)["name"]) if (boxes := self._at_rest()) else None

    def restore(self, _):
        trashed = self._list("trash ls")
        return self._cli("trash restore", self.random.choice(trashed)["name"]) if trashed else None

    def _files_in(self, name, *options):
        return set(re.findall(rf"^\+\+\+ b/({_FILE})$", self.person.cli("diff", name, *options).out, re.MULTILINE))

    def losses(self, hurt):
        for box in self.person.json("trash ls"):
            self.person.cli("trash restore", box["name"]).ok()
        self.settle()
        listed = {box["name"] for box in self.person.json("ps")}
        yield from (f"the task {name}" for name in self.acknowledged.keys() - listed)
        for name in self.acknowledged.keys() & listed:
            yield from self._losses_of(self.person.json("show", name), hurt)
        for entry in self.person.json("digest --since never")["ready"]:
            yield from self._doubts_about_ready(self.person.json("show", entry["name"]))
        yield from self._doubts_about_pull_requests([self.person.json("show", name) for name in listed])

    def _doubts_about_pull_requests(self, boxes):
        checks = [attempt["check"] for box in boxes for attempt in box["attempts"] if attempt["check"]]
        passed = {check["commit"] for check in checks if check["passed"]}
        pulls = []
        for page in itertools.count(1):
            if not (more := self._forge.api("GET", f"repos/me/app/pulls?state=all&page={page}")):
                break
            pulls += more
        self.counts["pull requests read"] += len(pulls)
        branches = Counter(pull["head"]["ref"] for pull in pulls)
        yield from (f"{branch} has {count} pull requests" for branch, count in branches.items() if count > 1)
        for pull in pulls:
            if pull["head"]["sha"] not in passed:
                yield f"pull request {pull['number']}, of {pull['head']['ref']}, is at a commit that passed no check"

    def _losses_of(self, box, hurt):
        name = box["name"]
        self.counts[f"tasks {box['status']}"] += 1
        for attempt in box["attempts"]:
            if attempt["saved"] and attempt["status"] == "done":
                self.counts["attempts read"] += 1
                found = self._files_in(name, "--attempt", str(attempt["number"]))
                if missing := set(re.findall(_FILE, attempt["prompt"])) - found:
                    yield f"{sorted(missing)} of attempt {attempt['number']} of {name}"
        still_to_do = set(re.findall(_FILE, " ".join(box["waiting_messages"])))
        missing = self.acknowledged[name] - still_to_do - self._files_in(name)
        if missing and box["id"] not in hurt:
            yield f"{sorted(missing)} of {name}: {[attempt['reason'] for attempt in box['attempts']]}"

    def _doubts_about_ready(self, box):
        name, run = box["name"], box["run"]
        self.counts["ready merges read" if name in self.merges else "ready tasks read"] += 1
        files = self._files_in(name)
        if any(file.startswith("bad") for file in files):
            yield f"{name} is ready with {sorted(files)}"
        if not run["check"] or not run["check"]["passed"] or run["check"]["commit"] != run["head_commit"]:
            yield f"{name} is ready with the check {run['check']}"
        for part in box["merged"]:
            if part["state"] == "merged" and f"good-{part['name']}" not in files:
                yield f"{name} lacks the work of {part['name']}"
