"""Runs the `hopd` command in a fork of a process that has already imported it.

The tests start hopd some hundreds of times, and nearly all of a start is spent on imports. A fork runs the same `main`
in a process of its own, with its own environment. Tests that wrap or install the command still start it afresh.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from hopd.host.main import main
from tests.support.namespaces import enter_network
from tests.support.waiting import PATIENCE

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload([__name__, "hopd.host.daemon"])


class ForkedHopd:
    """It has the parts of `subprocess.Popen` that the tests use. Its output is appended to the files that are named."""

    def __init__(self, argv, env, stdout, stderr):
        self._argv = [str(word) for word in argv]
        network = f"/proc/{os.getpid()}/task/{threading.get_native_id()}/ns/net"
        self._process = _FORKS.Process(target=_become_hopd, args=(self._argv, env, stdout, stderr, network))
        self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self._argv, timeout)
        return self.poll()

    def kill(self):
        self._process.kill()


def run_forked(argv, env):
    """Returns the exit status, stdout and stderr."""
    with tempfile.TemporaryDirectory() as folder:
        stdout, stderr = Path(folder, "stdout"), Path(folder, "stderr")
        process = ForkedHopd(argv, env, stdout, stderr)
        try:
            return process.wait(PATIENCE), stdout.read_bytes(), stderr.read_bytes()
        finally:
            process.kill()


def _become_hopd(argv, env, stdout, stderr, network):
    if not os.path.samefile(network, "/proc/self/ns/net"):
        with open(network) as namespace:
            enter_network(namespace)
    for descriptor, path in ((1, stdout), (2, stderr)):
        with open(path, "ab") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir("/")
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    sys.orig_argv = [sys.executable, *argv]  # The daemon executes this when it restarts in place.
    main()
