"""Where fresh boxes come from. Each image and size is booted once, into a template, and a few wait ready."""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import structlog

from box_guest.streams import StreamClosedError
from hopd.drivers.handover import guest_release
from hopd.errors import HopdError, UnavailableError, host_faults
from hopd.files import remove_tree, sync
from hopd.fleet.boxes import Boxes
from hopd.fleet.locks import key_of
from hopd.fleet.machines import Say, unheard
from hopd.fleet.names import SIZES, new_box_id
from hopd.store.records import NOBODY, Box, State

log = structlog.get_logger()

# The box that has just been handed out has the host to itself for its first command.
_REFILL_DELAY = 1
# Emulation translates code the first time that it runs, and a guest reads its disk.
_WARM_UP = {"op": "command", "command": "true", "env": {}}


class Kind(NamedTuple):
    image: str
    build: str
    size: str

    @classmethod
    def of(cls, box: Box) -> "Kind":
        return cls(box.image, box.build, box.size)


@dataclass
class Supply:
    boxes: Boxes
    fingerprint: str

    def __post_init__(self) -> None:
        self._machines = self.boxes.machines
        self._database = self.boxes.database
        self._spares: defaultdict[Kind, list[Box]] = defaultdict(list)
        self._filling: dict[Kind, Box | None] = {}

    async def provide(self, box: Box) -> Box:
        """Has a new box running, or leaves nothing of it. It may come back with another id."""
        kind = Kind.of(box)
        box = await self._claim(box) or await self.start_from(await self.template(kind), box)
        self._refill(kind)
        return box

    async def start_from(self, saved: Path | None, box: Box, say: Say = unheard) -> Box:
        async with self._database.transaction():
            await self._machines.quotas.check_new(box)
            await self._machines.quotas.check_memory(box)
            await self._database.insert(box)
        try:
            await self._machines.furnish(box, saved)
            await self._machines.start(box, say)
        except Exception:
            await self.boxes.remove_held(box)
            raise
        return box

    async def _claim(self, wanted: Box) -> Box | None:
        spares = self._spares[Kind.of(wanted)]
        while spares:
            async with self._database.transaction():
                await self._machines.quotas.check_new(wanted)
                await self._machines.quotas.check_memory(wanted)
                if not spares:
                    break
                spare = spares.pop(0)
                if (attendant := self._machines.attendants.get(spare.id)) and attendant.link:
                    fields = wanted.model_dump(exclude={"id", "state", "node", "node_lost"})
                    (attendant.box,) = await self._database.update(Box, "id = ?", spare.id, **fields)
            try:
                if attendant and attendant.link:
                    with anyio.fail_after(30):
                        await attendant.introduce(attendant.link)
                    return attendant.box
            except (StreamClosedError, TimeoutError, UnavailableError):
                pass
            await self.boxes.remove_held(spare)
        return None

    def _unowned(self, kind: Kind) -> Box:
        box_id, driver = new_box_id(), self._machines.settings.driver
        return Box(id=box_id, name=box_id, user_id=NOBODY, workspace="", driver=driver, egress="none", **kind._asdict())

    def _template_folder(self, kind: Kind) -> Path:
        key = hashlib.sha256(repr((kind, guest_release(), self.fingerprint)).encode()).hexdigest()[:16]
        return self.boxes.layout.templates / f"{kind.image}.{kind.size}.{key}"

    async def template(self, kind: Kind) -> Path | None:
        # On a cluster it would draw every new box to the one node that had it.
        if not self._machines.keeps_memory or self._machines.cluster:
            return None
        folder = self._template_folder(kind)
        async with self.boxes.locks.lock(folder):
            if not folder.exists():
                await self._make_template(kind, folder)
        return folder

    async def _make_template(self, kind: Kind, folder: Path) -> None:
        draft = folder.with_name(f"draft.{folder.name}")
        box = await self._start_warm(None, self._unowned(kind))
        try:
            with host_faults("a template could not be saved"):
                draft.mkdir()
                await self._machines.attendant(box).save(draft, durable=True)
                draft.rename(folder)
                sync(folder.parent)
        finally:
            await self.boxes.remove_held(box)
            await remove_tree(draft)
        log.info("made a template", image=kind.image, size=kind.size)

    async def _start_warm(self, saved: Path | None, box: Box) -> Box:
        await self.start_from(saved, box)
        try:
            await (await self._machines.link(box)).call(_WARM_UP)
        except (StreamClosedError, HopdError):
            await self.boxes.remove_held(box)
            raise UnavailableError("a new box ended at once", "try again; the daemon's log has the reason") from None
        return box

    def _refill(self, kind: Kind) -> None:
        if kind not in self._filling and self._machines.settings.warm:
            self._filling[kind] = None
            self._machines.background.start(partial(self._fill, kind))

    async def _fill(self, kind: Kind) -> None:
        capacity = self._machines.capacity
        try:
            await anyio.sleep(_REFILL_DELAY)
            for stale in [other for other in self._spares if other.image == kind.image and other.build != kind.build]:
                for spare in self._spares.pop(stale, []):
                    await self.boxes.remove(spare)
            while len(self._spares[kind]) < self._machines.settings.warm and capacity.fits(kind.size):
                capacity.check_disk()
                template = await self.template(kind)
                if not capacity.fits(kind.size):
                    break
                box = self._filling[kind] = self._unowned(kind)
                capacity.count(box)  # A spare must never wait for room, since whoever makes room waits for it.
                async with self.boxes.locks.lock(key_of(box)):
                    try:
                        await self._start_warm(template, box)
                    except Exception:
                        capacity.release(box)
                        raise
                    self._spares[kind].append(await self._machines.note_node(box))
                log.info("a spare box is ready", image=kind.image, size=kind.size)
        except HopdError as error:
            log.warning("no spare box could be made", image=kind.image, cause=str(error))
        finally:
            del self._filling[kind]

    async def give_up_a_spare(self, node: str) -> bool:
        for box in [box for box in self._filling.values() if box and not any(self._spares.values())]:
            async with self.boxes.locks.lock(key_of(box)):
                pass  # It is a spare by now.
        for spares in self._spares.values():
            for spare in spares[::-1]:
                if node in ("", spare.node):
                    spares.remove(spare)
                    await self.boxes.remove(spare)
                    return True
        return False

    async def recover(self) -> None:
        """Drops the templates that are stale, and fills the pool for the images in use."""
        catalog = self._machines.catalog
        builds = {image.name: image.build for recipe in catalog.recipes.values() if (image := catalog.current(recipe))}
        current = {self._template_folder(Kind(image, build, size)) for image, build in builds.items() for size in SIZES}
        for folder in set(self.boxes.layout.templates.iterdir()) - current:
            await remove_tree(folder)
        sql = "SELECT DISTINCT image, size FROM boxes WHERE state IN (?, ?) AND user_id != ?"
        for image, size in await self._database.rows(sql, State.RUNNING, State.SUSPENDED, NOBODY):
            if image in builds:
                self._refill(Kind(image, builds[image], size))
