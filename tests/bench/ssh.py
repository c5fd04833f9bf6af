"""A container box beside stock sshd, with the same key exchange and cipher."""

import getpass
import os
import socket
from contextlib import contextmanager

from hopd.programs import find_program
from tests.bench.figures import Ratio, alternately, timed
from tests.support.daemon import run, running
from tests.support.waiting import eventually

DRIVER, FLAGS = "container", ()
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


def measure(daemon, person):
    person.ssh("box", "true").ok()
    box, bulk = person.argv("box", options=SAME), f"head -c {BULK_MIB}M /dev/zero"
    with stock_sshd(daemon.folder, person.key) as sshd:
        ours, theirs = alternately(30, lambda: timed((*box, "true")), lambda: timed((*sshd, "true")))
        yield Ratio("ssh box true", ours, "sshd", theirs, at_most=1)
        ours, theirs = alternately(5, lambda: BULK_MIB / timed((*box, bulk)), lambda: BULK_MIB / timed((*sshd, bulk)))
        yield Ratio("bulk output", ours, "sshd", theirs, at_least=0.7, unit="MiB/s")
