"""A container box beside stock sshd, with the same key exchange and cipher."""

import getpass
import itertools
import os
import socket
import statistics
from contextlib import contextmanager
from functools import partial

from hopd.system.programs import find_program
from tests.bench.figures import Fact, Ratio, alternately, timed
from tests.support.daemon import run, running
from tests.support.internet import PUBLIC, Site, serving
from tests.support.waiting import eventually

DRIVER, FLAGS = "container", ("--warm", "1", "--idle-suspend", "0")
SAME = ("-o", "KexAlgorithms=curve25519-sha256", "-c", "aes128-gcm@openssh.com")
BULK_MIB = 512


@contextmanager
def stock_sshd(folder, key):
    """Its sessions get an empty home, so that no shell start-up file slows the baseline."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    os.makedirs("/run/sshd", exist_ok=True)
    (folder / "empty").mkdir()
    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / "sshd.key").ok()
    settings = (f"ListenAddress 127.0.0.1:{port}", f"HostKey {folder}/sshd.key", f"AuthorizedKeysFile {key}.pub")
    (folder / "sshd.config").write_text(
        "\n".join((*settings, "StrictModes no", "PidFile none", f"SetEnv HOME={folder}/empty"))
    )
    (folder / "sshd.known").write_text(f"[127.0.0.1]:{port} {(folder / 'sshd.key.pub').read_text()}")
    options = ("-F", os.devnull, "-i", key, "-p", str(port), "-o", f"UserKnownHostsFile={folder}/sshd.known")
    ssh = ("ssh", *options, "-o", "BatchMode=yes", *SAME, f"{getpass.getuser()}@127.0.0.1")
    with running(find_program("sshd"), "-D", "-f", folder / "sshd.config"):
        eventually(lambda: run(*ssh, "true").status == 0, "sshd answer", patience=20)
        yield ssh


def guest_call(person, box, rounds):
    """Timed in the box."""
    script = f"""for _ in $(seq {rounds}); do
        a=$EPOCHREALTIME; box-guest status idle $RANDOM; b=$EPOCHREALTIME; python3 -c pass; echo $a $b $EPOCHREALTIME
    done"""
    moments = [[*map(float, line.split())] for line in person.ssh(box, script).ok().splitlines()]
    ours, theirs = zip(*((b - a, c - b) for a, b, c in moments), strict=True)
    return Ratio("box-guest status", ours, "python3 -c pass", theirs, at_most=2)


def _download(*prefix):
    return (
        float(run(*prefix, "curl", "-sfo", "/dev/null", "-w", "%{speed_download}", f"http://{PUBLIC}/big").ok()) / 1e6
    )


def measure(daemon, person):
    person.cli("new box --egress open").ok()
    box, spares = person.argv("box", options=SAME), itertools.count(1)
    daemon.await_log("a spare box is ready", next(spares))
    with stock_sshd(daemon.folder, person.key) as sshd:
        ours, theirs = alternately(40, lambda: timed((*box, "true")), lambda: timed((*sshd, "true")))
        yield Ratio("ssh box true", ours, "sshd", theirs, at_most=0.8)

        def from_the_pool():
            took = timed(person.argv("new", "echo", options=SAME))
            person.cli("rm --purge new").ok()
            daemon.await_log("a spare box is ready", next(spares))
            return took

        ours, theirs = alternately(20, from_the_pool, lambda: timed((*sshd, "true")))
        yield Ratio("new box from the pool", ours, "sshd's true", theirs, at_most=1.25)

        bulk = f"head -c {BULK_MIB}M /dev/zero"
        outputs = (partial(timed, (*ssh, bulk)) for ssh in (box, sshd))
        ours, theirs = alternately(11, *outputs)
        yield Ratio("bulk output", ours, "sshd", theirs, at_most=1.2)

        inputs = (partial(_rate, f'{bulk} | "$@" "cat > /dev/null"', ssh) for ssh in (box, sshd))
        ours, theirs = alternately(7, *inputs)
        yield Ratio("bulk input", ours, "sshd", theirs, at_least=0.7, unit="MiB/s")

    with open(daemon.folder / "big", "wb") as big:
        big.truncate(BULK_MIB << 20)
    with serving(Site(80, daemon.folder)):
        ours, theirs = alternately(5, lambda: _download(*box), _download)
    yield Ratio("download through egress", ours, "direct", theirs, unit="MB/s")
    yield Fact("the same", f"{statistics.median(ours):.0f} MB/s", "at least 100 MB/s", statistics.median(ours) >= 100)
    yield guest_call(person, "box", 40)


def _rate(script, ssh):
    return BULK_MIB / timed(("sh", "-c", script, "sh", *ssh))
