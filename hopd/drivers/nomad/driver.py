"""Places, starts, finds and moves boxes on Nomad's nodes."""

import os
import re
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from hopd.catalog.image import Image
from hopd.drivers.cluster import NoRoomError, Survey
from hopd.drivers.nomad import whereabouts
from hopd.drivers.nomad.api import Access, open_nomad
from hopd.drivers.nomad.credentials import Credentials
from hopd.drivers.nomad.dispatch import Dispatch
from hopd.drivers.nomad.jobs import COMMAND_META, FOLDER_META, Needs
from hopd.drivers.nomad.litter import Litter
from hopd.drivers.nomad.machine import RemoteMachine
from hopd.drivers.nomad.roster import Roster
from hopd.drivers.nomad.shipping import Images, ship
from hopd.drivers.nomad.switchboard import Line, Switchboard
from hopd.drivers.nomad.whereabouts import Files
from hopd.drivers.protocol import BoxSpec, DriverConfig, DriverError, Readiness
from hopd.drivers.registry import load_driver
from hopd.errors import NotFoundError, suggest
from hopd.files import write_atomically
from hopd.tasks import background


class NomadDriver:
    def __init__(self, config: DriverConfig) -> None:
        self._config = config
        on_nodes = load_driver(config.node_driver, config).capabilities
        self.capabilities = replace(on_nodes, isolation=f"{on_nodes.isolation}, on a Nomad node", needs_root=False)
        self._placed: dict[Path, Line] = {}
        """The jobs that hold room for boxes that have not started yet."""

    def check_host(self) -> None:
        if not os.environ.get("NOMAD_ADDR") and not shutil.which("nomad"):
            raise DriverError("no Nomad cluster is named", "set NOMAD_ADDR, as in https://HOST:4646")
        Access.from_environment()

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
        credentials, self._images = Credentials(config.folder / "daemon.pem"), Images(config.folder / "digests")
        async with open_nomad(Access.from_environment()) as nomad, background() as self._tasks:
            self._roster, switchboard = Roster(nomad), Switchboard(self._tasks)
            self._dispatch = Dispatch(nomad, self._roster, credentials, switchboard, address)
            self._litter = Litter(config.folder / "litter", self._dispatch, self._tasks)
            async with switchboard.listening(config.node_listen, credentials.listening):
                yield
                await self._litter.settle()

    async def prepare(self, image: Image | None) -> Readiness:
        notices, access = [], self._dispatch.nomad.access
        await self._roster.refresh()
        if await self._dispatch.nomad.ask("GET", f"namespace/{access.scope['namespace']}") is None:
            raise DriverError(
                f"Nomad has no namespace {access.scope['namespace']}", "make it, or change NOMAD_NAMESPACE"
            )
        await self._stop_old_jobs()
        try:
            await self._dispatch.rehearse(Needs(""))
        except NoRoomError as error:
            notices.append(f"{error.message}; a node needs raw_exec, and {COMMAND_META} and {FOLDER_META} in its meta")
        if self._dispatch.address[0] in ("127.0.0.1", "::1", "localhost"):
            notices.append("only a node on this host can dial the daemon; see --node-listen")
        if not self.capabilities.own_kernel:
            notices.append("boxes share their node's kernel; --node-driver vm is safer")
        self._tasks.keep_going(self._roster.follow)
        self._litter.recover()
        return Readiness(isolation=self.capabilities.isolation, notice=". ".join(notices))

    async def _stop_old_jobs(self) -> None:
        """A restored daemon has a new key, so the tasks of the one that it replaces can never dial it."""
        path, own = self._config.folder / whereabouts.JOB_PREFIX, self._dispatch.credentials.job_prefix
        former = path.read_text() if path.exists() else ""
        if former != own:
            if re.fullmatch(r"hopd-\w+-", former):
                await self._dispatch.stop_all(former)
            write_atomically(path, own.encode())
        await self._dispatch.stop_all(f"{own}chore-")

    def surveys(self) -> AsyncIterator[Survey]:
        return self._roster.surveys()

    def node_of(self, folder: Path) -> str:
        files = whereabouts.read(folder).files
        return files.node if files else ""

    async def place(self, spec: BoxSpec, beside: Path | None = None) -> None:
        files = whereabouts.read(spec.folder).files or (self._files_of(beside) if beside else None)
        if files and files.driver != self._config.node_driver:
            raise DriverError(f"that was made by the {files.driver} driver", f"serve with --node-driver {files.driver}")
        if (line := self._placed.get(spec.folder)) and (line.link or not line.token):
            return
        self._drop_job(spec.folder)
        needs = Needs(files.node if files else "", spec.cpus, spec.memory_mb)
        if files:
            self._roster.check(files.node)
        await self._dispatch.rehearse(needs)
        job = self._dispatch.new_name(f"box{spec.folder.name if spec.folder.name.isidentifier() else ''}"[:30])
        whereabouts.note(spec.folder, job=job)
        try:
            self._placed[spec.folder] = await self._dispatch.submit(job, needs)
        except DriverError:
            self._drop_job(spec.folder)
            raise

    def unplace(self, spec: BoxSpec) -> None:
        if spec.folder in self._placed:
            self._drop_job(spec.folder)

    def _files_of(self, folder: Path) -> Files:
        if files := whereabouts.read(folder).files:
            return files
        raise DriverError(f"{folder} does not say which node has its files", "put it back from a backup")

    def _drop_job(self, folder: Path) -> None:
        self._placed.pop(folder, None)
        if job := whereabouts.read(folder).job:
            self._litter.stop_job(job)
            whereabouts.note(folder, job="", allocation="", token="")

    def _drop_spare(self, folder: Path) -> None:
        if spare := whereabouts.read(folder).spare:
            self._litter.remove(spare)
            whereabouts.note(folder, spare=None)

    def _new_spare(self, folder: Path, node: str, driver: str) -> Files:
        self._drop_spare(folder)
        whereabouts.note(folder, spare=(spare := Files.new(node, driver)))
        return spare

    async def _shape(self, spec: BoxSpec, line: Line) -> dict[str, object]:
        await self._dispatch.reach(line)
        return {"image": await self._images.provide(spec.image, line), "cpus": spec.cpus, "memory_mb": spec.memory_mb}

    async def start(self, spec: BoxSpec) -> RemoteMachine:
        if machine := await self._launch(spec, restore=False):
            return machine
        raise DriverError("the node did not start the box", "install this release of hopd there")

    async def restore(self, spec: BoxSpec) -> RemoteMachine | None:
        return await self._launch(spec, restore=True)

    async def _launch(self, spec: BoxSpec, *, restore: bool) -> RemoteMachine | None:
        await self.place(spec)
        line = self._placed.pop(spec.folder)
        try:
            shape = await self._shape(spec, line)
            if not (files := whereabouts.read(spec.folder).files):
                files = self._new_spare(spec.folder, line.node, self._config.node_driver)
                await line.call("make", **files.request)
                whereabouts.note(spec.folder, files=files, spare=None)
            self._drop_spare(spec.folder)
            whereabouts.note(spec.folder, allocation=line.allocation, token=line.token)
            answer = await line.call("launch", **files.request, **shape, accel=self._config.accel, restore=restore)
            whereabouts.note(spec.folder, memory=False)
        except (DriverError, OSError):
            self._drop_job(spec.folder)
            raise
        if not answer.running:
            self._placed[spec.folder] = line  # For the boot that follows.
            return None
        machine = self._machine(spec, line)
        self._tasks.keep_going(machine.follow)
        return machine

    def _machine(self, spec: BoxSpec, line: Line) -> RemoteMachine:
        keeps_memory = self.capabilities.keeps_memory
        return RemoteMachine(spec.folder, line, self._dispatch, self._litter, self._tasks, keeps_memory)

    async def clone(self, saved: Path, spec: BoxSpec) -> None:
        """The box's own task makes the copy, if it has been placed."""
        source, placed = self._files_of(saved), self._placed.get(spec.folder)
        try:
            async with nullcontext(placed) if placed else self._dispatch.chore(source.node) as line:
                shape = await self._shape(spec, line)
                copy = self._new_spare(spec.folder, source.node, source.driver)
                answer = await line.call("clone", **copy.request, **shape, source=source.name)
        except DriverError:
            self._drop_job(spec.folder)
            raise
        self._promote_spare(spec.folder, memory=bool(answer.memory))

    def _promote_spare(self, folder: Path, *, memory: bool) -> None:
        record = whereabouts.read(folder)
        whereabouts.note(folder, files=record.spare, spare=record.files, memory=memory)
        self._drop_spare(folder)

    def has_memory(self, spec: BoxSpec) -> bool:
        return whereabouts.read(spec.folder).memory

    async def adopt(self, spec: BoxSpec) -> RemoteMachine | None:
        record = whereabouts.read(spec.folder)
        if spec.folder in self._placed:
            return None
        if not (record.files and record.token):  # No task was told to run it.
            self._drop_job(spec.folder)
            return None
        line = Line(record.job, record.allocation, record.files.node, record.token)
        self._dispatch.switchboard.expect(line)
        machine = self._machine(spec, line)
        if ending := await self._dispatch.ending(line):
            machine.end_unheard(*ending)
            return None
        self._tasks.keep_going(machine.follow)
        return machine

    async def check_move(self, spec: BoxSpec, node: str) -> None:
        await self._roster.refresh()
        if node not in (names := sorted(self._roster.nodes)):
            hint = suggest(node, names, f"the nodes are {', '.join(names[:20])}")
            raise NotFoundError(f"there is no node {node[:100]!r}", hint)
        if node != (source := self._files_of(spec.folder).node):
            self._roster.check(source, drained_will_do=True)
            self._roster.check(node)
            await self._dispatch.rehearse(Needs(node))

    async def move(self, spec: BoxSpec, node: str) -> None:
        files = self._files_of(spec.folder)
        self._drop_job(spec.folder)
        copy = self._new_spare(spec.folder, node, files.driver)
        try:
            async with (
                self._dispatch.chore(node) as target,
                self._dispatch.chore(files.node, though_drained=True) as source,
            ):
                await ship(files, source, copy, target)
                self._promote_spare(spec.folder, memory=self.has_memory(spec))
                with suppress(DriverError):  # A drained node would take no other chore. If this fails, it is litter.
                    await source.call("tidy", **files.request, keep=False)
        except (DriverError, OSError):
            self._drop_spare(spec.folder)
            raise

    async def destroy(self, spec: BoxSpec) -> None:
        await self.discard(spec.folder)

    async def discard(self, saved: Path) -> None:
        self._placed.pop(saved, None)
        record = whereabouts.read(saved)
        if record.job:
            self._litter.stop_job(record.job)
        for files in filter(None, (record.files, record.spare)):
            self._litter.remove(files)
        whereabouts.erase(saved)
