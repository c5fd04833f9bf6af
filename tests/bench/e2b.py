"""E2B's Python SDK on containers, beside hopd's own SDK and scp."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
from e2b import Sandbox

from hopd.client import Hopd
from tests.bench.figures import Fact, Ratio, alternately, clocked, peak_memory, timed
from tests.support.sdk import address

DRIVER, FLAGS = "container", ("--overcommit", "4")  # Fifty small boxes reserve 50 GiB.
FILE_MB, AT_ONCE = 100, 50


def measure(daemon, person):
    variables = person.json("e2b")
    create = partial(Sandbox.create, **{name.removeprefix("E2B_").lower(): it for name, it in variables.items()})
    with Hopd(**address(daemon, person)) as hopd:
        made = []

        def through_e2b():
            made.append(create())
            made[-1].commands.run("true")

        def through_hopd():
            made.append(hopd.boxes.create(size="small"))
            made[-1].exec("true")

        ours, theirs = alternately(15, partial(clocked, through_e2b), partial(clocked, through_hopd))
        yield Ratio("E2B: create and a first command", ours, "hopd's SDK", theirs, at_most=1.5)
        sandbox, box = made[-2:]
        person.cli("rm --purge", *(it["name"] for it in person.json("ps")[:-2])).ok()
        commands = (
            partial(sandbox.commands.run, "true"),
            partial(box.exec, "true"),
            partial(box.exec, ["bash", "-l", "-c", "true"]),
        )
        ours, plain, login = alternately(200, *(partial(clocked, it) for it in commands))
        yield Ratio("E2B: a command", ours, "hopd's SDK", plain, at_most=1.5)
        yield Ratio("E2B: a command", ours, "the same, in a login shell", login)

    (file := daemon.folder / "file").write_bytes(os.urandom(FILE_MB * 10**6))
    scp, remote = ("scp", "-F", person.config), f"{sandbox.sandbox_id}@hopd:file"

    def upload():
        with open(file, "rb") as source:
            sandbox.files.write("file", source)

    def download():
        with sandbox.files.read("file", format="stream") as pieces, open(file, "wb") as target:
            target.writelines(pieces)

    process = psutil.Process(daemon.process.pid)
    timed((*scp, file, remote))
    before = process.memory_info().rss
    for name, work, ends in (
        ("upload", upload, (file, remote)),
        ("upload as a form", lambda: sandbox.files.write("file", file.read_bytes()), (file, remote)),
        ("download", download, (remote, file)),
    ):
        ours, theirs = alternately(
            5, lambda work=work: FILE_MB / clocked(work), lambda ends=ends: FILE_MB / timed((*scp, *ends))
        )
        yield Ratio(f"E2B: {name}, {FILE_MB} MB", ours, "scp", theirs, at_least=0.5, unit="MB/s")
    grown = (peak_memory(daemon) - before) >> 20
    yield Fact("the daemon's peak memory meanwhile", f"{grown} MiB more", f"{before >> 20} MiB", grown < 16)

    with ThreadPoolExecutor(AT_ONCE) as pool:
        answers = []
        took = clocked(
            lambda: answers.extend(pool.map(lambda _: create().commands.run("hostname").stdout, range(AT_ONCE)))
        )
    yield Fact(
        f"E2B: {AT_ONCE} at once", f"{len(set(answers))} answer, in {took:.1f} s", "", len(set(answers)) == AT_ONCE
    )
