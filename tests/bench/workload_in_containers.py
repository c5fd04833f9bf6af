"""The job of `workload` in a container, beside the host with the same programs."""

from functools import partial

from tests.bench.figures import Ratio, alternately
from tests.bench.plain_vm import base_image
from tests.bench.workload import FLAGS, archive_and_job, over_ssh, timed_job
from tests.support.daemon import run

__all__ = ["DRIVER", "FLAGS", "measure"]
DRIVER = "container"


def measure(daemon, person):
    archive, job = archive_and_job()
    (root := daemon.folder / "root").mkdir()
    run("debugfs", "-R", f"rdump / {root}", base_image().disk).ok()
    person.ssh("box", "true").ok()

    def on_the_host():
        mounts = ("--bind", root, "/", "--dev", "/dev", "--proc", "/proc")
        return run("bwrap", *mounts, "sh", "-c", job, stdin=archive, env={"PATH": "/usr/bin:/bin"}).ok()

    runs = (partial(timed_job, it) for it in (partial(over_ssh, person, archive, job), on_the_host))
    ours, theirs = alternately(15, *runs)
    yield Ratio("unpack, install and test h11", ours, "the host", theirs, at_most=1.1)
