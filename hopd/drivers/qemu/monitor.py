"""QEMU's monitor, and the operations on it that take several steps."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import Any

import anyio
from qemu.qmp import EventListener, QMPClient, QMPError

from hopd.drivers.protocol import DriverError

_COMMAND_TIMEOUT = 60
MAX_STATE_SIZE = 16 * 1024 * 1024
# How long the disk mirror may take to catch up with a busy guest before the guest is stopped to let it finish.
_MIRROR_CONVERGE_TIMEOUT = 30
_MIRROR_FINISH_TIMEOUT = 600
_POLL_INTERVAL = 0.005
_SKIP_SHARED_RAM = "x-ignore-shared"
# A migration stream is 8 bytes of header, and then a configuration section, which names the machine's type and the
# capabilities in use.
_HEADER_SIZE = 8
_CONFIGURATION = b"\x07"
_MACHINE_TYPE = b"microvm"

# qemu.qmp logs each lost connection as an error, but that is how every machine ends.
logging.getLogger("qemu.qmp").setLevel(logging.CRITICAL)


class Monitor:
    """A connection to one QEMU's monitor. Its methods raise every failure as a DriverError."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        # qemu.qmp cannot pass a descriptor under uvloop, so descriptors are sent on a duplicate of its socket.
        self._for_descriptors = connection.dup()
        self._client = QMPClient()
        self.events = EventListener(("SHUTDOWN", "BLOCK_IO_ERROR", "STOP"))
        self._client.register_listener(self.events)

    async def connect(self) -> None:
        with _translate_errors("answer"):
            await self._client.connect(self._connection)

    async def close(self) -> None:
        self._for_descriptors.close()
        with suppress(QMPError, OSError, EOFError):
            await self._client.disconnect()
        self._connection.close()

    async def execute(self, command: str, descriptor: int | None = None, **arguments: object) -> Any:
        """Runs a QMP command, and returns its result. `descriptor`, if given, is passed to QEMU with the command."""
        with _translate_errors(f"do {command}"):
            if descriptor is not None:
                socket.send_fds(self._for_descriptors, [b" "], [descriptor])
            qmp_arguments = {key.replace("_", "-"): value for key, value in arguments.items()}
            return await self._client.execute(command, qmp_arguments)

    async def status(self) -> str:
        reply = await self.execute("query-status")
        return str(reply["status"])

    async def wait_for_link_close(self) -> None:
        """Waits until QEMU sees that the link is closed. Until then it keeps moving the guest's output."""

        def link_is_closed(devices: list[dict[str, Any]]) -> bool:
            return any(
                device["label"] == "link" and device["filename"].startswith("disconnected") for device in devices
            )

        await _poll_until(lambda: self.execute("query-chardev"), link_is_closed)

    async def save_devices(self) -> bytes:
        """Returns the state of the guest's devices, without its RAM.

        The guest must be stopped. Its disk is flushed, and stays closed until the guest is resumed.
        """
        state = b""
        with await self._migration_channel(skip_ram=True) as channel:
            await self.execute("migrate", uri="fd:state")
            with _translate_errors("save"):
                while data := await asyncio.get_running_loop().sock_recv(channel, 1 << 20):
                    state += data
                    if len(state) > MAX_STATE_SIZE:
                        raise EOFError("its state is too large")
        await self._wait_for_migration()
        return state

    async def dump_devices(self, path: str) -> None:
        """Writes the state of a stopped guest's devices to `path`, which is a path as the confined QEMU sees it.

        Use this instead of `save_devices` when the RAM is mapped privately, since a migration would include such RAM.
        """
        await self.execute("xen-save-devices-state", filename=path, live=False)

    async def load_devices(self, state: bytes) -> None:
        """Loads what `save_devices` or `dump_devices` made."""
        header = state[:_HEADER_SIZE]
        sections = state[_HEADER_SIZE:]
        if not sections.startswith(_CONFIGURATION):
            configuration = _CONFIGURATION + len(_MACHINE_TYPE).to_bytes(4) + _MACHINE_TYPE
            state = header + configuration + sections
        saved_with_skip_ram = _SKIP_SHARED_RAM.encode() in sections[:100]
        with await self._migration_channel(skip_ram=saved_with_skip_ram) as channel:
            await self.execute("migrate-incoming", uri="fd:state")
            with _translate_errors("load"):
                await asyncio.get_running_loop().sock_sendall(channel, state)
        await self._wait_for_migration()

    async def _migration_channel(self, skip_ram: bool) -> socket.socket:
        """Gives QEMU a socket to migrate through, and returns our end. Newer QEMUs do not accept a file."""
        await self.execute(
            "migrate-set-capabilities", capabilities=[{"capability": _SKIP_SHARED_RAM, "state": skip_ram}]
        )
        daemon_end, qemu_end = socket.socketpair()
        with qemu_end:
            try:
                await self.execute("getfd", qemu_end.fileno(), fdname="state")
            except BaseException:
                daemon_end.close()
                raise
        daemon_end.setblocking(False)
        return daemon_end

    async def _wait_for_migration(self) -> None:
        def has_ended(migration: dict[str, Any]) -> bool:
            return migration.get("status") in ("completed", "failed", "cancelled")

        migration = await _poll_until(lambda: self.execute("query-migrate"), has_ended)
        if migration["status"] != "completed":
            cause = migration.get("error-desc", migration["status"])
            raise DriverError(f"QEMU could not move the VM's state: {cause}")

    async def resume(self) -> None:
        """Undoes whatever a save has left half done, and lets the guest run."""
        await self.execute("migrate_cancel")
        await _poll_until(self.status, lambda status: status != "finish-migrate")
        if await self.status() in ("paused", "postmigrate", "io-error"):
            await self.execute("cont")
        await self._drop_copy()

    @asynccontextmanager
    async def copying_disk(self, target: Path, backing: str) -> AsyncIterator[Callable[[], Awaitable[None]]]:
        """Mirrors the box's top layer while the guest runs.

        Stop the guest, then call the yielded function to finish.
        """
        await self._drop_copy()
        with open(target, "r+b") as file:
            await self.execute("add-fd", file.fileno(), fdset_id=1)
        file_node = {"driver": "file", "filename": "/dev/fdset/1", "locking": "off"}
        # The copy needs the same backing node: from 10.1, QEMU writes no zeros to a target that it takes for empty.
        await self.execute("blockdev-add", driver="qcow2", node_name="copy", file=file_node, backing=backing)
        with self._client.listener(("BLOCK_JOB_READY", "BLOCK_JOB_COMPLETED")) as events:
            await self.execute("blockdev-mirror", job_id="copy", device="disk", target="copy", sync="top")
            ready = False

            async def next_event() -> None:
                with _translate_errors("copy the disk", _MIRROR_FINISH_TIMEOUT):
                    event: Any = await events.get()
                if error := event["data"].get("error"):
                    raise DriverError(f"the box's disk could not be copied: {error}", "free some space on the host")

            async def complete() -> None:
                if not ready:
                    await next_event()
                await self.execute("block-job-cancel", device="copy")  # Cancelling a ready mirror completes the copy.
                await next_event()
                await self._drop_copy()

            with anyio.move_on_after(_MIRROR_CONVERGE_TIMEOUT):
                await next_event()
                ready = True
            yield complete

    async def _drop_copy(self) -> None:
        """Cancels any mirror of the disk, and makes QEMU close the mirror's target."""
        if await self.execute("query-block-jobs"):
            with suppress(DriverError):
                await self.execute("block-job-cancel", device="copy", force=True)
            await _poll_until(lambda: self.execute("query-block-jobs"), lambda jobs: not jobs)
        with suppress(DriverError):  # The node may not exist.
            await self.execute("blockdev-del", node_name="copy")
        with suppress(DriverError):  # The fdset may not exist.
            await self.execute("remove-fd", fdset_id=1)


async def _poll_until(query: Callable[[], Awaitable[Any]], is_done: Callable[[Any], bool]) -> Any:
    """Polls for a change that takes milliseconds, and for which QEMU sends no reliable event."""
    with _translate_errors("settle"):
        while True:
            result = await query()
            if is_done(result):
                return result
            await anyio.sleep(_POLL_INTERVAL)


@contextmanager
def _translate_errors(doing: str, timeout: float = _COMMAND_TIMEOUT) -> Iterator[None]:
    """Limits the block's time, and raises its failures as a DriverError. `doing` completes "QEMU did not ..."."""
    try:
        with anyio.fail_after(timeout):
            yield
    except (QMPError, OSError, EOFError) as error:
        raise DriverError(f"QEMU did not {doing}: {str(error) or 'it timed out'}", "try again") from error
