"""Saving a one-line change in a large repository."""

import json
import sqlite3
from contextlib import closing
from itertools import pairwise

from tests.bench.figures import Fact, Ratio
from tests.support import stand_in

DRIVER, FLAGS = "container", ()
FILES, COMMITS = 50_000, 20_000
# Runs in the box, so that no login is timed.
TIMER = """
import json, os, subprocess, time
def timed(*argv):
    started = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started
folder = os.getcwd()
noting = timed("box-guest", "folder", "begin", json.dumps({"cwd": folder}))
samples = []
for number in range(21):
    print(number, file=open("d0/f0", "a"), flush=True)
    save = timed("box-guest", "folder", "end", json.dumps({"cwd": folder, "branch": "hopd/big", "conversation": []}))
    samples.append((save, timed("git", "status")))
print(json.dumps([noting, samples]))
"""


def history():
    """For git fast-import."""
    for commit in range(COMMITS):
        yield f"commit refs/heads/main\ncommitter Dev <dev@box.test> {1_700_000_000 + commit} +0000\ndata 0\n"
        for number in (commit,) if commit else range(FILES):
            content = f"file {number}, as of commit {commit}\n"
            yield f"M 644 inline d{number % 500}/f{number}\ndata {len(content)}\n{content}"


def attempts(daemon, person, name, count):
    """For each, the seconds from the end of its run until it was saved, and the bytes that its save added."""
    sizes = [0]
    for number in range(count):
        command = f"continue {name}" if number else f"delegate --agent --keep --fork big --name {name}"
        person.cli(command, f"echo one line >> d{number}/f{number}").ok()
        (box,) = person.json("wait", name)
        assert len(box["run"]["files"]) == number + 1
        sizes.append(sum(path.stat().st_size for path in daemon.state.glob(f"runs/{box['id']}/**/*.sealed")))
    query = "SELECT saved_at - ended_at FROM saves JOIN runs USING (box_id, attempt) WHERE box_id = ? ORDER BY attempt"
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database:
        times = [seconds for (seconds,) in database.execute(query, [box["id"]])]
    assert all(after > before for before, after in pairwise(sizes))
    return list(zip(times, (after - before for before, after in pairwise(sizes)), strict=True))


def measure(daemon, person):
    stand_in.install_everywhere(person, stand_in.OBEY)
    make = "git init -qb main app; cd app; git fast-import --quiet; git reset -q --hard; sleep 1; git status"
    person.ssh("big:claude", make, stdin="".join(history())).ok()
    tasks = [attempts(daemon, person, f"task-{number}", 10) for number in range(3)]
    (first, first_sizes), (tenth, tenth_sizes) = (zip(*(task[at] for task in tasks), strict=True) for at in (0, 9))
    yield Ratio("saving a tenth attempt", tenth, "the first", first, at_most=1.2)
    baseline = f"the first, with all the history: {max(first_sizes):,}"
    yield Fact("what the tenth stores", f"{max(tenth_sizes):,} bytes", baseline, max(tenth_sizes) < 1e6)
    # From here on a remote has the history, as it usually does.
    on_a_remote = "git remote add origin https://forge.example/app; git update-ref refs/remotes/origin/main main"
    person.ssh("big", f"cd app; {on_a_remote}").ok()
    ((_, stored),) = attempts(daemon, person, "cloned", 1)
    yield Fact("what a first stores, with a remote", f"{stored:,} bytes", "under 1 MB", stored < 1e6)
    noting, samples = json.loads(person.ssh("big", "cd app; python3 -", stdin=TIMER).ok())
    saves, statuses = zip(*samples, strict=True)
    yield Ratio(f"saving it, with {FILES:,} files and {COMMITS:,} commits", saves, "git status", statuses, at_most=5)
    yield Ratio("noting that folder before the run, once", (noting,), "git status", statuses)
