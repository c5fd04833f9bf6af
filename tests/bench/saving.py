"""Saving a one-line change in a large repository."""

import json

from tests.bench.figures import Fact, Ratio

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


def measure(daemon, person):
    make = "git init -qb main app; cd app; git fast-import --quiet; git reset -q --hard; sleep 1; git status"
    person.ssh("big", make, stdin="".join(history())).ok()
    (name,) = person.cli("delegate --fork big echo one line >> d0/f0").ok().split()
    (box,) = person.json("wait", name)
    stored = sum(path.stat().st_size for path in daemon.state.glob(f"runs/{box['id']}/*.sealed"))
    is_saved = box["state"] == "archived" and bool(box["run"]["head_commit"])
    yield Fact("what a one-line change stores", f"{stored:,} bytes", "under 1 MB", is_saved and stored < 1e6)
    noting, samples = json.loads(person.ssh("big", "cd app; python3 -", stdin=TIMER).ok())
    saves, statuses = zip(*samples, strict=True)
    yield Ratio(f"saving it, with {FILES:,} files and {COMMITS:,} commits", saves, "git status", statuses, at_most=5)
    yield Ratio("noting that folder before the run, once", (noting,), "git status", statuses)
