"""Making boxes: by logging in, by `new`, or from a saved copy. A box that fails to be made leaves nothing."""

from dataclasses import dataclass, replace
from typing import Any

import structlog

from hopd.core.errors import HopdError, NameTakenError, RefusedError, UnavailableError
from hopd.fleet.accounts.child_limits import check_spawn
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.quotas import Quotas
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.names import DEFAULT_IMAGE, DEFAULT_SIZE, DEFAULT_WORKSPACE, Login, is_box_id, new_box_id
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.activity import Activities
from hopd.fleet.boxes.homes import HomeInstaller
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.lookup import find_box
from hopd.fleet.boxes.options import BoxOptions
from hopd.fleet.boxes.pool import Pool
from hopd.fleet.boxes.ports import Ports, check_ports
from hopd.fleet.machines.capacity import Capacity
from hopd.fleet.machines.deadlines import Step
from hopd.fleet.machines.exec import capture
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.write_out import write_out
from hopd.settings import Settings
from hopd.store.layout import Layout
from hopd.store.queries import Store
from hopd.store.records import BUILDER, Box, Snapshot

log = structlog.get_logger()

INHERITED = {"workspace", "image", "build", "size", "driver", "egress", "env"}
"""The fields that a copy takes from its original."""
_PIP = ["python3", "-m", "pip", "install", "--user", "--quiet", "--no-input", "--retries=2", "--"]


def _in_workspace(who: Principal, login: Login) -> Login:
    """Returns the login with the workspace that the caller's scope is limited to, if any. Refuses any other."""
    required = who.scope.workspace
    if required and login.workspace not in (None, required):
        raise RefusedError(f"boxes can be made only in the workspace {required}", "leave out the workspace")
    return replace(login, workspace=required or login.workspace)


def _with_labels(who: Principal, labels: dict[str, str]) -> dict[str, str]:
    """Returns the labels together with those that the caller's scope puts on every box. Refuses a clash."""
    for key, value in who.scope.labels.items():
        if labels.get(key, value) != value:
            raise RefusedError(f"each box made here has the label {key}={value}", "use another key")
    return {**labels, **who.scope.labels}


@dataclass
class BoxCreator:
    _settings: Settings
    _store: Store
    _layout: Layout
    _images: ImageIndex
    _machines: Machines
    _capacity: Capacity
    _quotas: Quotas
    _lifecycle: BoxLifecycle
    _pool: Pool
    _ports: Ports
    _homes: HomeInstaller
    _secrets: SecretStore
    _activity: Activities
    _locks: Locks
    _clock: Clock

    async def resolve(self, who: Principal, login: Login) -> tuple[Box, bool]:
        """Returns the box that a login leads to, and whether it exists. Nothing is made."""
        if not is_box_id(login.name) and not await self._store.boxes.by_name_or_id(who.user_id, login.name):
            return await self.draft(who, BoxOptions(login), None), False
        box = await find_box(self._store, who, login.name)
        hint = f"log in as plain {box.name}, choose another name, or remove it: ssh cli@HOST rm {box.name}"
        self._check_agrees(login, box, f"{box.name} already exists, with", hint)
        return box, True

    def _check_agrees(self, login: Login, existing: Box | Snapshot, subject: str, hint: str) -> None:
        """Raises if the login names a workspace, image or size that the existing box or snapshot does not have."""
        image = None
        if login.image is not None and login.image != existing.image:
            # The login may name the same image by an alias.
            image = self._images.name_of(existing.user_id, login.image, existing.workspace)
        for field, wanted in {"workspace": login.workspace, "image": image, "size": login.size}.items():
            actual = getattr(existing, field)
            if wanted and wanted != actual:
                raise RefusedError(f"{subject} the {field} {actual} rather than {wanted}", hint)

    async def draft(self, who: Principal, options: BoxOptions, source: Snapshot | Box | None) -> Box:
        """Returns the record that the box would have, without storing it."""
        login = _in_workspace(who, options.login)
        scope = who.scope
        if source:
            # A copy stays in its original's workspace, since saved memory can hold that workspace's secrets.
            self._check_agrees(login, source, f"{source.name} has", "leave that option out")
            fields = source.model_dump(include=INHERITED)
        else:
            fields = await self._fields_from_image(who, login)
        if scope.workspace and login.name == BUILDER:
            raise RefusedError(f"the name {BUILDER} is kept for the box that makes images", "choose another")
        if scope.parent_id and options.spawn:
            raise RefusedError("a box's own boxes cannot have boxes", "leave out --spawn")
        fields |= {
            "egress": str(options.egress or fields["egress"]),
            "env": fields["env"] | options.env,
            "name": login.name,
            "labels": _with_labels(who, options.labels),
            "created_at": self._clock(),
            "spawn": check_spawn(options.spawn),
            "parent_id": scope.parent_id,
            "tokens": list(who.tokens),
            "sandbox": options.sandbox,
        }
        return Box(id=new_box_id(), user_id=who.user_id, **fields)

    async def _fields_from_image(self, who: Principal, login: Login) -> dict[str, Any]:
        """Returns the INHERITED fields for a box that is not a copy."""
        image = self._images.choose(who.user_id, login.image or DEFAULT_IMAGE, who.scope.workspace)
        if image.workspace and login.workspace not in (None, image.workspace):
            hint = "its disk may hold that workspace's secrets, so make the box there"
            raise RefusedError(f"the image {image.name} was saved in the workspace {image.workspace}", hint)
        egress = self._settings.egress
        if who.scope.parent_id:
            egress = await self._store.boxes.egress(who.scope.parent_id) or "none"
        return {
            "workspace": login.workspace or image.workspace or DEFAULT_WORKSPACE,
            "image": image.name,
            "build": image.build,
            "size": login.size or DEFAULT_SIZE,
            "driver": self._settings.driver,
            "egress": egress,
            "env": {},
        }

    async def find_or_create(self, who: Principal, login: Login, progress: Progress) -> Box:
        name = login.name
        if is_box_id(login.name):  # A box's lock goes by its name.
            existing = await find_box(self._store, who, login.name)
            name = existing.name

        async def find_or_create() -> Box:
            box, exists = await self.resolve(who, login)
            if box.removing:
                await self._lifecycle.remove_locked(box)
                box, exists = await self.resolve(who, login)
            return box if exists else await self._make(who, box, BoxOptions(login), None, progress)

        return await self._locks.run_locked((who.user_id, name), find_or_create)

    async def check_free(self, who: Principal, name: str) -> None:
        if await self._store.boxes.by_name_or_id(who.user_id, name):
            raise NameTakenError(f"there is already a box {name}", f"choose another name, or remove it: rm {name}")

    async def create(
        self, who: Principal, options: BoxOptions, progress: Progress, source: Snapshot | None = None
    ) -> Box:
        """Makes a box, from a snapshot if one is given. The caller keeps `source` from being removed meanwhile."""

        async def create() -> Box:
            await self.check_free(who, options.login.name)
            draft = await self.draft(who, options, source)
            return await self._make(who, draft, options, source, progress)

        return await self._locks.run_locked((who.user_id, options.login.name), create)

    async def _make(
        self, who: Principal, box: Box, options: BoxOptions, source: Snapshot | None, progress: Progress
    ) -> Box:
        """Starts the drafted box, sets it up, and marks it ready. The caller holds the lock of its name."""
        check_ports(list(options.ports))
        await self._capacity.check_disk(box.user_id)
        await self._quotas.check_new(box)
        await self._quotas.check_disk(box.user_id)
        if options.on_name_held:
            await options.on_name_held()
        log.info("making a box", name=box.name, user=box.user_id, image=box.image)
        loss = "; it has the disk, but not the processes" if source and not self._machines.keeps_memory else ""
        progress(f"making {box.name} ({box.image}, {box.size}, workspace {box.workspace}){loss}")
        if source:
            box = await self._pool.start_from(self._layout.snapshot(source.id), box, progress)
        else:
            box = await self._pool.provide(box)
        try:
            with self._activity[box.id].during("client"):
                if not source:
                    await self._homes.install(box)
                if options.pip:
                    progress(f"installing {' '.join(options.pip)}")
                    with self._machines.deadlines.limit(Step.PACKAGES):
                        await self._install(box, options.pip)
                        await write_out(self._machines.of(box))
            for port in options.ports:
                url = await self._ports.expose(who, box, port)
                progress(f"port {port} is at {url}")
            async with self._store.transaction():
                await options.lifetime.apply(self._store, box, self._clock())
                made = await self._store.boxes.mark_ready(box.id)
            if made is None:
                raise UnavailableError(f"{box.name} was removed while it was being made", "make it again")
        except Exception:
            await self._lifecycle.remove_locked(box)
            raise
        return made

    async def _install(self, box: Box, packages: tuple[str, ...]) -> None:
        pip = await capture(self._machines, box, [*_PIP, *packages], self._secrets.environment(box), repeatable=True)
        if pip.status != 0:
            raise HopdError(
                f"pip failed, so {box.name} was not made",
                "check the packages' names, and that the box's egress admits their index",
                detail=pip.errors,
            )
