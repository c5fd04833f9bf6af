"""Boxes as E2B's API has them: with a timeout that kills or pauses them, and a user and variables of their own.

A sandbox's id is its box's name. Other boxes cannot be reached through this API, since connecting starts that timeout.
"""

import hashlib
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial

import anyio
from pydantic import BaseModel, Field, ValidationError

from box_guest.protocol import PLACEHOLDER
from box_guest.protocol.requests import CallEnvd, LinkToBox
from box_guest.protocol.streams import LinkLostError, Message, ProtocolError, Stream
from hopd.api.vocabulary import State
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UnavailableError
from hopd.egress.dialects import BOX_ENV
from hopd.egress.policy import Policy
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.sandbox_keys import KeyKind, SandboxKeys
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.locks import Locks
from hopd.fleet.base.names import SANDBOX_NAME, Login
from hopd.fleet.base.progress import ignore_progress
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.egress_policy import EgressPolicies
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.lookup import visible_snapshots
from hopd.fleet.boxes.options import BoxOptions, Lifetime, valid_labels
from hopd.fleet.boxes.snapshots import Snapshots
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.write_out import write_out
from hopd.link.results import checked
from hopd.store.queries import Store
from hopd.store.records import Box, Sandbox, Snapshot

_DEFAULT_SIZE = "small"
_GUEST_TIMEOUT = 60
_SOONEST = 0.001
"""The shortest deadline, in seconds. `Lifetime` would take 0 to mean that none was given."""


class NotRunningError(NotFoundError):
    """The sandbox is paused, and does not resume by itself."""


class Sample(BaseModel, allow_inf_nan=False):
    """One measurement of a sandbox's use of CPU, memory and disk."""

    at: float = Field(gt=0, lt=1e10)
    cores: float
    memory: int
    cache: int
    disk: int
    disk_total: int


@dataclass(frozen=True)
class SandboxRequest:
    sandbox: Sandbox
    env: dict[str, str]
    size: str | None = None
    egress: Policy | None = None
    key: str | None = None
    """An idempotency key: a second request with the same key gets the same sandbox."""


def details(box: Box) -> Sandbox:
    """Returns the E2B settings of a box, which must be a sandbox."""
    assert box.sandbox
    return box.sandbox


def is_paused(box: Box) -> bool:
    """Returns whether the sandbox is paused. One that a stopping daemon suspended is not: it is about to be woken."""
    return box.state in (State.SUSPENDED, State.OFF) and not box.wake


def _name(seed: str | None = None) -> str:
    """Returns a name for a sandbox: a random one, or the same one each time for the same seed."""
    digits = hashlib.sha256(seed.encode()).hexdigest() if seed else secrets.token_hex(16)
    return "e2b" + digits[:18]


def _lifetime(sandbox: Sandbox) -> Lifetime:
    """Returns the box's deadlines for the sandbox's timeout.

    Until then the box is never suspended for being idle, since its programs expect their timers to run.
    """
    timeout = max(sandbox.timeout, _SOONEST)
    if sandbox.auto_pause:
        return Lifetime(ttl=timeout, delete_after=timeout + (sandbox.retention or math.inf), always_on=True)
    return Lifetime(delete_after=timeout, always_on=True)


@dataclass
class Sandboxes(Operations):
    _store: Store
    _machines: Machines
    _lifecycle: BoxLifecycle
    _creator: BoxCreator
    _snapshots: Snapshots
    _images: ImageIndex
    _egress: EgressPolicies
    _keys: SandboxKeys
    _secrets: SecretStore
    _locks: Locks
    _clock: Clock
    _default_egress: str

    @operation(Action.FIND)
    async def find(self, who: Principal, name: str) -> Box:
        box = await self._store.sandboxes.named(name) if SANDBOX_NAME.fullmatch(name) else None
        if box is None or not who.reaches(box):
            raise NotFoundError(f"the sandbox {name[:60]!r} was not found", "it was killed, or has reached its timeout")
        return box

    @operation(Action.READ)
    async def all(self, who: Principal) -> list[Box]:
        """Returns the caller's sandboxes, oldest first."""
        return await self._store.sandboxes.matching(who.boxes)

    @operation(Action.EXECUTE)
    async def keys(self, who: Principal, box: Box) -> dict[KeyKind, str]:
        return await self._keys.issue(who, box)

    @operation(Action.READ)
    async def template(self, who: Principal, name: str) -> Snapshot | None:
        """Returns the snapshot that an E2B template's name stands for, or None if it stands for an image.

        An image comes before a snapshot of the same name. Raises NotFoundError if there is neither.
        """
        snapshots = await visible_snapshots(self._store, who)
        try:
            self._images.name_of(who.user_id, name, who.scope.workspace)
        except NotFoundError as error:
            if name not in snapshots:
                hint = f"{error.hint.rstrip('?')}; a template is an image or a snapshot, and image build makes one"
                raise NotFoundError(f"template {name[:60]!r} not found", hint) from None
            return snapshots[name]
        return None

    def _with_new_timeout(self, sandbox: Sandbox) -> Sandbox:
        """Returns the sandbox with its timeout counted from now."""
        update = {"ends_at": self._clock() + sandbox.timeout, "resumes_from_disk": not sandbox.auto_pause_memory}
        return sandbox.model_copy(update=update)

    def _options(self, name: str, sandbox: Sandbox) -> BoxOptions:
        sandbox = self._with_new_timeout(sandbox)
        labels = valid_labels(sandbox.metadata)
        return BoxOptions(Login(name), labels=labels, lifetime=_lifetime(sandbox), sandbox=sandbox)

    @operation(Action.CREATE, Action.EXECUTE)
    async def create(self, who: Principal, request: SandboxRequest) -> Box:
        seed = f"{who.user_id} {who.scope.own_key(request.key)}" if request.key else None
        name = _name(seed)
        template = request.sandbox.template
        options = replace(self._options(name, request.sandbox), egress=request.egress)

        async def make() -> Box:
            if await self.template(who, template):
                copy = replace(options, login=Login(name, size=request.size))
                return await self._snapshots.create_box(who, template, copy, ignore_progress)
            login = Login(name, image=template, size=request.size or _DEFAULT_SIZE)
            return await self._creator.create(who, replace(options, login=login), ignore_progress)

        async def create() -> Box:
            if request.key and await self._store.sandboxes.named(name):
                box = await self.find(who, name)
                await self._set_up(box, request.env)  # A daemon may have died between making the box and this step.
                return box
            box = await make()
            try:
                await self._set_up(box, request.env)
            except HopdError:
                await self._lifecycle.remove(box)
                raise
            return box

        return await self._locks.run_locked(("sandbox", name), create)

    async def _set_up(self, box: Box, env: dict[str, str]) -> None:
        """Has the box's supervisor set it up as a sandbox with these variables."""

        async def call() -> Message:
            async with self._lifecycle.visit(box) as link:
                with suppress(LinkLostError), anyio.move_on_after(_GUEST_TIMEOUT):
                    return await link.call(CallEnvd(op="envd", method="set up", env=env))
            raise UnavailableError(f"{box.name} did not answer", "try again")

        if "error" in await call():  # The memory of a snapshot may hold a supervisor from before this call existed.
            await self._lifecycle.with_lock(box, self._lifecycle.restart_locked)
            checked(await call(), "be set up as a sandbox")

    @operation(Action.CREATE, Action.EXECUTE)
    async def fork(self, who: Principal, box: Box, count: int, timeout: float) -> list[Box]:
        if is_paused(box):
            raise RefusedError(f"{box.name} is paused", "connect to it first")
        sandbox = details(box).model_copy(update={"timeout": timeout})
        options = replace(self._options(box.name, sandbox), labels=box.labels)
        names = [_name() for _ in range(count)]
        return await self._snapshots.fork(who, box.id, names, ignore_progress, options)

    @operation(Action.SNAPSHOT)
    async def snapshot(self, who: Principal, box: Box, name: str | None) -> Snapshot:
        """Saves a snapshot. As in E2B, it replaces a sandbox's snapshot of that name, but never an ordinary box's."""
        name = name or f"snapshot-{secrets.token_hex(6)}"
        earlier = None
        with suppress(NotFoundError):
            earlier = await self.template(who, name)
            if earlier is None:
                raise RefusedError(f"{name} is an image", "choose another name")
        replacing = earlier if earlier and SANDBOX_NAME.fullmatch(earlier.box) else None
        saved = await self._snapshots.save(who, box, name, ignore_progress, replacing)
        if is_paused(box):
            await self._lifecycle.suspend(box, "on request")
        return saved

    async def _change(self, box: Box, lifetime: Lifetime | None = None, **changes: object) -> Box:
        """Stores changes to the sandbox's settings and deadlines. With no lifetime, its timeout starts anew."""
        async with self._store.transaction():
            current = await self._store.boxes.get(box.id)
            if current is None:
                raise NotFoundError(f"the sandbox {box.name} was not found", "it has just been killed")
            sandbox = details(current).model_copy(update=changes)
            if lifetime is None:
                sandbox = self._with_new_timeout(sandbox)
                lifetime = _lifetime(sandbox)
            await lifetime.apply(self._store, box, self._clock())
            return await self._store.boxes.set_sandbox(box.id, sandbox) or box

    @operation(Action.MANAGE)
    async def set_timeout(self, who: Principal, box: Box, timeout: float) -> None:
        if is_paused(box):
            raise NotRunningError(f"{box.name} is paused", "connect to it first")
        await self._change(box, timeout=timeout)

    @operation(Action.MANAGE)
    async def set_retention(self, who: Principal, box: Box, seconds: int | None) -> None:
        """Sets how long the sandbox is kept once it is paused. None keeps it for ever."""
        sandbox = details(box)
        time_left = max(sandbox.ends_at + (seconds or math.inf) - self._clock(), _SOONEST)
        delete_after = time_left if is_paused(box) or sandbox.auto_pause else None
        await self._change(box, Lifetime(delete_after=delete_after), retention=seconds)

    @operation(Action.MANAGE)
    async def set_network(self, who: Principal, box: Box, policy: Policy | None, rules: Message) -> None:
        async with self._store.transaction():
            await self._egress.set(who, box, policy or Policy.parse(self._default_egress))
            await self._change(box, Lifetime(), network=rules)

    @operation(Action.MANAGE)
    async def pause(self, who: Principal, box: Box, *, keep_memory: bool) -> bool:
        """Pauses the sandbox, and returns False if it was paused already.

        Its timeout is cleared first, so that no crash leaves it to be killed.
        """

        async def pause(box: Box) -> bool:
            if is_paused(box):
                return False
            lifetime = Lifetime(ttl=math.inf, delete_after=details(box).retention or math.inf)
            await self._change(box, lifetime, ends_at=self._clock(), resumes_from_disk=not keep_memory)
            await self._lifecycle.suspend_locked(box, "on request")
            return True

        return await self._lifecycle.with_lock(box, pause)

    @operation(Action.MANAGE, Action.EXECUTE)
    async def resume(self, who: Principal, box: Box, timeout: float, *, from_disk: bool = False) -> Box:
        """Resumes a paused sandbox with a new timeout. A running sandbox's timeout is only ever made longer."""
        return await self._lifecycle.with_lock(box, partial(self._resume_locked, timeout=timeout, from_disk=from_disk))

    async def _resume_locked(self, box: Box, timeout: float, from_disk: bool = False) -> Box:
        if not is_paused(box):
            deadline = box.suspend_at or box.delete_at
            lasts_long_enough = box.always_on and (deadline is None or deadline >= self._clock() + timeout)
            return box if lasts_long_enough else await self._change(box, timeout=timeout)
        if from_disk or details(box).resumes_from_disk:
            await self._lifecycle.restart_locked(box)
        else:
            await self._lifecycle.start_locked(box)
        return await self._change(box, timeout=timeout)

    @operation(Action.EXECUTE)
    async def ensure_running(self, who: Principal, box: Box) -> None:
        """Resumes a paused sandbox if it may resume by itself, and otherwise raises NotRunningError."""
        if not is_paused(box):
            return
        sandbox = details(box)
        if not sandbox.auto_resume or sandbox.resumes_from_disk:
            raise NotRunningError(f"a running sandbox {box.name} was not found", "it is paused; connect resumes it")
        timeout = max(sandbox.timeout, _GUEST_TIMEOUT)
        await self._lifecycle.with_lock(box, partial(self._resume_locked, timeout=timeout))

    @operation(Action.EXECUTE)
    @asynccontextmanager
    async def call(
        self, who: Principal, box: Box, method: str, user: str, timeout: float | None = None
    ) -> AsyncIterator[Stream]:
        """Opens a call to the sandbox's envd."""
        await self.ensure_running(who, box)
        await self._store.boxes.count_against(box.id, who.tokens)
        # With the gateway's variables, a program that brings its own key would spend the owner's money instead.
        box_env = self._secrets.environment(box)
        env = {name: value for name, value in box_env.items() if name not in BOX_ENV and value != PLACEHOLDER}
        request = CallEnvd(op="envd", method=method, user=user, timeout=timeout, env=env)
        async with self._lifecycle.visit(box) as link:
            with await link.open(request) as stream:
                yield stream

    @operation(Action.EXECUTE)
    async def write_out(self, who: Principal, box: Box) -> None:
        """Flushes the sandbox's files to the host's disk. Call this before acknowledging an upload."""
        await write_out(self._machines.of(box))

    @operation(Action.READ)
    async def metrics(self, who: Principal, box: Box) -> list[Sample]:
        """Returns the sandbox's samples of its own load. A paused sandbox has none, since looking wakes nothing."""
        running = self._machines.running.get(box.id)
        link: LinkToBox | None = running.link if running else None
        with suppress(LinkLostError, ProtocolError, ValidationError, KeyError, TypeError):
            with anyio.move_on_after(_GUEST_TIMEOUT):
                if link:
                    with await link.open(CallEnvd(op="envd", method="metrics")) as stream:
                        reply = await stream.receive(1 << 18) or {}
                        return [Sample.model_validate(sample) for sample in reply["samples"]]
        return []
