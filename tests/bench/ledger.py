"""`usage` over a million charges, beside a `ps` of one box."""

import json
import sqlite3
import time
from contextlib import closing
from functools import partial

from tests.bench.figures import Ratio, alternately, timed

DRIVER, FLAGS = "container", ()
CHARGES, BOXES, DAYS = 1_000_000, 5000, 29


def measure(daemon, person):
    """Each box spends for a few minutes, on two models, and the boxes are spread over the month."""
    person.cli("new only").ok()
    began, each = time.time() - DAYS * 86400, DAYS * 86400 / CHARGES
    spenders = (
        (f"_{box:012x}", 1, person.name, f"task-{box}", "default", None, json.dumps({"project": f"app-{box % 20}"}))
        for box in range(BOXES)
    )
    charges = (
        (f"_{number * BOXES // CHARGES:012x}", began + number * each, f"model-{number % 2}", 100, 20, 0, 0, 0.01)
        for number in range(CHARGES)
    )
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database, database:
        database.executemany("INSERT INTO spenders VALUES (?, ?, ?, ?, ?, ?, ?)", spenders)
        database.executemany("INSERT INTO charges VALUES (?, ?, ?, ?, ?, ?, ?, ?)", charges)
    assert round(sum(row["cost_usd"] for row in person.json("usage")["rows"])) == CHARGES / 100
    for command in ("usage", "usage --by project,model"):
        usage, ps = alternately(15, *(partial(timed, person.argv("cli", it)) for it in (command, "ps")))
        yield Ratio(f"{command}, over {CHARGES:,} charges", usage, "ps", ps, at_most=3)
