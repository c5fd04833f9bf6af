"""Jobs, which are processes that outlive links. An agent's run is a job.

A job's output stays here until the daemon acknowledges it by offset. The daemon joins a job by its id, again after
every lost link, and tells the supervisor to forget it once the outcome is on record.
"""

import asyncio
import os
import shutil
import signal
import time
from collections.abc import Iterator
from contextlib import closing, suppress

from box_guest.protocol.requests import ForgetJob, JobLaunch, JoinJob, TellJob
from box_guest.protocol.streams import Message, Stream
from box_guest.protocol.wire import MAX_PAYLOAD
from box_guest.supervisor import memory, processes, subreaper, tasks
from box_guest.supervisor.descriptors import Descriptor
from box_guest.supervisor.job_input import JobInput
from box_guest.supervisor.port import Uplink

# The daemon acknowledges whole lines, so this must exceed the longest line that it waits for.
_MAX_UNACKNOWLEDGED = 32 * 1024 * 1024
_ERRORS_KEPT = 4096
_GRACE = 2.0
_MOST_FROZEN = 100_000


class Job:
    """One job's processes and output. Its leader is the process that it starts with, and all run under a subreaper."""

    def __init__(self, launch: JobLaunch, uplink: Uplink) -> None:
        self.folder = launch["folder"]
        self._earlier_oom_kills = memory.oom_kills()
        self._uplink = uplink
        self._earlier_lost_connections = uplink.lost_connections
        os.makedirs(self.folder, exist_ok=True)
        for name, content in {**launch["files"], "stdin": launch["stdin"]}.items():
            with open(f"{self.folder}/{name}", "w", errors="replace") as file:
                file.write(content)
        out_read, out_write = os.pipe()
        err_read, err_write = os.pipe()
        report_read, report_write = os.pipe()
        self.input: JobInput | None = None
        if end_of_a_turn := launch.get("end_of_a_turn"):
            in_read, in_write = os.pipe()
            self.input = JobInput(in_write, launch["stdin"], end_of_a_turn)
        else:
            in_read = os.open(f"{self.folder}/stdin", os.O_RDONLY)
        streams = (in_read, out_write, err_write)
        self._subreaper = subreaper.fork_subreaper(
            lambda: processes.spawn(launch["argv"], launch["env"], streams, cwd=launch["cwd"]), streams, report_write
        )
        self._all_gone = processes.exit_of(self._subreaper)
        for descriptor in (*streams, report_write):
            os.close(descriptor)

        self.ended_at: float | None = None
        self._leader = 0
        self._frozen: dict[int, None] = {}
        """The pids that `freeze` has stopped, as an ordered set."""
        self._output = bytearray()
        """The output that the daemon has not acknowledged. It starts at the offset `_acknowledged`."""
        self._acknowledged = 0
        self._errors = b""
        self._fatal_warning = launch["fatal_warning"].encode()
        """Text that stops the job and fails it, if it appears on stderr."""
        self._warning_line = b""
        """The fatal warning and the rest of its line, once the job has printed it."""
        self._stopping: asyncio.Task[None] | None = None
        self._ending: Message | None = None
        self._changed = asyncio.Event()
        self._room = asyncio.Event()
        self._exited = asyncio.Event()
        tasks.start(self._watch(Descriptor(out_read), Descriptor(err_read), Descriptor(report_read)))

    async def _watch(self, output: Descriptor, errors: Descriptor, report: Descriptor) -> None:
        """Collects the job's output until its leader exits, and then records how the job ended."""
        with closing(report):
            readers = asyncio.gather(self._collect_output(output), self._collect_errors(errors))
            lines = b""
            while data := await report.read():
                lines += data
                self._leader = int(lines.split()[0])
            self.ended_at = time.time()
            self._exited.set()
            if self.input:
                self.input.close()
            output.finish()
            errors.finish()
            await readers
        # A server that the job has left running still writes its log to these.
        tasks.start(output.discard_the_rest())
        tasks.start(errors.discard_the_rest())
        if self._stopping:
            await self._stopping
        code = subreaper.exit_status_in(lines)
        if self._warning_line:
            code = 2
            self._errors = self._warning_line
        self._ending = {
            "exit": code,
            "errors": self._errors.decode(errors="replace"),
            "oom_kills": memory.oom_kills() - self._earlier_oom_kills,
            "lost_connections": self._uplink.lost_connections - self._earlier_lost_connections,
        }
        self._changed.set()

    async def _collect_output(self, output: Descriptor) -> None:
        while data := await output.read():
            self._output += data
            if self.input:
                self.input.notice(data)
            self._changed.set()
            await asyncio.sleep(0)
            while len(self._output) > _MAX_UNACKNOWLEDGED:
                self._room.clear()
                await self._room.wait()

    async def _collect_errors(self, errors: Descriptor) -> None:
        while data := await errors.read():
            self._errors = (self._errors + data)[-_ERRORS_KEPT:]
            if self._fatal_warning and self._fatal_warning in self._errors:
                warning_start = self._errors.index(self._fatal_warning)
                self._warning_line = self._errors[warning_start:].partition(b"\n")[0]
                self._fatal_warning = b""
                self.on_note({"kill": "all"})
            await asyncio.sleep(0)

    def on_note(self, note: Message) -> None:
        """Acts on a note from the daemon, which acknowledges output, stops the whole job, or kills only its leader."""
        if "acknowledge" in note and note["acknowledge"] > self._acknowledged:
            del self._output[: note["acknowledge"] - self._acknowledged]
            self._acknowledged = note["acknowledge"]
            self._room.set()
        elif note.get("kill") == "all" and not self._stopping:
            self._stopping = tasks.start(self._stop())
        elif note.get("kill") == "leader":
            self._signal_leader(signal.SIGKILL)

    def _signal_leader(self, number: signal.Signals) -> None:
        if self._leader and not self._exited.is_set():
            subreaper.send_signal([self._leader], number)

    async def _stop(self) -> None:
        self._signal_leader(signal.SIGTERM)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._exited.wait(), _GRACE)
        await subreaper.kill_all_under(self._subreaper, self._all_gone)

    @property
    def leader(self) -> int | None:
        """The leader's pid, or None once it has exited."""
        return None if self._exited.is_set() else self._leader

    def freeze(self) -> None:
        """Stops all of the job's processes with SIGSTOP.

        It works in rounds, since a process can fork before it is stopped. A process that was already stopped is not
        recorded, so `thaw` leaves it stopped.
        """
        while not self._all_gone.done() and len(self._frozen) < _MOST_FROZEN:
            moving = [pid for pid in subreaper.descendants(self._subreaper, stopped=False) if pid not in self._frozen]
            if not moving:
                return
            subreaper.send_signal(moving, signal.SIGSTOP)
            self._frozen |= dict.fromkeys(moving)

    def thaw(self) -> None:
        """Continues the processes that `freeze` stopped."""
        # Children go first, so that no parent wakes to find a child stopped.
        subreaper.send_signal(list(reversed(self._frozen)), signal.SIGCONT)
        self._frozen = {}

    def abandon(self) -> None:
        """Kills the job's processes, and discards its output and its folder."""
        subreaper.send_signal(list(self._frozen), signal.SIGKILL)
        tasks.start(subreaper.kill_all_under(self._subreaper, self._all_gone))
        self._output.clear()
        self._room.set()
        shutil.rmtree(self.folder, ignore_errors=True)

    async def send(self, stream: Stream, offset: int) -> None:
        """Sends the output from `offset` on, and closes the stream with the outcome once the job has ended."""
        while True:
            start = offset - self._acknowledged
            data = bytes(self._output[start : start + MAX_PAYLOAD])
            if data:
                await stream.write(data)
                offset += len(data)
            elif self._ending:
                stream.close(self._ending)
                return
            else:
                self._changed.clear()
                await self._changed.wait()


class Jobs:
    def __init__(self, uplink: Uplink) -> None:
        self._uplink = uplink
        self._jobs: dict[str, Job] = {}

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def abandon_all(self) -> None:
        """Abandons every job. A copy of a box does this, because the jobs belong to the original."""
        while self._jobs:
            _, job = self._jobs.popitem()
            job.abandon()

    async def join(self, stream: Stream, request: JoinJob) -> Message:
        """Sends a job's output and outcome to the daemon. A new job is started first, if the request says how."""
        if request["id"] not in self._jobs:
            launch = request.get("launch")
            if not launch:
                return {"unknown": True}
            self._jobs[request["id"]] = Job(launch, self._uplink)
        job = self._jobs[request["id"]]
        stream.on_note = job.on_note
        job.on_note({"acknowledge": request["offset"]})
        # This message tells the daemon that its notes are being heard. If the job ended unwatched, it also says when.
        await stream.send({"ended_at": job.ended_at, "takes_messages": job.input is not None})
        await tasks.race(job.send(stream, request["offset"]), stream.closed.wait())
        return {}

    def tell(self, request: TellJob) -> Message:
        job = self._jobs.get(request["id"])
        is_told = job and job.input and job.input.tell(request["message_id"], request["text"], request["receipt"])
        return {"is_told": bool(is_told)}

    async def forget(self, request: ForgetJob) -> Message:
        if job := self._jobs.pop(request["id"], None):
            job.thaw()  # Processes that the job left running may be frozen for a fork.
            shutil.rmtree(job.folder, ignore_errors=True)
        return {}
