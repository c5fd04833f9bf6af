"""What a box that only changes its RAM writes to the host's disk, beside the same work on a mapped file there."""

import sys
import time

import psutil

from tests.bench.figures import Ratio
from tests.support.daemon import running

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
_DIRTY = """
import itertools, mmap, sys
size = 512 << 20
if sys.argv[1:]:
    file = open(sys.argv[1], "w+b")
    file.truncate(size)
memory = mmap.mmap(file.fileno() if sys.argv[1:] else -1, size)
for turn in itertools.count():
    memory[::4096] = bytes([turn % 256]) * (size // 4096)
    print(flush=True) if turn == 0 else None
"""


def _written_in_a_minute(pids):
    """MiB. Linux charges a process for a page each time that it turns a clean one dirty."""

    def total():
        return sum(psutil.Process(pid).io_counters().write_bytes for pid in pids)

    before = total()
    time.sleep(60)
    return (total() - before) / 2**20


def measure(daemon, person):
    person.ssh("box", "cat > dirty.py; sync", stdin=_DIRTY).ok()
    with person.start("box", "python3 dirty.py") as client:
        client.stdout.readline()
        box = _written_in_a_minute([daemon.process.pid, daemon.qemu_of(person.box("box")["id"])])
    person.cli("rm --purge box").ok()
    with running(sys.executable, "-c", _DIRTY, daemon.folder / "mapped") as process:
        process.stdout.readline()
        mapped = _written_in_a_minute([process.pid])
    yield Ratio("written in a minute of dirtying 512 MiB", [box], "a mapped file", [mapped], at_most=0.1, unit="MiB")
