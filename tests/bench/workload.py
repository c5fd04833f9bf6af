"""A real job, from the archive that is sent to the last test: in an emulated VM, beside plain QEMU.

`python -m tests.bench.workload` fetches the project and its wheels, since the bench itself has no network.
"""

import shlex
import subprocess
import sys
import tarfile
from functools import partial
from io import BytesIO
from pathlib import Path

from tests.bench.figures import Ratio, alternately, clocked
from tests.bench.plain_vm import plain_vm

DRIVER, FLAGS = "vm", ("--warm", "0", "--idle-suspend", "0")
FETCHED = Path(sys.prefix, "wheels/workload")
PROJECT, WHEELS = "h11==0.16.0", ("pytest==8.4.2", "setuptools==80.9.0", "wheel==0.45.1")
# The test that is left out needs a loopback interface, which plain QEMU has not set up.
JOB = """set -e; export PATH=/usr/local/bin:/usr/bin:/bin HOME=$(mktemp -d -p /var/tmp) UV_OFFLINE=1; cd
    head -c {size} | tar x; tar xf h11-*.tar.gz; uv venv -q env; . env/bin/activate
    uv pip install -q --no-index --find-links . pytest ./h11-*/
    pytest -q --ignore-glob '*stdlib_http*' h11-*/h11/tests | tail -1"""


def archive_and_job():
    with tarfile.open(fileobj=(archive := BytesIO()), mode="w") as tar:
        for path in sorted(FETCHED.iterdir()):
            tar.add(path, path.name)
    return archive.getvalue(), JOB.format(size=archive.tell())


def timed_job(run):
    printed = []
    took = clocked(lambda: printed.append(run()))
    assert " passed" in printed[0] and "failed" not in printed[0], printed
    return took


def over_ssh(person, archive, job):
    return subprocess.run(person.argv("box", job), input=archive, stdout=subprocess.PIPE).stdout.decode()


def measure(daemon, person):
    archive, job = archive_and_job()
    person.ssh("box", "true").ok()
    with plain_vm(daemon.folder, f"/bin/bash -c {shlex.quote(job)} 2>&1") as port, port.makefile() as lines:

        def plain():
            port.sendall(b"\n" + archive)
            return lines.readline()

        runs = (partial(timed_job, it) for it in (partial(over_ssh, person, archive, job), plain))
        ours, theirs = alternately(5, *runs)
    yield Ratio("unpack, install and test h11", ours, "plain QEMU", theirs, at_most=1.1)


if __name__ == "__main__":
    download = (sys.executable, "-m", "pip", "download", "--quiet", "--dest", FETCHED)
    subprocess.run([*download, "--no-deps", "--no-binary=h11", PROJECT], check=True)
    subprocess.run([*download, "--only-binary=:all:", "--python-version=3.13", *WHEELS], check=True)
