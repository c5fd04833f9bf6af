"""Forks of a VM that has 1 GB in use: its pause beside a fresh VM's, and eight copies beside one."""

import itertools
import time
from pathlib import Path

import psutil

from tests.bench.figures import Ratio, alternately, timed

DRIVER, FLAGS = "vm", ("--warm", "0", "--idle-suspend", "0")
HOLD = """(setsid python3 -uc 'import time; held = b"x" * 10**9; print(); time.sleep(9999)' 2>&1 &) | head -1"""
WRITE = 'rm -f big; python3 -c \'open("big", "wb").writelines([b"x" * 10**6] * 1000)\''


def _pause(person, box, before="true"):
    """The longest silence of a source that prints fifty times a second."""
    person.ssh(box, before).ok()
    with person.start(box, "python3 -uc 'import time\nwhile True: print(); time.sleep(0.02)'") as client:
        client.stdout.readline()
        with person.start("cli", f"fork {box} new") as fork:
            moments = [time.perf_counter()]
            while fork.poll() is None:
                client.stdout.readline()
                moments.append(time.perf_counter())
    person.cli("rm --purge new").ok()
    return max(later - earlier for earlier, later in itertools.pairwise(moments))


def _memory_of(daemon, boxes):
    """Their QEMUs' own pages, and each file that holds their RAM, once however many share it."""
    own, files = 0, {}
    for box in boxes:
        qemu = psutil.Process(daemon.qemu_of(box))
        own += qemu.memory_info().rss - qemu.memory_info().shared
        memfds = [it for it in Path(f"/proc/{qemu.pid}/fd").iterdir() if "hopd-saved-memory" in it.readlink().name]
        found = (memfds or [daemon.ram_of(box)])[0].stat()
        files[found.st_dev, found.st_ino] = found.st_blocks * 512
    return own + sum(files.values())


def measure(daemon, person):
    person.ssh("holding", HOLD).ok()
    fresh, holding, written = alternately(
        5, lambda: _pause(person, "fresh"), lambda: _pause(person, "holding"), lambda: _pause(person, "written", WRITE)
    )
    yield Ratio("a fork's pause, a process holds 1 GB", holding, "a fresh box", fresh, at_most=2)
    yield Ratio("a fork's pause, 1 GB just written", written, "a fresh box", fresh, at_most=2)
    person.cli("rm --purge fresh holding").ok()

    def copies(count):
        """The time to make them, and the MB of memory and disk that they then take."""
        names, disk = [f"copy{number}" for number in range(count)], daemon.disk_used()
        took = timed(person.argv("cli", "fork written", *names))
        time.sleep(5)
        ram = _memory_of(daemon, [person.box(name)["id"] for name in names])
        used = (ram + daemon.disk_used() - disk) / 1e6
        person.cli("rm --purge", *names).ok()
        return took, used

    eight, one = (list(zip(*it, strict=True)) for it in alternately(3, lambda: copies(8), lambda: copies(1)))
    yield Ratio("eight forks", eight[0], "one", one[0], at_most=3)
    yield Ratio("their memory and disk", eight[1], "one's", one[1], at_most=2, unit="MB")
