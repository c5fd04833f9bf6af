import argparse
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

import hopd.host  # noqa: F401  It quiets asyncssh's warnings.
from tests.soak.delegator import Delegator
from tests.soak.maintainer import Maintainer
from tests.soak.worker import Worker
from tests.support.daemon import daemon_at_work, run
from tests.support.disks import own_disk
from tests.support.gitea import HOST, gitea, gitea_program
from tests.support.internet import PUBLIC, own_network, with_hosts
from tests.support.waiting import eventually

parser = argparse.ArgumentParser("make soak ARGS=")
parser.add_argument("--kills", type=int, default=200)
parser.add_argument("--calm", type=int, default=240, help="seconds with no faults, over which memory is watched")
parser.add_argument("--driver", default="vm")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--log", type=Path, help="where to keep the daemons' log")
options = parser.parse_args()
USERS, DISK, MOST_GROWTH = 2, "12g", 8 << 20


def running_boxes(daemon):
    return [folder.name for folder in sorted(daemon.state.glob("boxes/*")) if daemon.machine_processes(folder.name)]


def make_trouble(daemon, disk, dice, hurt, counts):
    for number in range(1, options.kills + 1):
        time.sleep(dice.uniform(0, 3))
        if number % 10 == 0 and (boxes := running_boxes(daemon)):
            hurt.add(box := dice.choice(boxes))
            counts["machines killed"] += 1
            for pid in daemon.machine_processes(box):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        if number % 25 == 12:
            hurt.update(running_boxes(daemon))
            run("mount", "-o", f"remount,size={psutil.disk_usage(disk).used + (32 << 20)}", disk)
            run("sh", "-c", 'head -c 200M /dev/zero > "$0"', disk / "filler")
            counts["times the disk was full"] += psutil.disk_usage(disk).free < 1 << 20
            for _ in range(200):  # A box can be made, fail and be archived within a second.
                time.sleep(0.02)
                hurt.update(folder.name for folder in daemon.state.glob("boxes/*"))
            run("mount", "-o", f"remount,size={DISK}", disk).ok()
            (disk / "filler").unlink(missing_ok=True)
        assert daemon.process.poll() is None, "the daemon ended by itself"
        daemon.stop(signal.SIGKILL)
        daemon.start()
        counts["daemons killed"] += 1
        print(f"\r{number} of {options.kills} kills", end="", file=sys.stderr)


def watch_memory(daemon):
    """The daemon's resident memory at each second of the calm."""
    process, samples = psutil.Process(daemon.process.pid), []
    for _ in range(options.calm):
        time.sleep(1)
        samples.append(process.memory_info().rss)
    return samples


def orphans(daemon, workers):
    for worker in workers:
        if names := [box["name"] for box in worker.person.json("ps")]:
            worker.person.cli("rm --purge", *names).ok()
        if worker.person.json("project ls"):
            worker.person.cli("project rm app").ok()
    with suppress(AssertionError):
        eventually(lambda: not daemon.machine_processes(), "every machine end", patience=30)
    yield from (f"process {pid}" for pid in daemon.machine_processes())
    yield from (str(path) for kind in ("boxes", "runs", "snapshots") for path in daemon.state.glob(f"{kind}/*"))


@contextmanager
def daemon_beside_a_forge():
    program = gitea_program()
    with tempfile.TemporaryDirectory() as name, own_network(), gitea(program, Path(name)) as forge:
        hosts = Path(name, "hosts")
        hosts.write_text(f"{PUBLIC} {HOST}\n127.0.0.1 localhost\n")
        flags = ("--driver", options.driver, "--egress", HOST, "--egress-allow-private", HOST)
        flags += ("--box-ca-file", forge.certificate)
        with daemon_at_work("http://127.0.0.1:1", *flags, command=with_hosts(hosts)) as daemon:
            yield daemon, forge


def main():
    dice, hurt, counts, stop, started = random.Random(options.seed), set(), Counter(), threading.Event(), time.time()
    with own_disk(DISK) as disk, daemon_beside_a_forge() as (daemon, forge):
        daemon.state = disk / "state"
        daemon.env["HOPD_STATE_DIR"] = str(daemon.state)
        daemon.start()
        workers = [Worker(daemon.person(f"user{it}"), random.Random(dice.random())) for it in range(USERS)]
        assert workers[0].make("first")
        workers.append(Delegator(daemon, daemon.person("delegator"), random.Random(dice.random())))
        workers.append(Maintainer(forge, daemon.person("maintainer"), random.Random(dice.random())))
        with ThreadPoolExecutor(len(workers)) as pool:
            working = [pool.submit(worker.work, stop) for worker in workers]
            try:
                make_trouble(daemon, disk, dice, hurt, counts)
                memory = watch_memory(daemon)
            finally:
                stop.set()
        for worker, future in zip(workers, working, strict=True):
            future.result()
            worker.settle()
        losses = [f"{worker.person.name}: {loss}" for worker in workers for loss in worker.losses(hurt)]
        left = list(orphans(daemon, workers))
        counts += sum((worker.counts for worker in workers), Counter())
        warmed_up, last = memory[len(memory) // 3], memory[-1]
        counts["tracebacks"] = daemon.log.count("Traceback")
        report = [f"\n{options.driver} driver, seed {options.seed}, {(time.time() - started) / 60:.0f} minutes"]
        report += [f"{count:6} {what}" for what, count in sorted(counts.items()) if what != "skipped"]
        report += [
            f"memory: {warmed_up / 2**20:.1f} MiB a third into the calm, and {last / 2**20:.1f} at its end",
            "at each minute: " + " ".join(f"{sample / 2**20:.1f}" for sample in memory[::60]),
            f"lost: {losses}",
            f"orphaned: {left}",
        ]
        print("\n".join(report), file=sys.stderr)
        if options.log:
            options.log.write_text(daemon.log)
        return bool(losses or left or counts["tracebacks"] or last - warmed_up > MOST_GROWTH)


sys.exit(main())
