"""Finding, making and removing a user's boxes."""

import shutil
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
import structlog

from box_guest.streams import Link
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import Recipe
from hopd.errors import HopdError, NotFoundError, RefusedError, suggest
from hopd.fleet.machines import Machines
from hopd.fleet.names import DEFAULT_IMAGE, DEFAULT_SIZE, DEFAULT_WORKSPACE, Login, is_box_id, new_box_id
from hopd.settings import Settings
from hopd.store.database import Database
from hopd.store.layout import Layout
from hopd.store.records import Box, State, User
from hopd.tasks import Background

log = structlog.get_logger()
T = TypeVar("T")


class Boxes:
    before_removal: Callable[[Box], Awaitable[None]]
    """Ends what still depends on a box whose machine is gone. The fleet sets it."""

    def __init__(
        self,
        database: Database,
        layout: Layout,
        catalog: Catalog,
        machines: Machines,
        background: Background,
        settings: Settings,
    ) -> None:
        self._db = database
        self._layout = layout
        self._catalog = catalog
        self._machines = machines
        self._background = background
        self._settings = settings
        self._locks: WeakValueDictionary[tuple[int, str], anyio.Lock] = WeakValueDictionary()

    def _lock(self, user_id: int, name: str) -> anyio.Lock:
        return self._locks.setdefault((user_id, name), anyio.Lock(fast_acquire=True))

    async def of(self, user: User) -> list[Box]:
        return await self._db.select(Box, "user_id = ? AND NOT removing ORDER BY created_at", user.id)

    async def _look_up(self, user: User, reference: str) -> Box | None:
        column = "id" if is_box_id(reference) else "name"
        return await self._db.first(Box, f"user_id = ? AND {column} = ?", user.id, reference.lower())

    async def find(self, user: User, reference: str) -> Box:
        """By name or id. Another user's box is not found."""
        if box := await self._look_up(user, reference):
            return box
        names = [box.name for box in await self.of(user)]
        raise NotFoundError(f"there is no box {reference!r}", suggest(reference, names, "ps lists your boxes"))

    async def resolve(self, user: User, login: Login) -> tuple[Box, bool]:
        """The box that a login leads to, and whether it exists. Nothing is made."""
        recipe = self._catalog.recipe(login.image) if login.image else None
        box = await (self.find if is_box_id(login.name) else self._look_up)(user, login.name)
        if box is None:
            return self._draft(user, login, recipe or self._catalog.recipe(DEFAULT_IMAGE)), False
        asked = {"workspace": login.workspace, "image": recipe and recipe.name, "size": login.size}
        for what, value in asked.items():
            if value and value != getattr(box, what):
                raise RefusedError(
                    f"{box.name} already exists, with the {what} {getattr(box, what)} rather than {value}",
                    f"log in as plain {box.name}, choose another name, or remove it: ssh cli@HOST rm {box.name}",
                )
        return box, True

    def _draft(self, user: User, login: Login, recipe: Recipe) -> Box:
        return Box(
            id=new_box_id(),
            user_id=user.id,
            name=login.name,
            workspace=login.workspace or DEFAULT_WORKSPACE,
            image=recipe.name,
            build=self._catalog.require(recipe).build,
            size=login.size or DEFAULT_SIZE,
            driver=self._settings.driver,
            egress=self._settings.egress,
        )

    async def enter(self, user: User, login: Login, say: Callable[[str], None]) -> tuple[Box, Link]:
        """The login's box, made and started if need be. A client that leaves meanwhile leaves nothing half done."""
        name = (await self.find(user, login.name)).name if is_box_id(login.name) else login.name

        async def enter() -> tuple[Box, Link]:
            box, exists = await self.resolve(user, login)
            if box.removing:
                await self._remove(box)
                box, exists = await self.resolve(user, login)
            if not exists:
                await self._db.insert(box)
                log.info("making a box", box=box.id, name=box.name, user=user.name, image=box.image)
                say(f"making {box.name} ({box.image}, {box.size}, workspace {box.workspace})")
            elif box.state is State.OFF:
                say(f"starting {box.name} from its disk" + (f" ({box.off_reason})" if box.off_reason else ""))
            try:
                return box, await self._machines.start(box)
            except HopdError:
                if await self._db.first(Box, "id = ? AND NOT booted", box.id):
                    await self._remove(box)
                raise

        return await self._exclusively(user.id, name, enter)

    async def remove(self, box: Box) -> None:
        await self._exclusively(box.user_id, box.name, partial(self._remove, box))

    async def _exclusively(self, user_id: int, name: str, work: Callable[[], Awaitable[T]]) -> T:
        async def locked() -> T:
            async with self._lock(user_id, name):
                return await work()

        return await self._background.finish(locked)

    async def _remove(self, box: Box) -> None:
        await self._db.update(Box, "id = ?", box.id, removing=True)
        await self._machines.destroy(box)
        await self.before_removal(box)
        for folder in (self._layout.box(box.id), self._layout.runs(box.id)):
            if folder.exists():
                await anyio.to_thread.run_sync(shutil.rmtree, folder)
        await self._db.delete(Box, "id = ?", box.id)
        log.info("removed a box", box=box.id, name=box.name)

    async def recover(self) -> None:
        """Adopts the machines that an earlier daemon left, and finishes what it had begun."""
        for box in await self._db.select(Box, "state != ? OR removing OR NOT booted", State.OFF):
            await self._machines.adopt(box)
            if box.removing or not box.booted:
                await self._remove(box)

    async def shut_down(self) -> None:
        async def stop(box: Box) -> None:
            await self._machines.stop(box, "the daemon was stopped", gently=True)

        async with anyio.create_task_group() as group:
            for box in self._machines.running():
                group.start_soon(stop, box)
