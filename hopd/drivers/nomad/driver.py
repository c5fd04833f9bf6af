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
        on_nodes = load_driver(config.node_driver, config).capabilities
        self.capabilities = replace(on_nodes, isolation=f"{on_nodes.isolation}, on a Nomad node", needs_root=False)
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
        if address[0] in ("0.0.0.0", "::") or not (address[1] and config.node_listen[1]):
            raise DriverError(
                f"nodes cannot dial {address[0]}:{address[1]}",
                "give --node-listen a port of its own, and name this host as they see it with --node-address",
            )
        config.folder.mkdir(parents=True, exist_ok=True)
        credentials, self._images = Credentials(config.folder / "daemon.pem"), ImageUploader(config.folder / "digests")
        async with open_nomad(NomadAccess.from_environment()) as nomad, background() as self._tasks:
            self._node_watcher, task_server = NodeWatcher(nomad), TaskServer(self._tasks)
            self._dispatch = Dispatcher(nomad, self._node_watcher, credentials, task_server, address)
            self._cleanup = CleanupQueue(config.folder / "litter", self._dispatch, self._tasks)
            async with task_server.listening(config.node_listen, credentials.server_context):
                yield
                await self._cleanup.flush_jobs()

    async def prepare(self, image: Image | None) -> Readiness:
        notices, access = [], self._dispatch.nomad.access
        await self._node_watcher.refresh()
        if await self._dispatch.nomad.request("GET", f"namespace/{access.scope['namespace']}") is None:
            raise DriverError(
                f"Nomad has no namespace {access.scope['namespace']}", "make it, or change NOMAD_NAMESPACE"
            )
        await self._stop_old_jobs()
        try:
            await self._dispatch.check_placement(Requirements(""))
        except NoRoomError as error:
            notices.append(f"{error.message}; a node needs raw_exec, and {COMMAND_META} and {FOLDER_META} in its meta")
        if self._dispatch.address[0] in ("127.0.0.1", "::1", "localhost"):
            notices.append("only a node on this host can dial the daemon; see --node-listen")
        if not self.capabilities.own_kernel:
            notices.append("boxes share their node's kernel; --node-driver vm is safer")
        self._tasks.start_with_retry(self._node_watcher.follow)
        self._cleanup.recover()
        return Readiness(isolation=self.capabilities.isolation, notice=". ".join(notices))

    async def _stop_old_jobs(self) -> None:
        """Stops leftover file jobs, and all jobs of a daemon that this one replaces.

        A daemon restored from a backup has a new key, so the old daemon's tasks can never connect to it.
        """
        path, own = self._config.folder / location.JOB_PREFIX, self._dispatch.credentials.job_prefix
        former = path.read_text() if path.exists() else ""
        if former != own:
            if re.fullmatch(r"hopd-\w+-", former):
                await self._dispatch.stop_all(former)
            write_atomically(path, own.encode())
        await self._dispatch.stop_all(f"{own}chore-")

    def surveys(self) -> AsyncIterator[Survey]:
        return self._node_watcher.surveys()

    def node_of(self, folder: Path) -> str:
        files = location.read(folder).files
        return files.node if files else ""

    async def place(self, spec: BoxSpec, beside: Path | None = None) -> None:
        files = location.read(spec.folder).files or (self._files_of(beside) if beside else None)
        if files and files.driver != self._config.node_driver:
            raise DriverError(f"that was made by the {files.driver} driver", f"serve with --node-driver {files.driver}")
        if (task := self._placed.get(spec.folder)) and (task.link or not task.token):
            return
        self._drop_job(spec.folder)
        needs = Requirements(files.node if files else "", spec.cpus, spec.memory_mb)
        if files:
            self._node_watcher.check(files.node)
        await self._dispatch.check_placement(needs)
        job = self._dispatch.new_name(f"box{spec.folder.name if spec.folder.name.isidentifier() else ''}"[:30])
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
        self._placed.pop(folder, None)
        if job := location.read(folder).job:
            self._cleanup.stop_job(job)
            location.update(folder, job="", allocation="", token="")

    def _drop_spare(self, folder: Path) -> None:
        if spare := location.read(folder).spare:
            self._cleanup.remove(spare)
            location.update(folder, spare=None)

    def _new_spare(self, folder: Path, node: str, driver: str) -> Files:
        self._drop_spare(folder)
        location.update(folder, spare=(spare := Files.new(node, driver)))
        return spare

    async def _machine_arguments(self, spec: BoxSpec, task: TaskHandle) -> dict[str, object]:
        await self._dispatch.wait_until_connected(task)
        return {"image": await self._images.provide(spec.image, task), "cpus": spec.cpus, "memory_mb": spec.memory_mb}

    async def start(self, spec: BoxSpec) -> RemoteMachine:
        if machine := await self._launch(spec, restore=False):
            return machine
        raise DriverError("the node did not start the box", "install this release of hopd there")

    async def restore(self, spec: BoxSpec) -> RemoteMachine | None:
        return await self._launch(spec, restore=True)

    async def _launch(self, spec: BoxSpec, *, restore: bool) -> RemoteMachine | None:
        await self.place(spec)
        task = self._placed.pop(spec.folder)
        try:
            arguments = await self._machine_arguments(spec, task)
            if not (files := location.read(spec.folder).files):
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
        self._tasks.start_with_retry(machine.follow)
        return machine

    def _machine(self, spec: BoxSpec, task: TaskHandle) -> RemoteMachine:
        keeps_memory = self.capabilities.keeps_memory
        return RemoteMachine(spec.folder, task, self._dispatch, self._cleanup, self._tasks, keeps_memory)

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        """Makes the copy in the new box's own task if it has been placed, and otherwise in a file job."""
        source, placed = self._files_of(saved), self._placed.get(spec.folder)
        try:
            async with nullcontext(placed) if placed else self._dispatch.file_job(source.node) as task:
                arguments = await self._machine_arguments(spec, task)
                copy = self._new_spare(spec.folder, source.node, source.driver)
                answer = await task.call("clone", **copy.request, **arguments, source=source.name)
        except DriverError:
            self._drop_job(spec.folder)
            raise
        self._promote_spare(spec.folder, memory=bool(answer.memory))

    def _promote_spare(self, folder: Path, *, memory: bool) -> None:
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
        self._tasks.start_with_retry(machine.follow)
        return machine

    async def check_move(self, spec: BoxSpec, node: str) -> None:
        await self._node_watcher.refresh()
        if node not in (names := sorted(self._node_watcher.nodes)):
            hint = suggest(node, names, f"the nodes are {', '.join(names[:20])}")
            raise NotFoundError(f"there is no node {node[:100]!r}", hint)
        if node != (source := self._files_of(spec.folder).node):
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
        for files in filter(None, (record.files, record.spare)):
            self._cleanup.remove(files)
        location.erase(saved)
