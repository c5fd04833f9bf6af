"""Places, starts, finds and moves boxes on Nomad's nodes."""

import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from hopd.catalog.image import Image
from hopd.core.concurrency import background
from hopd.core.errors import NotFoundError, suggest
from hopd.drivers.cluster import NoRoomError, Survey
from hopd.drivers.nomad import location
from hopd.drivers.nomad.api import NomadAccess, open_nomad
from hopd.drivers.nomad.cleanup import CleanupQueue
from hopd.drivers.nomad.credentials import Credentials
from hopd.drivers.nomad.dispatch import Dispatcher
from hopd.drivers.nomad.jobs import COMMAND_META, FOLDER_META, Requirements
from hopd.drivers.nomad.location import Files
from hopd.drivers.nomad.machine import RemoteMachine
from hopd.drivers.nomad.node_watcher import NodeWatcher
from hopd.drivers.nomad.task_server import TaskHandle, TaskServer
from hopd.drivers.nomad.transfer import ImageUploader, transfer_box
from hopd.drivers.protocol import BoxSpec, DriverConfig, DriverError, Readiness
from hopd.drivers.registry import load_driver
from hopd.system.files import write_atomically


class NomadDriver:
    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        node_capabilities = load_driver(config.node_driver, config).capabilities
        isolation = f"{node_capabilities.isolation}, on a Nomad node"
        self.capabilities = replace(node_capabilities, isolation=isolation, needs_root=False)
        self._placed: dict[Path, TaskHandle] = {}
        """The jobs that hold room for boxes that have not started yet."""

    def check_host(self) -> None:
        if not os.environ.get("NOMAD_ADDR") and not shutil.which("nomad"):
            raise DriverError("no Nomad cluster is named", "set NOMAD_ADDR, as in https://HOST:4646")
        NomadAccess.from_environment()

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        config = self._config
        address = config.node_address or config.node_listen
        host, port = address
        _, listen_port = config.node_listen
        if host in ("0.0.0.0", "::") or not port or not listen_port:
            raise DriverError(
                f"nodes cannot dial {host}:{port}",
                "give --node-listen a port of its own, and name this host as they see it with --node-address",
            )
        config.folder.mkdir(parents=True, exist_ok=True)
        credentials = Credentials(config.folder / "daemon.pem")
        self._images = ImageUploader(config.folder / "digests")
        async with open_nomad(NomadAccess.from_environment()) as nomad, background() as self._background:
            self._node_watcher = NodeWatcher(nomad, config.node_driver)
            task_server = TaskServer(self._background)
            self._dispatch = Dispatcher(nomad, self._node_watcher, credentials, task_server, address)
            self._cleanup = CleanupQueue(config.folder / "litter", self._dispatch, self._background)
            async with task_server.listening(config.node_listen, credentials.server_context):
                yield
                await self._cleanup.flush_jobs()

    async def prepare(self, image: Image | None) -> Readiness:
        nomad = self._dispatch.nomad
        namespace = nomad.access.scope["namespace"]
        await self._node_watcher.refresh()
        if await nomad.request("GET", f"namespace/{namespace}") is None:
            raise DriverError(f"Nomad has no namespace {namespace}", "make it, or change NOMAD_NAMESPACE")
        await self._stop_old_jobs()
        notices = []
        try:
            await self._dispatch.check_placement(Requirements(""))
        except NoRoomError as error:
            notices.append(f"{error.message}; a node needs raw_exec, and {COMMAND_META} and {FOLDER_META} in its meta")
        if self._dispatch.address[0] in ("127.0.0.1", "::1", "localhost"):
            notices.append("only a node on this host can dial the daemon; see --node-listen")
        if not self.capabilities.own_kernel:
            notices.append("boxes share their node's kernel; --node-driver vm is safer")
        self._background.start_with_retry(self._node_watcher.follow)
        self._cleanup.recover()
        return Readiness(isolation=self.capabilities.isolation, notice=". ".join(notices))

    async def _stop_old_jobs(self) -> None:
        """Stops leftover file jobs, and all jobs of a daemon that this one replaces.

        A daemon restored from a backup has a new key, so the old daemon's tasks can never connect to it.
        """
        path = self._config.folder / location.JOB_PREFIX
        prefix = self._dispatch.credentials.job_prefix
        former_prefix = path.read_text() if path.exists() else ""
        if former_prefix != prefix:
            if re.fullmatch(r"hopd-\w+-", former_prefix):
                await self._dispatch.stop_all(former_prefix)
            write_atomically(path, prefix.encode())
        await self._dispatch.stop_all(f"{prefix}chore-")

    def surveys(self) -> AsyncIterator[Survey]:
        return self._node_watcher.surveys()

    def node_of(self, folder: Path) -> str:
        files = location.read(folder).files
        return files.node if files else ""

    async def place(self, spec: BoxSpec, beside: Path | None = None) -> None:
        files = location.read(spec.folder).files
        if not files and beside:
            files = self._files_of(beside)
        if files and files.driver != self._config.node_driver:
            raise DriverError(
                f"the box's files were made by the {files.driver} driver", f"serve with --node-driver {files.driver}"
            )
        # An earlier placement still holds if its task is connected, or has yet to connect for the first time.
        task = self._placed.get(spec.folder)
        if task and (task.link or not task.token):
            return
        self._drop_job(spec.folder)
        needs = Requirements(files.node if files else "", spec.cpus, spec.memory_mb, self._config.node_driver)
        if files:
            self._node_watcher.check(files.node)
        await self._dispatch.check_placement(needs)
        label = spec.folder.name if spec.folder.name.isidentifier() else ""
        job = self._dispatch.new_name(f"box{label}"[:30])
        location.update(spec.folder, job=job)
        try:
            self._placed[spec.folder] = await self._dispatch.submit(job, needs)
        except DriverError:
            self._drop_job(spec.folder)
            raise

    def unplace(self, spec: BoxSpec) -> None:
        if spec.folder in self._placed:
            self._drop_job(spec.folder)

    def _files_of(self, folder: Path) -> Files:
        if files := location.read(folder).files:
            return files
        raise DriverError(f"{folder} does not say which node has its files", "put it back from a backup")

    def _drop_job(self, folder: Path) -> None:
        """Queues the box's job to be stopped, if it has one, and removes the job from the box's record."""
        self._placed.pop(folder, None)
        if job := location.read(folder).job:
            self._cleanup.stop_job(job)
            location.update(folder, job="", allocation="", token="")

    def _drop_spare(self, folder: Path) -> None:
        """Queues the box's spare copy to be deleted, if it has one, and removes the copy from the box's record."""
        if spare := location.read(folder).spare:
            self._cleanup.remove(spare)
            location.update(folder, spare=None)

    def _new_spare(self, folder: Path, node: str, driver: str) -> Files:
        """Records a new spare copy on the node in place of any earlier one, and returns it. No files are made yet."""
        self._drop_spare(folder)
        spare = Files.new(node, driver)
        location.update(folder, spare=spare)
        return spare

    async def _machine_arguments(self, spec: BoxSpec, task: TaskHandle) -> dict[str, object]:
        """Waits for the task, gives its node the image, and returns the fields that describe the box in a request."""
        await self._dispatch.wait_until_connected(task)
        image = await self._images.provide(spec.image, task)
        return {"image": image, "cpus": spec.cpus, "memory_mb": spec.memory_mb}

    async def start(self, spec: BoxSpec) -> RemoteMachine:
        if machine := await self._launch(spec, restore=False):
            return machine
        raise DriverError("the node did not start the box", "install this release of hopd there")

    async def restore(self, spec: BoxSpec) -> RemoteMachine | None:
        return await self._launch(spec, restore=True)

    async def _launch(self, spec: BoxSpec, *, restore: bool) -> RemoteMachine | None:
        """Boots or restores the box in its own job. Returns None if the task answers that no machine is running."""
        await self.place(spec)
        task = self._placed.pop(spec.folder)
        try:
            arguments = await self._machine_arguments(spec, task)
            files = location.read(spec.folder).files
            if not files:
                files = self._new_spare(spec.folder, task.node, self._config.node_driver)
                await task.call("make", **files.request)
                location.update(spec.folder, files=files, spare=None)
            self._drop_spare(spec.folder)
            await self._dispatch.wait_until_seen_running(task)
            location.update(spec.folder, allocation=task.allocation, token=task.token)
            answer = await task.call("launch", **files.request, **arguments, accel=self._config.accel, restore=restore)
            location.update(spec.folder, memory=False)
        except (DriverError, OSError):
            self._drop_job(spec.folder)
            raise
        if not answer.running:
            self._placed[spec.folder] = task  # Keep the job for the cold boot that follows a failed restore.
            return None
        machine = self._machine(spec, task)
        self._background.start_with_retry(machine.follow)
        return machine

    def _machine(self, spec: BoxSpec, task: TaskHandle) -> RemoteMachine:
        keeps_memory = self.capabilities.keeps_memory
        return RemoteMachine(spec.folder, task, self._dispatch, self._cleanup, self._background, keeps_memory)

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        """Makes the copy in the new box's own task if it has been placed, and otherwise in a file job."""
        source = self._files_of(saved)
        placed = self._placed.get(spec.folder)
        task_context = nullcontext(placed) if placed else self._dispatch.file_job(source.node)
        try:
            async with task_context as task:
                arguments = await self._machine_arguments(spec, task)
                copy = self._new_spare(spec.folder, source.node, source.driver)
                answer = await task.call("clone", **copy.request, **arguments, source=source.name)
        except DriverError:
            self._drop_job(spec.folder)
            raise
        self._promote_spare(spec.folder, memory=bool(answer.memory))

    def _promote_spare(self, folder: Path, *, memory: bool) -> None:
        """Makes the spare copy the box's current files, and queues the files that it replaces to be deleted."""
        record = location.read(folder)
        location.update(folder, files=record.spare, spare=record.files, memory=memory)
        self._drop_spare(folder)

    def has_memory(self, spec: BoxSpec) -> bool:
        return location.read(spec.folder).memory

    async def adopt(self, spec: BoxSpec) -> RemoteMachine | None:
        record = location.read(spec.folder)
        if spec.folder in self._placed:
            return None
        if not (record.files and record.token):  # No task was ever told to run this box.
            self._drop_job(spec.folder)
            return None
        task = TaskHandle(record.job, record.allocation, record.files.node, record.token)
        self._dispatch.task_server.expect(task)
        machine = self._machine(spec, task)
        if ending := await self._dispatch.exit_status(task):
            machine.end_from_exit_status(*ending)
            return None
        self._background.start_with_retry(machine.follow)
        return machine

    async def check_move(self, spec: BoxSpec, node: str) -> None:
        await self._node_watcher.refresh()
        names = sorted(self._node_watcher.nodes)
        if node not in names:
            hint = suggest(node, names, f"the nodes are {', '.join(names[:20])}")
            raise NotFoundError(f"there is no node {node[:100]!r}", hint)
        source = self._files_of(spec.folder).node
        if node != source:
            self._node_watcher.check(source, allow_drained=True)
            self._node_watcher.check(node)
            await self._dispatch.check_placement(Requirements(node))

    async def move(self, spec: BoxSpec, node: str) -> None:
        files = self._files_of(spec.folder)
        self._drop_job(spec.folder)
        copy = self._new_spare(spec.folder, node, files.driver)
        try:
            async with (
                self._dispatch.file_job(node) as target,
                self._dispatch.file_job(files.node, allow_drained=True) as source,
            ):
                await transfer_box(files, source, copy, target)
                self._promote_spare(spec.folder, memory=self.has_memory(spec))
                # Delete the old copy now, since a drained node accepts no later job. On failure the cleanup queue
                # retries.
                with suppress(DriverError):
                    await source.call("tidy", **files.request, keep=False)
        except (DriverError, OSError):
            self._drop_spare(spec.folder)
            raise

    async def destroy(self, spec: BoxSpec) -> None:
        await self.discard(spec.folder)

    async def discard(self, saved: Path) -> None:
        self._placed.pop(saved, None)
        record = location.read(saved)
        if record.job:
            self._cleanup.stop_job(record.job)
        if record.files:
            self._cleanup.remove(record.files)
        if record.spare:
            self._cleanup.remove(record.spare)
        location.erase(saved)
