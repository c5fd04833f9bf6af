"""One user's work, with a ledger of all that the daemon has acknowledged."""

import itertools
import json
import time
from collections import Counter

from tests.support.waiting import eventually

_PAUSE_AFTER_FAILING = 0.5


def is_busy(box):
    return bool(box["task"]) and box["status"] in ("idle", "working", "needs-you")


class Stepper:
    """Takes random steps. Each says whether the daemon acknowledged it, or returns None if it did not apply."""

    def __init__(self, person, random):
        self.person, self.random = person, random
        self.counts, self.steps = Counter(), []
        self._numbers = itertools.count()

    def work(self, stop):
        while not stop.is_set():
            step = self.random.choice(self.steps)
            acknowledged = step(f"n{next(self._numbers)}")
            self.counts["acknowledged" if acknowledged else "failed" if acknowledged is False else "skipped"] += 1
            if acknowledged is False:
                time.sleep(_PAUSE_AFTER_FAILING)

    def _cli(self, *words, **extra):
        return self.person.cli(*words, **extra).status == 0

    def answer(self, text):
        """For a user whose tasks ask questions."""

    def settle(self):
        def quiet():
            self.answer("last")
            return not any(map(is_busy, self.person.json("ps")))

        eventually(quiet, "every task end")


class Worker(Stepper):
    def __init__(self, person, random):
        super().__init__(person, random)
        self.boxes, self.removed, self.tasks, self.secrets, self.surfaces = {}, [], [], set(), {}
        self.shared, self.answers = [], {}
        self.steps = [self.make, self.write, self.write, self.share, self.delegate, self.answer, self.answer]
        self.steps += [self.store, self.sleep, self.fork, self.publish, self.remove]

    def _box(self):
        return self.random.choice(sorted(self.boxes)) if self.boxes else None

    def _in(self, box, command):
        """By id, so that a box which was lost is not quietly made again."""
        return self.person.ssh(self.boxes[box]["id"], command).status == 0

    def _made(self, name, result, lines):
        if result.status == 0:
            made = json.loads(result.out)
            self.boxes[name] = {"id": (made[0] if isinstance(made, list) else made)["id"], "lines": list(lines)}
        else:
            self._cli("rm --purge", name)
        return result.status == 0

    def make(self, name):
        return (
            None if len(self.boxes) > 1 else self._made(name, self.person.cli("new", name, "--size small --json"), [])
        )

    def fork(self, name):
        if len(self.boxes) != 1:
            return None
        return self._made(name, self.person.cli("fork", box := self._box(), name, "--json"), self.boxes[box]["lines"])

    def write(self, line):
        if box := self._box():
            if done := self._in(box, f"echo {line} >> ledger && sync ledger ."):
                self.boxes[box]["lines"].append(line)
            return done
        return None

    def share(self, name):
        if box := self._box():
            if done := self._in(box, f"echo {name} > /wrk/{name} && sync /wrk/{name}"):
                self.shared.append(name)
            return done
        return None

    def publish(self, name):
        if box := self._box():
            if done := self._in(box, f"box-guest surface page {name}"):
                self.surfaces[box] = name
            return done
        return None

    def sleep(self, _):
        return self._cli("suspend", box) if (box := self._box()) else None

    def remove(self, _):
        if len(self.boxes) < 2 or self.random.random() < 0.5:
            return None
        del self.boxes[box := self._box()]
        self.surfaces.pop(box, None)
        if done := self._cli("rm --purge", box):
            self.removed.append(box)
        return done

    def store(self, name):
        if len(self.secrets) >= 150:
            return None
        if done := self._cli("secret set", name.upper(), stdin=f"value-of-{name.upper()}"):
            self.secrets.add(name.upper())
        return done

    def delegate(self, name):
        listing = self.person.cli("ps --json")
        if listing.status or any(map(is_busy, json.loads(listing.out))):
            return None
        task = f"echo once >> /wrk/{name}.runs; seq 500; box-guest ask {name} | tee answer"
        if done := self._cli("delegate --size small --name", name, task):
            self.tasks.append(name)
        return done

    def answer(self, text):
        listing = self.person.cli("asks --json")
        for ask in json.loads(listing.out) if listing.status == 0 else ():
            if done := self._cli("answer", ask["id"], text):
                self.answers[ask["box"]] = text
            return done
        return None

    def losses(self, hurt):
        """`hurt` has the ids of the boxes that were killed, or met a full disk. Only their tasks may fail."""
        person, listed = self.person, {box["name"]: box for box in self.person.json("ps")}
        yield from (f"the box {name}" for name in (*self.boxes, *self.tasks) if name not in listed)
        yield from (f"the removal of {name}" for name in self.removed if name in listed)
        shown = {it["box"] for it in person.json("surfaces")}
        yield from (f"the surface of {box}" for box in self.surfaces.keys() - shown)
        for name, box in self.boxes.items():
            found = person.ssh(box["id"], "touch ledger; cat ledger")
            yield from (
                f"{line} in {name} ({found.err})"
                for line in box["lines"]
                if line not in found.out.replace("\0", " ").split()
            )
        seen = person.ssh("inspector::small", "env; cd /wrk; grep -r ^ .").out.splitlines()
        person.cli("rm --purge inspector").ok()
        yield from (f"the secret {name}" for name in self.secrets if f"{name}=value-of-{name}" not in seen)
        yield from (f"/wrk/{name}" for name in self.shared if f"./{name}:{name}" not in seen)
        for name in (name for name in self.tasks if name in listed):
            box = person.json("show", name)
            self.counts[f"tasks {box['status']}"] += 1
            if seen.count(f"./{name}.runs:once") > 1:
                yield f"{name} ran twice"
            if name in self.answers and self.answers[name] not in [it["answer"] for it in box["run"]["asks"]]:
                yield f"the answer to {name}"
            if box["status"] == "done":
                lines = [event["data"] for event in person.json("log", name)["events"]]
                if lines[:500] != [str(number) for number in range(1, 501)] and box["id"] not in hurt:
                    yield f"lines of the transcript of {name}"
                if box["id"] not in hurt and f"+{self.answers.get(name, '')}" not in person.cli("diff", name).out:
                    yield f"the diff of {name}"
            elif box["id"] not in hurt:
                yield f"the task {name}: {box['status']}, {box['message']}"
