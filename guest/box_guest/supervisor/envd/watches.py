"""Watches folders with inotify. A watcher is either followed on one stream, or asked for its new events."""

import asyncio
import ctypes
import os
import struct
from collections import deque
from contextlib import suppress

from box_guest.protocol.streams import Message
from box_guest.supervisor import tasks
from box_guest.supervisor.envd.calls import Call, CallError
from box_guest.supervisor.envd.files import check_folder, describe, walk

MAX_WATCHERS = 64
EVENTS_KEPT = 10_000
_TYPES = {0x100: "CREATE", 0x80: "CREATE", 0x2: "WRITE", 0x200: "REMOVE", 0x40: "RENAME", 0x4: "CHMOD"}
_IS_FOLDER, _IGNORED = 0x40000000, 0x8000
_HEADER = struct.Struct("iIII")
_DEEPEST = 200
_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), f"inotify: {os.strerror(ctypes.get_errno())}")
    return result


class Watcher:
    _task: "asyncio.Task[None]"

    def __init__(self, root: str, request: Message) -> None:
        self.events: deque[Message] = deque(maxlen=EVENTS_KEPT)
        self.arrived = asyncio.Event()
        self._root, self._recursive, self._with_entry = root, request.get("recursive"), request.get("includeEntry")
        self._folders: dict[int, str] = {}
        self._reading = asyncio.Lock()
        self._number = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    @classmethod
    async def start(cls, call: Call) -> "Watcher":
        request = await call.request()
        await asyncio.to_thread(check_folder, root := call.path(request.get("path", "")))
        if f"{root}/".startswith("/wrk/") and not request.get("allowNetworkMounts"):
            raise CallError("invalid_argument", "/wrk shows only this sandbox's own changes; set allow_network_mounts")
        watcher = cls(root, request)
        watcher._task = tasks.start(watcher._run())
        try:
            async with watcher._reading:
                await asyncio.to_thread(watcher._add, root)
        except OSError:
            await watcher.stop()
            raise
        return watcher

    async def stop(self) -> None:
        async with self._reading:  # So that no thread is using the descriptor.
            self._task.cancel()
            await asyncio.wait([self._task])
            os.close(self._number)

    async def _run(self) -> None:
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        while True:
            loop.add_reader(self._number, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._number)
            readable.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        async with self._reading:
            self.events.extend(await asyncio.to_thread(self._read))
        self.arrived.set()

    def _add(self, folder: str) -> list[os.DirEntry[str]]:
        """Returns what is in it already, if the watch is recursive."""

        def watch(path: str) -> None:
            self._folders[_checked(_libc.inotify_add_watch(self._number, os.fsencode(path), sum(_TYPES)))] = path

        watch(folder)
        found = []
        for entry in walk(folder, _DEEPEST) if self._recursive else ():
            found.append(entry)
            if entry.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    watch(entry.path)
        return found

    def _read(self) -> list[Message]:
        try:
            data, at, events = os.read(self._number, 1024 * 1024), 0, []
        except BlockingIOError:
            return []
        while at < len(data):
            watch, mask, _, size = _HEADER.unpack_from(data, at)
            at += _HEADER.size + size
            name, kind = os.fsdecode(data[at - size : at].rstrip(b"\0")), _TYPES.get(mask & ~_IS_FOLDER)
            if mask & _IGNORED:
                self._folders.pop(watch, None)
            elif kind and name and watch in self._folders:
                events.append(self._event(path := os.path.join(self._folders[watch], name), kind))
                if kind == "CREATE" and mask & _IS_FOLDER and self._recursive:
                    events += self._events_in_new(path)
        return events

    def _events_in_new(self, folder: str) -> list[Message]:
        """What was done in a folder before it was watched."""
        events = []
        with suppress(OSError):
            for entry in self._add(folder):
                was_written = entry.is_file(follow_symlinks=False) and entry.stat().st_size > 0
                events += [self._event(entry.path, kind) for kind in ("CREATE", "WRITE")[: 1 + was_written]]
        return events

    def _event(self, path: str, kind: str) -> Message:
        name = os.fsencode(os.path.relpath(path, self._root)).decode(errors="replace")
        event: Message = {"name": name, "type": f"EVENT_TYPE_{kind}"}
        if self._with_entry and kind not in ("REMOVE", "RENAME"):
            with suppress(OSError):
                event["entry"] = describe(path)
        return event


class Watchers:
    def __init__(self) -> None:
        self._by_id: dict[str, Watcher] = {}

    async def create(self, call: Call) -> Message:
        if len(self._by_id) >= MAX_WATCHERS:
            raise CallError("resource_exhausted", f"this sandbox already has {MAX_WATCHERS} watchers; stop some")
        self._by_id[own_id := os.urandom(8).hex()] = await Watcher.start(call)
        return {"watcherId": own_id}

    async def _id_in(self, call: Call) -> str:
        if (own_id := (await call.request()).get("watcherId", "")) not in self._by_id:
            raise CallError("not_found", f"watcher {own_id} not found")
        return str(own_id)

    async def new_events(self, call: Call) -> Message:
        await (watcher := self._by_id[await self._id_in(call)]).catch_up()
        events = list(watcher.events)
        watcher.events.clear()
        return {"events": events}

    async def remove(self, call: Call) -> Message:
        await self._by_id.pop(await self._id_in(call)).stop()
        return {}

    async def follow(self, call: Call) -> None:
        async def send_all() -> None:
            await call.stream.send({"start": {}})
            while await watcher.arrived.wait():
                watcher.arrived.clear()
                while watcher.events:
                    await call.stream.send({"filesystem": watcher.events.popleft()})

        watcher = self._by_id[own_id := (await self.create(call))["watcherId"]]
        try:
            await tasks.race(send_all(), call.stream.closed.wait())
        finally:
            await self._by_id.pop(own_id).stop()
