"""Where fresh boxes come from.

Each image and size is booted once and saved as a template. A few copies of it, the spares, run with no owner, ready to
be handed out.
"""

import hashlib
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import structlog

from box_guest.protocol.requests import RunCommand
from box_guest.protocol.streams import StreamClosedError
from hopd.catalog.user_builds import UserBuild
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, UnavailableError, host_faults
from hopd.drivers.guest_package import guest_release
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks, box_key
from hopd.fleet.base.names import SIZES, new_box_id
from hopd.fleet.base.progress import Progress, ignore_progress
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.deadlines import Step, StepTimedOutError
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.placement import Placement
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import NOBODY, Box
from hopd.system.files import remove_tree, sync

log = structlog.get_logger()

# The pool waits before it refills, so that the box just handed out has the host to itself for its first command.
_REFILL_DELAY = 1
# A spare runs one command, because the first is slow: QEMU translates its code, and the guest reads it from disk.
_WARM_UP = RunCommand(op="command", command="true", env={})
_CLAIM_TIMEOUT = 30


class Kind(NamedTuple):
    """What a box is made of. Boxes of one kind share a template and spares."""

    image: str
    build: str
    size: str

    @classmethod
    def of(cls, box: Box) -> "Kind":
        return cls(box.image, box.build, box.size)


@dataclass
class Pool:
    _settings: Settings
    _store: Store
    _layout: Layout
    _images: ImageIndex
    _machines: Machines
    _capacity: Capacity
    _quotas: Quotas
    _lifecycle: BoxLifecycle
    _placement: Placement
    _locks: Locks
    _background: Background
    _clock: Clock
    _fingerprint: str
    """The driver's fingerprint, which changes with whatever a template's saved memory depends on."""

    def __post_init__(self) -> None:
        self._spares: defaultdict[Kind, list[Box]] = defaultdict(list)
        self._filling: dict[Kind, Box | None] = {}
        """The kinds that are being refilled, each with the spare that was started last, if there is one yet."""

    async def provide(self, box: Box) -> Box:
        """Stores and starts a new box, or leaves nothing of it. If a spare is used, the result has the spare's id."""
        kind = Kind.of(box)
        provided = await self._claim(box)
        if provided is None:
            template = await self.template(kind)
            provided = await self.start_from(template, box)
        self._refill(kind)
        return provided

    async def start_from(self, saved: Path | None, box: Box, progress: Progress = ignore_progress) -> Box:
        """Stores a new box, and starts it from a saved copy, or else from its image. A failure removes the box."""
        async with self._store.transaction():
            await self._quotas.check_new(box)
            await self._quotas.check_memory(box)
            await self._store.boxes.add(box)
        try:
            await self._machines.create_folder(box, saved)
            await self._machines.start(box, progress)
        except Exception:
            await self._lifecycle.remove_locked(box)
            raise
        return box

    async def _claim(self, wanted: Box) -> Box | None:
        """Turns a spare into the wanted box, or returns None if there is none. A spare that fails is removed."""
        spares = self._spares[Kind.of(wanted)]
        while spares:
            async with self._store.transaction():
                await self._quotas.check_new(wanted)
                await self._quotas.check_memory(wanted)
                if not spares:
                    break
                spare = spares.pop(0)
                running = self._machines.running.get(spare.id)
                if running and running.link:
                    running.box = await self._store.boxes.claim(spare.id, wanted) or spare
            try:
                if running and running.link and running.box.user_id != NOBODY:
                    with anyio.fail_after(_CLAIM_TIMEOUT):
                        await running.introduce(running.link)
                    return running.box
            except (StreamClosedError, TimeoutError, UnavailableError):
                pass
            await self._lifecycle.remove_locked(spare)
        return None

    def _unowned(self, kind: Kind) -> Box:
        """Returns the record for a box with no owner: a spare, or the box that a template is saved from."""
        box_id = new_box_id()
        return Box(
            id=box_id,
            name=box_id,
            user_id=NOBODY,
            workspace="",
            driver=self._settings.driver,
            egress="none",
            created_at=self._clock(),
            **kind._asdict(),
        )

    def _template_folder(self, kind: Kind) -> Path:
        depends_on = (kind, guest_release(), self._fingerprint)
        key = hashlib.sha256(repr(depends_on).encode()).hexdigest()[:16]
        return self._layout.templates / f"{kind.image}.{kind.size}.{key}"

    async def template(self, kind: Kind) -> Path | None:
        """Returns the folder of this kind's template, which is made on first use. None if templates are not used."""
        if not (self._machines.keeps_memory and self._placement.uses_templates):
            return None
        folder = self._template_folder(kind)
        async with self._locks.lock(folder):
            if not folder.exists():
                await self._make_template(kind, folder)
        return folder

    async def _make_template(self, kind: Kind, folder: Path) -> None:
        draft = folder.with_name(f"draft.{folder.name}")
        box = await self._start_warm(None, self._unowned(kind))
        try:
            with host_faults("a template could not be saved"):
                draft.mkdir()
                await self._machines.save(box, draft, durable=True)
                draft.rename(folder)
                sync(folder.parent)
        finally:
            await self._lifecycle.remove_locked(box)
            await remove_tree(draft)
        log.info("made a template", image=kind.image, size=kind.size)

    async def _start_warm(self, saved: Path | None, box: Box) -> Box:
        """Starts an unowned box, and runs its first command."""
        await self.start_from(saved, box)
        try:
            with self._machines.deadlines.limit(Step.WARM_UP):
                link = await self._machines.link(box)
                await link.call(_WARM_UP)
        except StepTimedOutError:
            await self._lifecycle.remove_locked(box)
            raise
        except (StreamClosedError, HopdError):
            await self._lifecycle.remove_locked(box)
            raise UnavailableError("a new box ended at once", "try again; the daemon's log has the reason") from None
        return box

    def _refill(self, kind: Kind) -> None:
        if kind not in self._filling and self._settings.warm:
            self._filling[kind] = None
            self._background.start(partial(self._fill, kind))

    async def _fill(self, kind: Kind) -> None:
        """Starts spares of this kind, one at a time, until there are enough or there is no room."""
        capacity = self._capacity
        try:
            await anyio.sleep(_REFILL_DELAY)
            await self._drop_stale_spares()
            while self._wants_a_spare(kind):
                if capacity.disk_is_full():
                    break
                template = await self.template(kind)
                if not capacity.fits(kind.size):
                    break
                box = self._unowned(kind)
                self._filling[kind] = box
                # `reserve` could deadlock here: it may wait for `evict_spare`, which waits for this box.
                capacity.reserve_unchecked(box)
                async with self._locks.lock(box_key(box)):
                    try:
                        await self._start_warm(template, box)
                    except Exception:
                        capacity.release(box)
                        raise
                    self._spares[kind].append(await self._placement.record_node(box))
                log.info("a spare box is ready", image=kind.image, size=kind.size)
        except HopdError as error:
            log.warning("no spare box could be made", image=kind.image, cause=str(error))
        finally:
            del self._filling[kind]

    def _wants_a_spare(self, kind: Kind) -> bool:
        is_short = len(self._spares[kind]) < self._settings.warm
        return is_short and self._capacity.fits(kind.size) and self._is_current(kind)

    async def evict_spare(self, node: str) -> bool:
        """Removes one spare, from the node if one is named, and returns whether there was one."""
        if not any(self._spares.values()):
            starting = [box for box in self._filling.values() if box]
            for box in starting:
                async with self._locks.lock(box_key(box)):
                    pass  # Once its lock is free, the box that was starting is among the spares.
        for spares in self._spares.values():
            for spare in spares[::-1]:
                if node in ("", spare.node):
                    spares.remove(spare)
                    await self._lifecycle.remove(spare)
                    return True
        return False

    def _is_current(self, kind: Kind) -> bool:
        return (kind.image, kind.build) in self._images.current_builds()

    async def _drop_stale_spares(self) -> None:
        for stale in [kind for kind in self._spares if not self._is_current(kind)]:
            for spare in self._spares.pop(stale, []):
                await self._lifecycle.remove(spare)

    async def drop_stale(self) -> None:
        """Drops the spares and templates of builds that no new box will be made of."""
        await self._drop_stale_spares()
        builds = {*self._images.current_builds(), *await self._store.images.builds_awaited()}
        current = {self._template_folder(Kind(image, build, size)) for image, build in builds for size in SIZES}
        for folder in set(self._layout.templates.iterdir()) - current:
            # A draft is covered by the lock of the template that it is to become.
            template = folder.with_name(folder.name.removeprefix("draft."))
            if not self._locks.lock(template).locked():
                await remove_tree(folder)

    async def recover(self) -> None:
        """Fills the pool for the built-in images that are in use. A user's image gets spares after its next box."""
        await self.drop_stale()
        builds = {name: build for name, build in self._images.current_builds() if not UserBuild.parse(build)}
        for name, size in await self._store.boxes.kinds_in_use():
            if name in builds:
                self._refill(Kind(name, builds[name], size))
