"""How long a VM takes to hand over, to the end of a first `ssh NAME true`."""

import itertools
import time

from tests.bench.figures import Ratio, alternately, timed
from tests.support.waiting import eventually

DRIVER, FLAGS = "vm", ("--warm", "1", "--idle-suspend", "0")
ROUNDS = 7


def measure(daemon, person):
    person.ssh("running", "true").ok()
    spares = itertools.count(1)

    def first_command(name, *before):
        took = timed(*(person.argv("cli", command) for command in before), person.argv(name, "true"))
        if name == "new":
            person.cli("rm new").ok()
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

    for label, fill in (("fresh", "true"), ("1 GB of files", "head -c 1G /dev/zero | tr '\\0' x > big; sync")):
        person.ssh("running", fill).ok()
        yield Ratio(f"a fork's pause, {label}", [_pause(person) for _ in range(3)], "cold boot", boots)


def _pause(person):
    """The longest silence of a source that prints fifty times a second."""
    with person.start("running", "python3 -uc 'import time\nwhile True: print(); time.sleep(0.02)'") as client:
        client.stdout.readline()
        with person.start("cli", "fork running new") as fork:
            moments = [time.perf_counter()]
            while fork.poll() is None:
                client.stdout.readline()
                moments.append(time.perf_counter())
    person.cli("rm new").ok()
    return max(later - earlier for earlier, later in itertools.pairwise(moments))
