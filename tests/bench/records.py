"""A long history: commands, start-up and the dashboard with 10,000 records, beside the same with 1,000."""

import json
import sqlite3
from contextlib import closing
from functools import partial

from tests.bench.figures import Fact, Ratio, clocked, timed
from tests.support import stand_in
from tests.support.model_api import say
from tests.support.tmux import terminal
from tests.support.web import PHONE, chromium, logged_in

DRIVER, FLAGS = "container", ()
FEW, MANY = 1000, 10_000
PAGES = "/ /?page=0 /new /projects /schedules /spending /trash /surfaces"
PAGES += " /boxes/first /boxes/first/diff /boxes/first/removal"
LIMITS = {"ps": 2, "top's first screen": 1.5} | {f"the page {path}": 1.5 for path in PAGES.split()}
# Resolves to the longest time for which the page could not respond.
LONGEST_TASK = """() => new Promise((done) => {
    let longest = 0;
    new PerformanceObserver((list) => list.getEntries().forEach((it) => (longest = Math.max(longest, it.duration))))
        .observe({type: "longtask", buffered: true});
    requestAnimationFrame(() => setTimeout(() => done(longest), 1000));
})"""


def multiply(daemon, box_id, numbers):
    """Copies one finished delegation's records."""
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database, database:
        database.row_factory = sqlite3.Row
        for table, column in (
            ("boxes", "id"),
            *((name, "box_id") for name in ("runs", "tasks", "attempts", "saves", "errands")),
        ):
            row = dict(database.execute(f"SELECT * FROM {table} WHERE {column} = ?", [box_id]).fetchone())
            fresh = ({"id": f"_{it:012x}", "box_id": f"_{it:012x}", "name": f"task-{it}"} for it in numbers)
            copies = ([changes.get(key, value) for key, value in row.items()] for changes in fresh)
            database.executemany(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", copies)


def first_screen_of_top(person):
    with terminal() as screen:
        screen.run(person.argv("cli", "top", options=["-t"]))
        screen.see("q quit")


def measure(daemon, person):
    person.cli("delegate --name first seq 100").ok()
    (first,) = person.json("wait first")
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    event = json.dumps({"type": "assistant", "message": {"content": [say("line %g " + "word " * 100)]}})
    stand_in.install(person, f"seq -f '{event}' 9000; {stand_in.SUCCESS}")
    person.ssh("odd", "box-guest agent go >/dev/null").ok()

    person.cli("delegate --name wide for n in $(seq 500); do seq -f 'the line numbered %g' 100 > file$n; done").ok()
    person.cli("wait wide").ok()

    def start_up():
        daemon.stop()
        return clocked(daemon.start)

    with chromium() as browser, logged_in(browser, person) as page:
        measures = {
            "ps": partial(timed, person.argv("cli", "ps")),
            "log": partial(timed, person.argv("cli", "log first")),
            "top's first screen": partial(clocked, partial(first_screen_of_top, person)),
            **{f"the page {path}": partial(clocked, partial(page.goto, daemon.url + path)) for path in PAGES.split()},
            "a search in the dashboard": partial(clocked, partial(page.goto, f"{daemon.url}/?q=task-77")),
            "start-up": start_up,
        }
        samples = []
        for numbers in (range(FEW), range(FEW, MANY)):
            multiply(daemon, first["id"], numbers)
            samples.append({name: [take() for _ in range(7)] for name, take in measures.items()})
        for name in measures:
            yield Ratio(
                f"{name}, {MANY:,} records",
                samples[1][name],
                f"{FEW:,}",
                samples[0][name],
                at_most=LIMITS.get(name, 10),
            )
        opening = [clocked(partial(page.goto, f"{daemon.url}/boxes/odd")) for _ in range(7)]
        stall = page.evaluate(LONGEST_TASK)
        yield Ratio("a 4 MB transcript's page", opening, "the fleet page", samples[1]["the page /"])
        yield Fact("its longest stall", f"{stall:.0f} ms" if stall else "under 50 ms", "200 ms", stall <= 200)
        page.set_viewport_size(PHONE)
        page.goto(f"{daemon.url}/boxes/wide/diff")
        for number in range(20, 500, 20):
            page.locator(".file summary").nth(number).click()
            page.locator(".file").nth(number).locator(".line").last.wait_for()
        stall = page.evaluate(LONGEST_TASK)
        shown = f"{stall:.0f} ms" if stall else "under 50 ms"
        yield Fact("the longest stall in a diff of 500 files and 50,000 lines", shown, "200 ms", stall <= 200)
