"""Timing things, and the table that reports them."""

import math
import statistics
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from hopd.doors.rendering import table


def timed(*commands):
    """Seconds for the commands, one after another."""
    started = time.perf_counter()
    for argv in commands:
        done = subprocess.run(argv, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        assert done.returncode == 0, done
    return time.perf_counter() - started


def clocked(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_memory(daemon):
    return int(Path(f"/proc/{daemon.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


def alternately(rounds, *measurements):
    """Samples of each, taken in turn so that a drift in the host's speed touches all alike."""
    return list(zip(*([measure() for measure in measurements] for _ in range(rounds)), strict=True))


@dataclass
class Ratio:
    name: str
    samples: tuple
    baseline_name: str
    baseline: tuple
    at_most: float | None = None
    at_least: float | None = None
    unit: str = "ms"

    def row(self):
        ratio = statistics.median(self.samples) / statistics.median(self.baseline)
        target = f"<= {self.at_most}" if self.at_most else f">= {self.at_least}" if self.at_least else ""
        met = (self.at_least or 0) <= ratio <= (self.at_most or ratio)
        baseline = f"{self.baseline_name}: {self._spread(self.baseline)}"
        return self.name, self._spread(self.samples), baseline, f"{ratio:.2f}", target, _verdict(met) * bool(target)

    def _spread(self, samples):
        scaled = sorted(sample * (1000 if self.unit == "ms" else 1) for sample in samples)
        # The bad end: the long times, or the low rates.
        p95 = (scaled if self.unit in ("ms", "MB") else scaled[::-1])[math.ceil(0.95 * len(scaled)) - 1]
        digits = 1 if p95 < 10 else 0
        return f"{statistics.median(scaled):.{digits}f} ({p95:.{digits}f}) {self.unit}"


@dataclass
class Fact:
    name: str
    found: str
    baseline: str
    met: bool

    def row(self):
        return self.name, self.found, self.baseline, "", "", _verdict(self.met)


def _verdict(met):
    return "met" if met else "MISSED"


def report(figures):
    """Each comes with the name of what ran its boxes."""
    rows = ((name, driver, *rest) for driver, figure in figures for name, *rest in [figure.row()])
    return table(("FIGURE", "DRIVER", "MEDIAN (P95)", "BASELINE", "RATIO", "TARGET", ""), rows)
