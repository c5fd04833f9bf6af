"""Making boxes: by logging in, by `new`, or from a saved copy. A box that fails to be made leaves nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import structlog

from box_guest.streams import Link
from hopd.errors import HopdError, RefusedError, UnavailableError
from hopd.fleet.boxes import Boxes
from hopd.fleet.changes import SCHEDULE
from hopd.fleet.commands import capture
from hopd.fleet.machines import Say
from hopd.fleet.names import DEFAULT_IMAGE, DEFAULT_SIZE, DEFAULT_WORKSPACE, Login, is_box_id, new_box_id
from hopd.fleet.orders import Order
from hopd.fleet.ports import Ports, check_ports
from hopd.fleet.supply import Supply
from hopd.store.records import Box, Snapshot, User

log = structlog.get_logger()

INHERITED = {"workspace", "image", "build", "size", "driver", "egress", "env"}
"""What a copy takes from its original."""
_PIP = ["python3", "-m", "pip", "install", "--user", "--quiet", "--no-input", "--retries=2", "--"]


@dataclass
class Making:
    boxes: Boxes
    supply: Supply
    ports: Ports
    environment: Callable[[Box], dict[str, str]]

    def __post_init__(self) -> None:
        self._machines = self.boxes.machines
        self._catalog = self._machines.catalog

    async def resolve(self, user: User, login: Login) -> tuple[Box, bool]:
        """The box that a login leads to, and whether it exists. Nothing is made."""
        box = await (self.boxes.find if is_box_id(login.name) else self.boxes.look_up)(user, login.name)
        if box is None:
            return self.draft(user, Order(login), None), False
        hint = f"log in as plain {box.name}, choose another name, or remove it: ssh cli@HOST rm {box.name}"
        self._check_agrees(login, box, f"{box.name} already exists, with", hint)
        return box, True

    def _check_agrees(self, login: Login, fixed: Box | Snapshot, subject: str, hint: str) -> None:
        image = login.image and self._catalog.recipe(login.image).name
        for what, value in {"workspace": login.workspace, "image": image, "size": login.size}.items():
            if value and value != getattr(fixed, what):
                raise RefusedError(f"{subject} the {what} {getattr(fixed, what)} rather than {value}", hint)

    def draft(self, user: User, order: Order, source: Snapshot | Box | None) -> Box:
        login, settings = order.login, self._machines.settings
        if source:
            # Saved memory can hold the workspace's secrets, so a copy stays there.
            self._check_agrees(login, source, f"{source.name} has", "leave that option out")
            fields = source.model_dump(include=INHERITED)
        else:
            image = self._catalog.require(self._catalog.recipe(login.image or DEFAULT_IMAGE))
            fields = {"workspace": login.workspace or DEFAULT_WORKSPACE, "size": login.size or DEFAULT_SIZE, "env": {}}
            fields |= {"image": image.name, "build": image.build, "driver": settings.driver, "egress": settings.egress}
        fields |= {"egress": str(order.egress or fields["egress"]), "env": fields["env"] | order.env}
        return Box(id=new_box_id(), user_id=user.id, name=login.name, labels=order.labels, **fields)

    async def enter(self, user: User, login: Login, say: Say) -> tuple[Box, Link]:
        """The login's box, made, woken or booted if need be."""
        name = (await self.boxes.find(user, login.name)).name if is_box_id(login.name) else login.name

        async def enter() -> tuple[Box, Link]:
            box, exists = await self.resolve(user, login)
            if box.removing:
                await self.boxes.remove_held(box)
                box, exists = await self.resolve(user, login)
            if not exists:
                box = await self._make(box, Order(login), None, say)
            return box, await self.boxes.run_held(box, say)

        return await self.boxes.locks.holding((user.id, name), enter)

    async def check_free(self, user: User, name: str) -> None:
        if await self.boxes.look_up(user, name):
            raise RefusedError(f"there is already a box {name}", f"choose another name, or remove it: rm {name}")

    async def create(self, user: User, order: Order, say: Say, source: Snapshot | None = None) -> Box:
        """The caller keeps `source` from being removed meanwhile."""

        async def create() -> Box:
            await self.check_free(user, order.login.name)
            return await self._make(self.draft(user, order, source), order, source, say)

        return await self.boxes.locks.holding((user.id, order.login.name), create)

    async def _make(self, box: Box, order: Order, source: Snapshot | None, say: Say) -> Box:
        check_ports(list(order.ports))
        self._machines.capacity.check_disk()
        await self._machines.quotas.check_new(box)
        await self._machines.quotas.check_disk(box.user_id)
        log.info("making a box", name=box.name, user=box.user_id, image=box.image)
        loss = "; it has the disk, but not the processes" if source and not self._machines.keeps_memory else ""
        say(f"making {box.name} ({box.image}, {box.size}, workspace {box.workspace}){loss}")
        saved = self.boxes.layout.snapshot(source.id) if source else None
        box = await (partial(self.supply.start_from, saved, say=say) if source else self.supply.provide)(box)
        try:
            with self.boxes.activity[box.id].during("client"):
                if order.pip:
                    say(f"installing {' '.join(order.pip)}")
                    await self._install(box, order.pip)
            for port in order.ports:
                say(f"port {port} is at {await self.ports.expose(box, port)}")
            fields = order.lifetime.as_fields()
            made = await self.boxes.database.update(Box, "id = ? AND NOT removing", box.id, ready=True, **fields)
            if not made:
                raise UnavailableError(f"{box.name} was removed while it was being made", "make it again")
        except Exception:
            await self.boxes.remove_held(box)
            raise
        if fields:
            self.boxes.changes.announce(SCHEDULE)
        return made[0]

    async def _install(self, box: Box, packages: tuple[str, ...]) -> None:
        pip = await capture(self._machines, box, [*_PIP, *packages], self.environment(box), repeatable=True)
        if pip.status != 0:
            raise HopdError(
                f"pip failed, so {box.name} was not made",
                "check the packages' names, and that the box's egress admits their index",
                detail=pip.errors,
            )
