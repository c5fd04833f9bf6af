"""Many VMs at once, and many one after another."""

from pathlib import Path

import psutil

from tests.bench.figures import Fact
from tests.support.waiting import eventually

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
AT_ONCE, CYCLES = 20, 200


def measure(daemon, person):
    def holdings():
        eventually(lambda: not daemon.machine_processes(), "no process be left")
        process = psutil.Process(daemon.process.pid)
        return {
            "children": len(process.children(recursive=True)),
            "descriptors": process.num_fds(),
            "mounts": len(Path("/proc/mounts").read_text().splitlines()),
            "files": sum(1 for _ in daemon.state.rglob("*")),
        }

    def cycle():
        person.ssh("cycled", "ls /wrk").ok()
        person.cli("rm --purge cycled").ok()

    cycle()
    before, disk = holdings(), daemon.disk_used()
    for _ in range(CYCLES):
        cycle()
    after, grown = holdings(), daemon.disk_used() - disk
    yield Fact(f"after {CYCLES} create-and-remove cycles", _listed(after), _listed(before), after == before)
    # SQLite's write-ahead log fills to 4 MB before it is reused.
    yield Fact("disk grown by them", f"{grown / 2**20:.1f} MiB", "the database's log", grown < 5 << 20)

    names = [f"box{number}" for number in range(AT_ONCE)]
    for name in names:
        person.ssh(name, "true").ok()
    answering = sum(person.ssh(name, "hostname").out == f"{name}\n" for name in names)
    running = sum(box["state"] == "running" for box in person.json("ps"))
    memory = sum(psutil.Process(pid).memory_full_info().pss for pid in daemon.machine_processes()) >> 20
    host = f"{psutil.virtual_memory().total >> 20} MiB in the host"
    yield Fact(
        f"{AT_ONCE} medium boxes at once", f"{running} running, in {memory} MiB", host, answering == running == AT_ONCE
    )

    for name in names:
        person.cli("suspend", name).ok()
    left = holdings()["children"] + len(daemon.machine_processes())
    yield Fact(
        "the same, suspended",
        f"{left} processes",
        f"{(daemon.disk_used() - disk) // AT_ONCE >> 20} MiB of disk each",
        not left,
    )


def _listed(holdings):
    return ", ".join(f"{count} {what}" for what, count in holdings.items())
