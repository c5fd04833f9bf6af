"""The real daemon with 1,000 simulated links: TLS and framing are real, and Nomad, nodes and guests are not."""

import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass

import httpx2
import psutil

from tests.bench.figures import Ratio, timed
from tests.support.daemon import running
from tests.support.waiting import eventually

DRIVER, FLAGS = "nomad", ("--node-driver", "container")
TOO_LONG = 15
LINKS, BATCH, RATES, WINDOW, BULK_MB = 1000, 100, (0, 1, 2, 4, 8), 10, 512


@dataclass
class Simulated:
    """A figure that has no target."""

    name: str
    found: str
    beside: str = ""

    def row(self):
        return f"simulated: {self.name}", self.found, self.beside, "", "", ""


@contextmanager
def setting(daemon):
    with socket.create_server(("127.0.0.1", 0)) as nodes, socket.create_server(("127.0.0.1", 0)) as ssh:
        for name, free in (("HOPD_NODE_LISTEN", nodes), ("HOPD_SSH_LISTEN", ssh)):
            daemon.env[name] = f"127.0.0.1:{free.getsockname()[1]}"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        daemon.env["NOMAD_ADDR"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        argv = (sys.executable, "-m", "tests.bench.simulated_cluster", str(listener.fileno()))
        with running(*argv, pass_fds=[listener.fileno()], stdout=None, stderr=None):
            yield
            daemon.stop(signal.SIGKILL)  # Simulated boxes need no suspending.


def measure(daemon, person):
    process = psutil.Process(daemon.process.pid)

    def tell(what):
        return httpx2.post(f"{daemon.env['NOMAD_ADDR']}/{what}", trust_env=False, timeout=60).json()

    def cpu():
        return sum(process.cpu_times()[:2])

    def delay(*words):
        started = time.perf_counter()
        try:
            subprocess.run(person.argv(*words), input=b"", capture_output=True, check=True, timeout=TOO_LONG)
        except subprocess.TimeoutExpired:
            return f"over {TOO_LONG} s"
        return f"{time.perf_counter() - started:.2f} s"

    def until_all_joined(count):
        eventually(lambda: tell("rate/0")["joined"] == count, f"{count} runs be joined", patience=900)

    empty, started, used = process.memory_info().rss, time.perf_counter(), cpu()
    for batch in range(LINKS // BATCH):
        person.cli(f"delegate --name b{batch} --copies {BATCH} print").ok()
    until_all_joined(LINKS)
    yield Simulated(f"starting {LINKS} runs", f"{time.perf_counter() - started:.0f} s", f"{cpu() - used:.0f} s of CPU")
    held = f"{process.memory_info().rss >> 20} MiB, {process.num_fds()} descriptors"
    yield Simulated("the daemon then holds", held, f"{empty >> 20} MiB with none")

    commands, samples = {"a login": ("b0-1", "true"), "ps": ("cli", "ps")}, {}
    for rate in RATES:
        tell(f"rate/{rate}")
        time.sleep(2)
        before, started, used = tell(f"rate/{rate}")["lines"], time.perf_counter(), cpu()
        time.sleep(WINDOW)
        lines, took, spent = tell(f"rate/{rate}")["lines"] - before, time.perf_counter() - started, cpu() - used
        found = f"{lines / took:.0f} lines/s recorded, on {spent / took:.0%} of a core"
        delays = f"login {delay('b0-1', 'true')}, ps {delay('cli', 'ps')}"
        yield Simulated(f"{rate * LINKS} lines/s offered", found, delays)
        if rate in (0, 2):
            samples[rate] = {name: [timed(person.argv(*it)) for _ in range(7)] for name, it in commands.items()}
        if rate == 2:
            for name in commands:
                yield Ratio(
                    f"simulated: {name} at 2,000 lines/s", samples[2][name], "idle", samples[0][name], at_most=3
                )
        if lines / took < 0.9 * rate * LINKS or "over" in delays:
            break

    counts = [-1, tell("rate/0")["lines"]]
    while counts[-1] != counts[-2]:
        time.sleep(2)
        counts.append(tell("rate/0")["lines"])
    used = cpu()
    took = timed(person.argv("b0-1", BULK_MB))
    yield Simulated(
        f"{BULK_MB} MiB to ssh", f"{BULK_MB / took:.0f} MiB/s", f"{BULK_MB / (cpu() - used):.0f} MiB per CPU second"
    )

    tell("unjoin")
    started = time.perf_counter()
    daemon.restart_in_place()
    until_all_joined(LINKS)
    yield Simulated("a restart, until every run is rejoined", f"{time.perf_counter() - started:.0f} s")
