"""How many of another user's queued tasks start before one that is handed out after them all."""

from tests.bench.figures import Fact
from tests.support.receipts import settled
from tests.support.waiting import eventually

DRIVER, FLAGS = "container", ("--overcommit", "0.1")
QUEUED = 40


def measure(daemon, person):
    other = daemon.person("bob")
    theirs = other.cli(f"delegate --copies {QUEUED} --size small -- -", stdin="date +%s.%N; sleep 2").ok().split()
    eventually(lambda: any(box["status"] == "done" for box in other.json("ps")), "a first task end")
    (mine,) = person.cli("delegate --size small -- -", stdin="date +%s.%N").ok().split()
    still_queued = {box["name"] for box in other.json("ps") if box["state"] == "queued"}
    assert still_queued, "the other user must have a queue"
    started_at = float(settled(person, mine)[0]["result"])
    ahead = sum(box["name"] in still_queued and float(box["result"]) < started_at for box in settled(other, *theirs))
    found = f"{ahead} of the {len(still_queued)} that were still queued"
    yield Fact("another user's tasks that start before mine", found, "none", ahead == 0)
