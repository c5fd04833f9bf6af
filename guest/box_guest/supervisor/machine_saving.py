"""The supervisor's part in saving a machine's state, and in the restore that may follow in another box."""

import asyncio
from contextlib import suppress

from box_guest.protocol import BOX_GUEST_FOLDER
from box_guest.protocol.requests import Hold, Introduce
from box_guest.protocol.streams import Message, Stream
from box_guest.supervisor import identity, system
from box_guest.supervisor.drive import Drive
from box_guest.supervisor.files import read_text
from box_guest.supervisor.jobs import Jobs
from box_guest.supervisor.port import Port, Uplink

_DRIVE_HOLD_TIMEOUT = 10


class SaveHandlers:
    def __init__(self, uplink: Uplink, drive: Drive, jobs: Jobs) -> None:
        self._uplink = uplink
        self._drive = drive
        self._jobs = jobs
        self._machine_id = ""

    async def introduce(self, stream: Stream, request: Introduce) -> Message:
        """Handles the daemon's first request on every link, which says which box this is and what time it is.

        A changed machine id means that this box is a copy, so it gives up the original's jobs and pending writes.
        """
        identity.set_clock(request["time"])
        identity.reseed(bytes.fromhex(request["entropy"]))
        is_copy = self._machine_id not in ("", request["machine_id"])
        if is_copy:
            self._uplink.copies += 1
            self._drive.mark_as_fork()
            self._jobs.abandon_all()
        self._machine_id = request["machine_id"]
        identity.apply_identity(request)
        await self.release()
        if not stream.closed.is_set():
            self._uplink.introduced()
        return {"release": read_text(f"{BOX_GUEST_FOLDER}/release")}

    async def hold(self, stream: Stream, request: Hold) -> Message:
        """Syncs the disk and pauses /wrk before a save.

        For a fork it also freezes jobs, so that none runs in the copy.
        """
        await system.sync_disk()
        # If the daemon disconnected during the sync, nothing would release the jobs and the drive.
        if not stream.closed.is_set():
            if request["freeze"]:
                for job in self._jobs:
                    job.freeze()
            with suppress(TimeoutError):
                async with asyncio.timeout(_DRIVE_HOLD_TIMEOUT):
                    await self._drive.hold()
        return {}

    async def pause_link(self, stream: Stream) -> Message:
        """Answers the request, and then keeps the link silent so that the machine can be saved."""
        stream.close()
        link = self._uplink.link
        if link and isinstance(link.transport, Port):
            link.transport.pause_link()
        return {}

    async def release(self) -> Message:
        """Undoes `hold`: resumes /wrk and thaws the jobs."""
        self._drive.release()
        for job in self._jobs:
            job.thaw()
        return {}

    async def measure(self) -> Message:
        return system.measure({job.leader for job in self._jobs})
