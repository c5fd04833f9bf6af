"""Many delegations at once, and one that floods."""

import statistics
import time
from datetime import datetime

import psutil

from tests.bench.figures import Fact, Ratio, timed

DRIVER, FLAGS = "container", ()
TASKS, FLOOD_MB, CAP = 100, 100, 4 << 20


def measure(daemon, person):
    started = time.perf_counter()
    names = person.cli(f"delegate --name many --copies {TASKS} hostname").ok().split()
    right = sum(box["result"] == box["name"] and box["status"] == "done" for box in person.json("wait", *names))
    yield Fact(
        f"{TASKS} delegations at once", f"{right} right, in {time.perf_counter() - started:.0f} s", "", right == TASKS
    )
    person.cli("rm --purge", *names).ok()

    process, ps = psutil.Process(daemon.process.pid), person.argv("cli", "ps")
    idle, busy, memory = [timed(ps) for _ in range(30)], [], [process.memory_info().rss]
    rates, kept = [], 0
    for _ in range(5):
        person.cli(f"delegate --name flood yes {'x' * 79} | head -c {FLOOD_MB}MB").ok()
        while (box := person.box("flood"))["exit_code"] is None:
            if box["log"]:
                busy.append(timed(ps))
                memory.append(process.memory_info().rss)
        (run,) = (it["run"] for it in person.json("wait flood"))
        took = datetime.fromisoformat(run["ended_at"]) - datetime.fromisoformat(run["started_at"])
        rates.append(FLOOD_MB / took.total_seconds())
        kept = max(kept, sum(path.stat().st_size for path in daemon.state.glob("runs/*/1/*.jsonl")))
        person.cli("rm --purge flood").ok()
    rate, grown = statistics.median(rates), max(memory) - memory[0]
    yield Fact(f"a run that prints {FLOOD_MB} MB", f"{rate:.0f} MB/s", "at least 20 MB/s", rate >= 20)
    yield Fact(
        "the daemon's growth meanwhile", f"{grown / 2**20:.0f} MiB", f"from {memory[0] >> 20} MiB", grown < 16 << 20
    )
    yield Fact("its transcript", f"{kept / 2**20:.2f} MiB", "the cap of 4 MiB", kept <= CAP)
    yield Ratio("ps meanwhile", busy, "idle", idle, at_most=2)
