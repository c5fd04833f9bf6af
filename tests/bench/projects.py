"""How soon a project's task begins, beside a task in a plain fork of a box that has had the same set-up."""

from datetime import datetime
from functools import partial

from tests.bench.figures import Fact, Ratio, alternately, clocked
from tests.bench.workload import archive_and_job
from tests.support.receipts import delegated, settled

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
ROUNDS = 5
CROWD = 20
ORIGIN = "/wrk/h11.git"
SET_UP = "pip install -q --user --no-index --find-links /wrk/wheels pytest -e ."
MAKE_THE_REPOSITORY = f"""set -e; mkdir /wrk/wheels; tar x -m --no-same-owner -C /wrk/wheels
    tar xf /wrk/wheels/h11-*.tar.gz; mv h11-* h11; cd h11; git init -q -b main; git add .; git commit -qm Start
    git gc -q; git clone -q --bare --no-hardlinks . {ORIGIN}; git remote add origin {ORIGIN}"""


def measure(daemon, person):
    person.ssh("source", MAKE_THE_REPOSITORY, stdin=archive_and_job()[0]).ok()
    install = clocked(lambda: person.ssh("source", f"set -e; cd h11; {SET_UP}").ok())
    person.cli("project set h11", stdin=f'repo = "file://{ORIGIN}"\nsetup = "{SET_UP}"').ok()
    person.cli("project refresh h11").ok()

    def start_up(*options):
        sent = datetime.now().timestamp()
        box = delegated(person, *options, "true")
        person.cli("rm --purge", box["name"]).ok()
        return datetime.fromisoformat(box["run"]["started_at"]).timestamp() - sent

    def after_a_commit():
        person.ssh("source", "cd h11; date +%N >> README.rst; git commit -qam More; git push -q origin main").ok()
        return start_up("--project h11")

    forked, unmoved, moved = alternately(
        ROUNDS, partial(start_up, "--fork source"), partial(start_up, "--project h11"), after_a_commit
    )
    yield Fact("the set-up that is saved", f"{install:.0f} s", "about a minute", install > 20)
    yield Ratio("a project's task, to its first command", unmoved, "a fork's", forked, at_most=1.5)
    yield Ratio("the same, when main has moved", moved, "a fork's", forked, at_most=1.5)

    names = person.cli(f"delegate --project h11 --copies {CROWD} true").ok().split()
    boxes = settled(person, *names)
    assert {box["status"] for box in boxes} == {"done"}
    # Any run before a task's own is a fetch.
    fetches = sum(box["run"]["number"] - 1 for box in boxes)
    yield Fact(f"fetches for {CROWD} tasks at once", str(fetches), "1", fetches == 1)
