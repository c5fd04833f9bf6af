"""Boots each kind of VM that tests use once in a run, and gives the templates to every daemon that needs them."""

import fcntl

from tests.support.daemon import daemon_at_work, run

KINDS = ("base:small", "base:medium", "claude-code:small")
"""A daemon that is asked for any other kind boots it for itself, which takes as long as many a whole test."""


class SharedTemplates:
    def __init__(self, folder):
        self._folder = folder

    def give_to(self, state):
        """`state` is the folder of a daemon that has never run."""
        with open(self._folder.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not self._folder.exists():
                self._build()
        state.mkdir(mode=0o700, exist_ok=True)
        _copy(self._folder, state / "templates")

    def _build(self):
        with daemon_at_work("http://127.0.0.1:1") as daemon:
            person = daemon.start().person("maker")
            for kind in KINDS:
                person.ssh(f"box:{kind}", "true").ok()
                person.cli("rm box").ok()
            draft = self._folder.with_suffix(".draft")
            _copy(daemon.state / "templates", draft)
            draft.rename(self._folder)


def _copy(source, target):
    """A template is never written to, so hard links will do where they are possible."""
    is_same_disk = source.stat().st_dev == target.parent.stat().st_dev
    run("cp", "--archive", "--link" if is_same_disk else "--sparse=always", source, target).ok()
