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
"""E2B's event type for each inotify bit: IN_CREATE, IN_MOVED_TO, IN_MODIFY, IN_DELETE, IN_MOVED_FROM and IN_ATTRIB."""
_WATCH_MASK = sum(_TYPES)
_IS_FOLDER = 0x40000000
_IGNORED = 0x8000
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
        self._root = root
        self._recursive = request.get("recursive")
        self._with_entry = request.get("includeEntry")
        self._folders: dict[int, str] = {}
        """The path of each watched folder, by inotify's watch descriptor."""
        self._reading = asyncio.Lock()
        self._descriptor = _checked(_libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))

    @classmethod
    async def start(cls, call: Call) -> "Watcher":
        request = await call.request()
        root = call.path(request.get("path", ""))
        await asyncio.to_thread(check_folder, root)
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
        async with self._reading:  # The lock ensures that no thread is using the descriptor.
            self._task.cancel()
            await asyncio.wait([self._task])
            os.close(self._descriptor)

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        readable = asyncio.Event()
        while True:
            loop.add_reader(self._descriptor, readable.set)
            try:
                await readable.wait()
            finally:
                loop.remove_reader(self._descriptor)
            readable.clear()
            await self.catch_up()

    async def catch_up(self) -> None:
        """Adds the events that the kernel has queued to `events`."""
        async with self._reading:
            self.events.extend(await asyncio.to_thread(self._read))
        self.arrived.set()

    def _add(self, folder: str) -> list[os.DirEntry[str]]:
        """Watches a folder. A recursive watcher also watches the folders under it, and returns every entry there."""

        def watch(path: str) -> None:
            watch_descriptor = _checked(_libc.inotify_add_watch(self._descriptor, os.fsencode(path), _WATCH_MASK))
            self._folders[watch_descriptor] = path

        watch(folder)
        if not self._recursive:
            return []
        entries = []
        for entry in walk(folder, _DEEPEST):
            entries.append(entry)
            if entry.is_dir(follow_symlinks=False):
                with suppress(FileNotFoundError):
                    watch(entry.path)
        return entries

    def _read(self) -> list[Message]:
        try:
            data = os.read(self._descriptor, 1024 * 1024)
        except BlockingIOError:
            return []
        events = []
        position = 0
        while position < len(data):
            watch, mask, _, name_size = _HEADER.unpack_from(data, position)
            name_start = position + _HEADER.size
            position = name_start + name_size
            name = os.fsdecode(data[name_start:position].rstrip(b"\0"))
            kind = _TYPES.get(mask & ~_IS_FOLDER)
            if mask & _IGNORED:
                self._folders.pop(watch, None)
            elif kind and name and watch in self._folders:
                path = os.path.join(self._folders[watch], name)
                events.append(self._event(path, kind))
                if kind == "CREATE" and mask & _IS_FOLDER and self._recursive:
                    events += self._events_in_new(path)
        return events

    def _events_in_new(self, folder: str) -> list[Message]:
        """Watches a new folder, and returns events for what was put in it before the watch began."""
        events = []
        with suppress(OSError):
            for entry in self._add(folder):
                was_written = entry.is_file(follow_symlinks=False) and entry.stat().st_size > 0
                events.append(self._event(entry.path, "CREATE"))
                if was_written:
                    events.append(self._event(entry.path, "WRITE"))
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
        self._starting = 0
        """The number of watchers that are being started. They count towards the limit before they have an id."""

    async def create(self, call: Call) -> Message:
        if len(self._by_id) + self._starting >= MAX_WATCHERS:
            raise CallError("resource_exhausted", f"this sandbox already has {MAX_WATCHERS} watchers; stop some")
        self._starting += 1
        try:
            watcher = await Watcher.start(call)
        finally:
            self._starting -= 1
        watcher_id = os.urandom(8).hex()
        self._by_id[watcher_id] = watcher
        return {"watcherId": watcher_id}

    async def _id_in(self, call: Call) -> str:
        """Reads the call's request, and returns the id of the watcher that it names. Refuses an unknown id."""
        request = await call.request()
        watcher_id = request.get("watcherId", "")
        if watcher_id not in self._by_id:
            raise CallError("not_found", f"watcher {watcher_id} not found")
        return str(watcher_id)

    async def new_events(self, call: Call) -> Message:
        watcher_id = await self._id_in(call)
        watcher = self._by_id[watcher_id]
        await watcher.catch_up()
        events = list(watcher.events)
        watcher.events.clear()
        return {"events": events}

    async def remove(self, call: Call) -> Message:
        watcher_id = await self._id_in(call)
        await self._by_id.pop(watcher_id).stop()
        return {}

    async def follow(self, call: Call) -> None:
        """Creates a watcher, and sends its events on the call's stream until the stream is closed."""

        async def send_all() -> None:
            await call.stream.send({"start": {}})
            while True:
                await watcher.arrived.wait()
                watcher.arrived.clear()
                while watcher.events:
                    await call.stream.send({"filesystem": watcher.events.popleft()})

        created = await self.create(call)
        watcher_id = created["watcherId"]
        watcher = self._by_id[watcher_id]
        try:
            await tasks.race(send_all(), call.stream.closed.wait())
        finally:
            await self._by_id.pop(watcher_id).stop()
