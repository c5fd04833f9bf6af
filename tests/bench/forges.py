"""The requests that it takes to follow 200 pull requests on the fake GitHub, for six simulated hours.

The delays are the longest of the last three hours, by when all 200 have been read for the first time.
"""

import anyio

from tests.bench.figures import Fact
from tests.support.forges.busy_day import PULL_REQUESTS, BusyDay

DRIVER, FLAGS = "container", ()


def measure(daemon, person):
    for repositories in (1, 20, 200):
        day = BusyDay(repositories)
        anyio.run(day.run, 180, 30, 10)
        day.delays = {kind: [] for kind in day.delays}
        anyio.run(day.run, 180, 30, 10)
        most = day.most_in_an_hour()
        name = f"Following {PULL_REQUESTS} pull requests in {repositories} busy repositories"
        slowest = {kind: max(delays) // 60 for kind, delays in day.delays.items()}
        found = f"{most} requests an hour; a comment in {slowest['comment']} min, a failed job in {slowest['failure']}"
        yield Fact(name, found, "a fifth of GitHub's limit: 1000", met=most < 1000)
