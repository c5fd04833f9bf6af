"""A box's supervisor, without processes. Its end of the link and its forwarding of calls are the real ones."""

import asyncio
import json
from contextlib import suppress

from box_guest.protocol.streams import StreamClosedError
from box_guest.protocol.wire import Kind
from box_guest.supervisor.port import Port, Uplink
from hopd.drivers.guest_package import guest_release
from tests.support.fakes.agent import run_agent
from tests.support.fakes.shell import Shell

DISK = "disk.json"
_KILLED = 143


def text_of(stdin):
    """Returns the words in the last line of Claude Code's input. Another agent's input is plain text."""
    if not stdin.startswith('{"type": '):
        return stdin
    content = json.loads(stdin.rstrip("\n").rpartition("\n")[2])["message"]["content"]
    return content if isinstance(content, str) else content[-1]["text"]


class Job:
    def __init__(self, guest, launch):
        self.output, self.changed, self.ending, self.ended_at = b"", asyncio.Event(), None, None
        own_env = json.loads(launch["files"]["plan.json"])["own_env"]
        self._guest, self.shell = guest, Shell(guest, launch["env"] | own_env, self.print, self.print)
        guest.host.launches.append(launch | {"at": guest.time_of_day()})
        self.told, self.takes_messages = set(), bool(launch["end_of_a_turn"]) and guest.host.takes_messages
        self.shell.inbox = []
        self.task = guest.spawn(self._run(launch))

    def print(self, text):
        self.output += text.encode(errors="surrogateescape")
        self.changed.set()

    async def _run(self, launch):
        is_shell = "task" in launch["files"]
        task = launch["files"]["task"] if is_shell else text_of(launch["stdin"]).removeprefix("Task:\n")
        self._guest.host.tasks_run.append(task)
        if json.loads(launch["files"]["plan.json"])["is_a_set_up"]:
            self._guest.write(".set-up", self._guest.read("lock") or "")
        self._end(await (self.shell.run(task) if is_shell else run_agent(self.shell, task, launch["argv"])))

    def _end(self, status):
        if self.ending is None:
            self.ending, self.ended_at = (
                {"exit": status, "errors": "", "oom_kills": self._guest.oom_kills},
                self._guest.time_of_day(),
            )
            self.changed.set()

    def kill(self):
        for task in (self.task, *self.shell.children):
            task.cancel()
        self._end(_KILLED)


class FakeGuest:
    def __init__(self, host):
        host.guests.append(self)
        self.host, self.tasks, self.processes, self.jobs = host, set(), set(), {}
        self.memory, self.hostname, self.cpu, self.oom_kills = {}, "box", 0.0, 0
        self.uplink = Uplink(lambda stream: self.spawn(self._serve(stream), process=False))
        self.shells = []
        self.awake = asyncio.Event()
        self.is_deaf = False
        """It ignores a stop, as a box that its agent has broken may."""
        self._port, self._clock_offset = None, 0.0

    def run_in(self, folder, end_machine):
        self._disk, self.end_machine = folder / DISK, end_machine
        self.awake.set()

    def copy(self):
        """A copy's supervisor abandons the jobs, which stay the original's."""
        copy = FakeGuest(self.host)
        copy.memory = dict(self.memory)
        return copy

    def files(self):
        return json.loads(self._disk.read_text())

    def write(self, path, content):
        """None deletes it."""
        files = self.memory if path.startswith("/dev/shm/") else self.files()
        files.pop(path, None)
        files |= {} if content is None else {path: content}
        if files is not self.memory:
            self._disk.write_text(json.dumps(files))

    def read(self, path):
        return (self.memory | self.files()).get(path)

    def time_of_day(self):
        return asyncio.get_running_loop().time() + self._clock_offset

    def spawn(self, work, process=True):
        task = asyncio.ensure_future(work)
        for group in (self.tasks, self.processes) if process else (self.tasks,):
            group.add(task)
            task.add_done_callback(group.discard)
        return task

    def accept(self, connection):
        self.disconnect()
        self._port = Port(connection.detach(), self.uplink)

    def disconnect(self):
        if port := self._port:
            self._port = None
            port.close()

    def freeze(self):
        self.awake.clear()
        self.disconnect()

    def power_off(self):
        self.freeze()
        for task in self.tasks:
            task.cancel()

    async def _serve(self, stream):
        with stream, suppress(StreamClosedError):
            if request := await stream.receive():
                stream.close(await getattr(self, f"_on_{request['op'].replace('.', '_')}")(stream, request))

    async def _on_introduce(self, _, request):
        self.hostname, self._clock_offset = request["hostname"], request["time"] - asyncio.get_running_loop().time()
        self.uplink.introduced()
        return {"release": guest_release()}

    async def _on_hold(self, *_):
        pass

    _on_release = _on_hush = _on_envd = _on_hold

    async def _on_measure(self, *_):
        return {"cpu": self.cpu, "processes": len(self.processes)}

    async def _on_quiesce(self, *_):
        for job in self.jobs.values():
            job.kill()
        for task in self.processes:
            task.cancel()

    async def _on_command(self, stream, request):
        printed = asyncio.Queue()
        shell = Shell(
            self,
            request["env"],
            lambda text: printed.put_nowait((text.encode(errors="surrogateescape"), Kind.DATA)),
            lambda text: printed.put_nowait((text.encode(), Kind.ERRORS)),
            stream.read,
        )
        process = self.spawn(shell.execute(request["argv"]) if "argv" in request else shell.run(request["command"]))
        process.add_done_callback(lambda _: printed.put_nowait(None))
        stream.on_note = lambda _: process.cancel()
        while piece := await printed.get():
            await stream.write(*piece)
        return {"signal": "KILL"} if process.cancelled() else {"exit": process.result()}

    async def _on_job_join(self, stream, request):
        if request["id"] not in self.jobs:
            if not request["launch"]:
                return {"unknown": True}
            self.jobs[request["id"]] = Job(self, request["launch"])
        job, offset = self.jobs[request["id"]], request["offset"]
        stream.on_note = lambda note: "kill" in note and not self.is_deaf and job.kill()
        await stream.send({"ended_at": job.ended_at, "takes_messages": job.takes_messages})
        while job.output[offset:] or not job.ending:
            if data := job.output[offset:]:
                await stream.write(data)
                offset += len(data)
            else:
                job.changed.clear()
                await job.changed.wait()
        return job.ending

    async def _on_job_tell(self, _, request):
        job = self.jobs[request["id"]]
        if not job.ending and request["message_id"] not in job.told:
            job.told.add(request["message_id"])
            job.shell.inbox.append((request["message_id"], text_of(request["text"]).removeprefix("Message:\n")))
        return {"is_told": request["message_id"] in job.told}

    async def _on_job_forget(self, _, request):
        self.jobs.pop(request["id"], None)
