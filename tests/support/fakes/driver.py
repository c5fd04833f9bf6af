"""A driver whose machines are objects on the event loop. It passes the conformance suite, as the real ones do.

A box's disk is a file in its folder, so the fleet frees, copies and loses it just as it would a real one.
"""

import asyncio
import json
import shutil
import socket
from contextlib import nullcontext
from uuid import uuid4

from hopd.drivers import Capabilities, DriverError, Readiness
from tests.support.fakes.guest import DISK, FakeGuest

_MEMORY = "memory"


class FakeHost:
    """What outlives a daemon: the running machines, and the memory of the suspended ones."""

    def __init__(self, effect=lambda _: nullcontext()):
        self.launches, self.pushes, self.subjects = [], [], []
        self.remote = [{"repository": "", "lock": "1\n"}]
        """The files of each commit of the one remote repository, oldest first. If it is empty, nothing answers."""
        self.origin = None
        """The forge's repository that pushes go to."""
        self.reviews, self.unpacked, self.takes_messages = [], [], True
        self.commits = {}
        """For each commit of a task or a reviewer, the files that it changes."""
        self.effect = effect
        self.running = {}
        self.saved = {}
        self.guests = []
        self.boot_time = 0.1
        self.fails_to_boot = False
        self.freed = {}
        """By box id, the files that were on each disk when it was freed."""
        self.tasks_run = []
        """The text of every task, check and turn that a box was given."""

    def cut_links(self):
        for machine in self.running.values():
            machine.guest.disconnect()

    def save(self, guest, folder):
        self.saved[token := uuid4().hex] = guest
        (folder / _MEMORY).write_text(token)

    async def close(self):
        for guest in self.guests:
            guest.power_off()
        await asyncio.gather(*(task for guest in self.guests for task in guest.tasks), return_exceptions=True)


class FakeMachine:
    def __init__(self, host, guest, folder, keeps_memory):
        self._host, self.guest, self._folder, self._keeps_memory = host, guest, folder, keeps_memory
        self._ended, self._reason = asyncio.Event(), ""
        host.running[folder] = self
        guest.run_in(folder, self.end)

    def end(self, reason):
        if not self._ended.is_set():
            self.guest.power_off()
            self._finish(reason)

    def _finish(self, reason):
        del self._host.running[self._folder]
        self._reason = reason
        self._ended.set()

    async def connect(self):
        async with self._host.effect("connect"):
            if self._ended.is_set():
                raise ConnectionRefusedError
        ours, theirs = socket.socketpair()
        self.guest.accept(theirs)
        return ours

    async def wait(self):
        await self._ended.wait()
        return self._reason

    async def kill(self):
        async with self._host.effect("kill"):
            self.end("the box was killed")

    async def suspend(self):
        async with self._host.effect("suspend"):
            if self._ended.is_set() or not self._keeps_memory:
                return self.end("the box was killed")
            self.guest.freeze()
            self._host.save(self.guest, self._folder)
            return self._finish("the box was suspended")

    async def save(self, target, still, durable):
        async with still(), self._host.effect("save"):
            shutil.copy(self._folder / DISK, target)
            if self._keeps_memory:
                self._host.save(self.guest.copy(), target)

    async def console(self):
        return "the fake console"

    async def release(self):
        pass


class FakeDriver:
    def __init__(self, config, host, keeps_memory=True):
        self._host = host
        self.capabilities = Capabilities(isolation="none", own_kernel=False, keeps_memory=keeps_memory)

    def check_host(self):
        pass

    async def prepare(self, image):
        return Readiness(isolation="none")

    def _run(self, guest, spec):
        assert spec.folder not in self._host.running, "a box was started twice"
        (spec.folder / _MEMORY).unlink(missing_ok=True)
        return FakeMachine(self._host, guest, spec.folder, self.capabilities.keeps_memory)

    async def start(self, spec):
        await asyncio.sleep(self._host.boot_time)
        async with self._host.effect("start"):
            if self._host.fails_to_boot:
                raise DriverError("the fake host is broken", "mend it")
            if not (spec.folder / DISK).exists():
                (spec.folder / DISK).write_text("{}")
            return self._run(FakeGuest(self._host), spec)

    async def clone(self, saved, spec):
        async with self._host.effect("clone"):
            shutil.copy(saved / DISK, spec.folder)
            if (saved / _MEMORY).exists():
                self._host.save(self._host.saved[(saved / _MEMORY).read_text()].copy(), spec.folder)

    def has_memory(self, spec):
        return (spec.folder / _MEMORY).exists()

    async def restore(self, spec):
        async with self._host.effect("restore"):
            guest = self._host.saved.pop((spec.folder / _MEMORY).read_text(), None)
            if guest is None:
                (spec.folder / _MEMORY).unlink()
            return guest and self._run(guest, spec)

    async def adopt(self, spec):
        return self._host.running.get(spec.folder)

    async def destroy(self, spec):
        async with self._host.effect("destroy"):
            assert spec.folder not in self._host.running, "a running box was destroyed"
            if (spec.folder / DISK).exists():
                self._host.freed[spec.folder.name] = json.loads((spec.folder / DISK).read_text())
