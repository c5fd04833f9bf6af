"""What a VM takes of the host's memory beyond its guest's RAM, which a Nomad job has to reserve."""

import subprocess
import sys
from pathlib import Path

from hopd.drivers.nomad.jobs import overhead_mb
from tests.bench.figures import Fact

DRIVER, FLAGS = "vm", ("--warm", "0", "--idle-suspend", "0")
# QEMU keeps what it has translated, so this runs many different programs. It also writes a large disk.
WORK = """python3 -c 'held = b"x" * 600_000_000'; head -c 1500M /dev/zero > big
    for round in 1 2 3 4 5 6; do
        node -e 'for (let n = 0; n < 3e3; n++) new Function("a", `return a * ${n}`)(n)'; git --version; gh --version
        claude --version; vim --version; python3 -c 'import asyncio, sqlite3, ssl'; echo 'int main() {}' | gcc -O2 -xc -
    done >/dev/null"""
NODE = "import hopd.drivers.nomad.node.main, hopd.drivers.qemu.driver; print(open('/proc/self/status').read())"


def unreclaimable_mb(status):
    fields = dict(line.split(":", 1) for line in status.strip().splitlines())
    return sum(int(fields[name].split()[0]) for name in ("RssAnon", "VmPTE")) >> 10


def measure(daemon, person):
    person.ssh("box:claude:small", "true").ok()
    qemu = Path(f"/proc/{daemon.qemu_of(person.box('box')['id'])}/status")
    copier = Path(f"/proc/{daemon.process.pid}/status")
    fresh = unreclaimable_mb(qemu.read_text())
    person.ssh("box", WORK).ok()
    worked, before = unreclaimable_mb(qemu.read_text()), unreclaimable_mb(copier.read_text())
    peak = worked
    with person.start("cli", "fork box copy") as fork:
        while fork.poll() is None:
            peak = max(peak, unreclaimable_mb(qemu.read_text()) + unreclaimable_mb(copier.read_text()) - before)
    node = unreclaimable_mb(subprocess.run([sys.executable, "-c", NODE], capture_output=True, text=True).stdout)
    for name, used in {"when fresh": fresh, "after much work": worked, "during a fork": peak}.items():
        reserved = overhead_mb("vm", 1024)
        yield Fact(
            f"QEMU's own memory {name}",
            f"{used} MiB, and {node} for hopd-node",
            f"{reserved} MiB",
            used + node < reserved,
        )
