"""How long a VM takes to hand over, to the end of a first `ssh NAME true`."""

import itertools
from concurrent.futures import ThreadPoolExecutor

from tests.bench.figures import Ratio, alternately, clocked, timed
from tests.support.waiting import eventually

DRIVER, FLAGS = "vm", ("--warm", "1", "--idle-suspend", "0")
ROUNDS = 7


def measure(daemon, person):
    person.ssh("running", "true").ok()
    spares = itertools.count(1)

    def first_command(name, *before):
        took = timed(*(person.argv("cli", command) for command in before), person.argv(name, "true"))
        if name == "new":
            person.cli("rm --purge new").ok()
        return took

    def running():
        daemon.await_log("a spare box is ready", next(spares))
        return first_command("running")

    def cold():
        person.ssh("running", "sudo poweroff")
        person.await_box("running", state="off")
        return first_command("running")

    def woken():
        person.cli("suspend running").ok()
        eventually(lambda: not daemon.machine_processes(), "no process be left")
        return first_command("running")

    baseline, pooled = alternately(3 * ROUNDS, running, lambda: first_command("new"))
    yield Ratio("new box from the pool", pooled, "running box", baseline, at_most=1.5)

    daemon.stop()
    daemon.flags = (*daemon.flags, "--warm", "0")
    daemon.start()
    person.ssh("running", "true").ok()
    boots, *others = alternately(
        ROUNDS, cold, lambda: first_command("new"), woken, lambda: first_command("new", "fork running new")
    )
    for name, samples in zip(("new box with no pool", "waking", "forking"), others, strict=True):
        yield Ratio(name, samples, "cold boot", boots, at_most=0.25)
    runs, fresh = alternately(ROUNDS, lambda: first_command("running"), lambda: first_command("new"))
    yield Ratio("new box with no pool", fresh, "running box", runs, at_most=4)

    def ten(workers):
        names = [f"one-of-ten-{number}" for number in range(10)]
        with ThreadPoolExecutor(workers) as pool:
            took = clocked(lambda: list(pool.map(first_command, names)))
        person.cli("rm --purge", *names).ok()
        return took

    at_once, in_turn = alternately(3, lambda: ten(10), lambda: ten(1))
    yield Ratio("ten new boxes at once", at_once, "in turn", in_turn, at_most=1)
