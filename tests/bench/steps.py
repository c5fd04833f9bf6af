"""Recording an agent's steps in a large repository."""

import json

import pyzstd

from tests.bench.figures import Fact, Ratio
from tests.bench.saving import FILES, history

DRIVER, FLAGS = "container", ()
STEPS = 500
# Runs in the box, so that no login is timed. Each step adds a line to a file, and every tenth is committed.
TIMER = f"""
import json, os, subprocess, time
def timed(*argv, stdin=b""):
    started = time.perf_counter()
    subprocess.run(argv, check=True, input=stdin, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
timed("box-guest", "folder", "begin", json.dumps({{"cwd": os.getcwd()}}))
samples = []
for number in range({STEPS}):
    print(number, file=open(f"d{{number % 50}}/f{{number % 50}}", "a"), flush=True)
    step = timed("box-guest", "note_step", "run", stdin=b'{{"tool_use_id":"call%d"}}' % number)
    if number % 10 == 9:
        samples.append((step, timed("git", "status")))
        timed("git", "commit", "-qam", "More")
print(json.dumps(samples))
"""


def measure(daemon, person):
    make = "git init -qb main app; cd app; git fast-import --quiet; git reset -q --hard; sleep 1; git status"
    person.ssh("big", make, stdin="".join(history())).ok()
    steps, statuses = zip(*json.loads(person.ssh("big", "cd app; python3 -", stdin=TIMER).ok()), strict=True)
    yield Ratio(f"recording a step, with {FILES:,} files", steps, "git status", statuses, at_most=1.5)
    records = person.ssh("big", """box-guest folder steps '{"run": "run"}'""").stdout
    assert records.count(b'"is_lost": false') == STEPS
    stored = len(pyzstd.compress(records))
    yield Fact(f"what {STEPS} steps store", f"{stored:,} bytes", "under 20 MB", stored < 20e6)
