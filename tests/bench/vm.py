"""A running VM, beside stock sshd and beside the bare serial port that its link runs on."""

import time
from functools import partial

from tests.bench.figures import Ratio, alternately, timed
from tests.bench.plain_vm import plain_vm
from tests.bench.ssh import SAME, guest_call, stock_sshd

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
BULK_MIB = 128
BULK = f"dd if=/dev/zero bs=64K count={BULK_MIB * 16} status=none"


def _raw_rate(port):
    started, left = time.perf_counter(), BULK_MIB << 20
    port.send(b"\n")
    while left:
        left -= len(port.recv(1 << 20))
    return BULK_MIB / (time.perf_counter() - started)


def _rate(box, command):
    return BULK_MIB / timed((*box, command))


def measure(daemon, person):
    person.ssh("box", "true").ok()
    box = person.argv("box", options=SAME)
    with stock_sshd(daemon.folder, person.key) as sshd:
        ours, theirs = alternately(40, lambda: timed((*box, "true")), lambda: timed((*sshd, "true")))
    yield Ratio("ssh box true", ours, "sshd", theirs, at_most=1.5)
    with plain_vm(daemon.folder, BULK) as port:
        raw = partial(_raw_rate, port)
        drained = f"{BULK} | python3 -ISc 'import os\nwhile os.read(0, 1 << 16): pass'"
        ours, piped, theirs = alternately(5, *(partial(_rate, box, it) for it in (BULK, drained)), raw)
    yield Ratio("bulk output", ours, "raw virtio-serial", theirs, at_least=0.2, unit="MiB/s")
    yield Ratio("a pipe in the guest, only read", piped, "raw virtio-serial", theirs, unit="MiB/s")
    yield guest_call(person, "box", 20)
