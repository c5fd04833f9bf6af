"""A command through the SDK, beside `runc exec` in the same container and stock sshd over a ControlMaster."""

import time
from contextlib import contextmanager
from pathlib import Path

from hopd.client import Hopd
from hopd.drivers.container.bundle import STAGE
from hopd.drivers.container.driver import _runc, container_name
from tests.bench.figures import Ratio, alternately, timed
from tests.bench.ssh import stock_sshd
from tests.support.daemon import running
from tests.support.waiting import eventually

DRIVER, FLAGS = "container", ()
ROUNDS = 200


@contextmanager
def runc_exec(folder):
    """runc starts in the path of the container's root, which otherwise exists only in the box's mount namespace."""
    (root := Path(STAGE, "root")).mkdir(exist_ok=True)
    try:
        yield _runc("exec", container_name(folder))
    finally:
        root.rmdir()


def measure(daemon, person):
    hopd = Hopd(f"localhost:{daemon.port}", key_file=person.key, known_hosts=daemon.state / "known_hosts")
    with hopd, hopd.boxes.create() as box, stock_sshd(daemon.folder, person.key) as (ssh, *login):

        def through_sdk():
            started = time.perf_counter()
            assert box.exec("true").exit_code == 0
            return time.perf_counter() - started

        shared = (ssh, "-S", master := daemon.folder / "master", *login)
        with running(ssh, "-MN", *shared[1:]), runc_exec(daemon.state / "boxes" / box.id) as runc:
            eventually(master.exists, "the ControlMaster listen")
            ours, by_runc, by_sshd = alternately(
                ROUNDS, through_sdk, lambda: timed((*runc, "true")), lambda: timed((*shared, "true"))
            )
    yield Ratio("SDK exec true", ours, "runc exec", by_runc, at_most=0.333)
    yield Ratio("SDK exec true", ours, "sshd, ControlMaster", by_sshd, at_most=1)
