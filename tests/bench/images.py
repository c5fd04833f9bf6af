"""Users' images, and what the tools disk adds to a boot."""

import itertools
import shutil
import time
from functools import partial

from tests.bench.figures import Ratio, alternately, timed
from tests.support.archives import tar_of
from tests.support.daemon import IMAGE_DIR, daemon_at_work
from tests.support.registry import musl_layer

DRIVER, FLAGS = "vm", ("--idle-suspend", "0")
ROUNDS = 7
# It stands for an install: some computing, and many files.
INSTALL = "for n in $(busybox seq 300); do busybox seq 2000 | busybox gzip > /app/$n; done"


def new_box(person, image):
    took = timed(person.argv(f"new:{image}", "true"))
    person.cli("rm --purge new").ok()
    return took


def cold_boot(person):
    person.ssh("cold", "sudo poweroff")
    person.await_box("cold", state="off")
    return timed(person.argv("cold", "true"))


def measure(daemon, person):
    numbers = itertools.count()

    def build(first, last):
        dockerfile = f"FROM scratch\nADD root.tar /\nRUN echo {first}; {INSTALL}\nRUN echo {last} > /last\n"
        tar, started = tar_of({"Dockerfile": dockerfile, "root.tar": musl_layer()}), time.perf_counter()
        person.cli("image build own", stdin=tar).ok()
        return time.perf_counter() - started

    person.ssh("image-builder", "buildah version").ok()
    firsts, rebuilds = zip(*((build(it := next(numbers), 1), build(it, 2)) for _ in range(3)), strict=True)
    yield Ratio("a rebuild with its last layer changed", rebuilds, "the first build", firsts, at_most=0.33)
    person.cli("rm --purge image-builder").ok()

    own, base = alternately(ROUNDS + 1, *(partial(new_box, person, image) for image in ("own", "base")))
    yield Ratio("new box from a user's image", own[1:], "from base", base[1:], at_most=1.1)

    without = daemon.folder / "images/base"
    shutil.copytree(IMAGE_DIR / "base/current/boot", without / "build/boot")
    (without / "build/root.ext4").symlink_to(IMAGE_DIR / "base/current/root.ext4")
    (without / "current").symlink_to("build")
    with daemon_at_work(daemon.api.url, *FLAGS, image_dir=without.parent) as other:
        people = person, other.start().person("alice")
        boots = alternately(ROUNDS, *(partial(cold_boot, it) for it in people))
    yield Ratio("a cold boot with the tools disk", boots[0], "without it", boots[1], at_most=1.1)
