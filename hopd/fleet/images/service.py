"""Pulling, building, saving and removing users' images. A box does the work, and sends the result as a tar."""

import codecs
import json
import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from box_guest.agents.manifests import AGENTS, DEFAULT_AGENT
from box_guest.protocol.requests import RunCommand
from box_guest.protocol.streams import LinkLostError, Stream, StreamClosedError
from box_guest.protocol.wire import Kind
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import TOOLS, tools_recipe
from hopd.core.concurrency import task_group
from hopd.core.errors import HopdError, NotFoundError, RefusedError, UsageError, suggest
from hopd.drivers import Capabilities
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import DEFAULT_IMAGE, Login, check_name
from hopd.fleet.base.progress import Progress
from hopd.fleet.base.repo_urls import check_ref, folder_for, host_of, without_login
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.image_index import ImageIndex
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.images.image_files import ImageFiles, too_large
from hopd.fleet.machines.manager import Machines
from hopd.link.results import Failure, reported_failure
from hopd.store.queries import Store
from hopd.store.records import BUILDER, Box, UserImage

MAX_IMAGES = 100
MAX_SOURCES = 4 << 30
_LONGEST_LINE = 16384
_REFERENCE = re.compile(r"((https?|docker)://)?[A-Za-z0-9\[][\w.:/@\[\]+-]{0,500}", re.ASCII)

Reader = Callable[[], Awaitable[bytes]]
"""Returns the next piece of some input, or no bytes at its end."""


async def no_input() -> bytes:
    return b""


@dataclass(frozen=True)
class NewImage:
    name: str
    agent: str | None = None
    shared: bool = False


@dataclass
class Images(Operations):
    _store: Store
    _catalog: Catalog
    _index: ImageIndex
    _files: ImageFiles
    _driver: Capabilities
    _machines: Machines
    _lifecycle: BoxLifecycle
    _creator: BoxCreator
    _secrets: SecretStore
    _clock: Clock

    @operation(Action.READ)
    def all(self, who: Principal) -> list[dict[str, Any]]:
        return self._index.describe(who.user_id, who.scope.workspace)

    @operation(Action.ACCOUNT, Action.CREATE, Action.EXECUTE)
    async def pull(self, who: Principal, new: NewImage, reference: str, progress: Progress) -> dict[str, Any]:
        if not _REFERENCE.fullmatch(reference):
            raise UsageError("that is not an image's reference", "write it as python:3.13, or ghcr.io/me/app:1")
        draft = self._draft(who, new, f"pulled from {reference}")
        builder = await self._builder(who, progress)
        return await self._make(draft, builder, "pull", {"reference": reference}, progress)

    @operation(Action.ACCOUNT, Action.CREATE, Action.EXECUTE)
    async def build(
        self,
        who: Principal,
        new: NewImage,
        file: str | None,
        repo: str | None,
        ref: str | None,
        tar: Reader,
        progress: Progress,
    ) -> dict[str, Any]:
        """Builds an image from the repository if one is named, and otherwise from the tar."""
        check_ref(ref, has_a_repository=bool(repo))
        if repo and without_login(repo) != repo:
            raise UsageError(
                "a login in --repo could be copied into the image", "use secret set --host HOST --git-only"
            )
        if file is not None and not (0 < len(file) < 1000 and file.isprintable()):
            raise UsageError("--file is a path in the project", "write it as docker/Dockerfile.dev")
        project = folder_for(repo) if repo else new.name.lower()
        draft = self._draft(who, new, f"built from {repo or file or 'a tar'}")
        box = await self._builder(who, progress)
        clone: list[str] | str | None = repo
        if repo:
            token_name = self._secrets.git_token_name(box, host_of(repo))
            clone = [repo, ref or "", token_name or ""]
        request = {"project": project, "file": file, "clone": clone}
        return await self._make(draft, box, "build", request, progress, no_input if repo else tar)

    @operation(Action.ACCOUNT, Action.EXECUTE)
    async def save(self, who: Principal, box: Box, new: NewImage, progress: Progress) -> dict[str, Any]:
        """Saves a box's disk as an image. A disk can hold its workspace's secrets, so the image stays there."""
        draft = self._draft(who, new, f"saved from {box.name}").model_copy(update={"workspace": box.workspace})
        return await self._make(draft, box, "save", {}, progress)

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, name: str, *, may_be_shared: bool = True) -> None:
        """Removes an image's record. Its files stay for as long as a box or a snapshot is made of them."""
        image = self._index.visible_to(who.user_id).get(name.lower())
        if image is None:
            if self._catalog.find(name.lower()):
                raise RefusedError(
                    f"{name} is the operator's image", "you can remove only images made by image pull, build or save"
                )
            hint = suggest(name, self._index.visible_to(who.user_id), "images lists them")
            raise NotFoundError(f"there is no image {name[:60]!r}", hint)
        if image.shared and not may_be_shared:
            raise RefusedError(f"{image.name} is every user's image", "an admin can remove it with image rm")
        if image.shared:
            who.require(Action.ADMINISTER)
        await self._store.images.delete(image)
        await self._files.remove_unneeded()

    def _draft(self, who: Principal, new: NewImage, origin: str) -> UserImage:
        """Returns the new image's record, with no id yet. Makes every check that is possible before the work."""
        if new.shared:
            who.require(Action.ADMINISTER)
        name = check_name(new.name, "image")
        if self._catalog.find(name) or name == TOOLS:
            raise RefusedError(f"{name} is the operator's image", "choose another name")
        agent = new.agent or DEFAULT_AGENT
        if agent not in AGENTS:
            raise UsageError(f"there is no agent {agent[:60]!r}", suggest(agent, AGENTS, f"use {' or '.join(AGENTS)}"))
        if not self._driver.mounts_tools:
            raise RefusedError("this daemon's driver cannot run users' images", "use the built-in ones")
        other_images = [image for image in self._index.records if image.user_id == who.user_id and image.name != name]
        if len(other_images) >= MAX_IMAGES:
            raise RefusedError(f"a user may have {MAX_IMAGES} images", "remove one with image rm")
        self._catalog.require(tools_recipe())
        origin = self._secrets.mask(who.user_id, origin)[:300]
        return UserImage(id="", user_id=who.user_id, name=name, shared=new.shared, agent=agent, origin=origin)

    async def _builder(self, who: Principal, progress: Progress) -> Box:
        """Returns the user's box for making images, which holds the cache of layers. It is made on first use.

        It is an ordinary box, so the user's egress policy, secrets and quota apply.
        """
        return await self._creator.find_or_create(who, Login(BUILDER, None, DEFAULT_IMAGE), progress)

    async def _make(
        self,
        draft: UserImage,
        box: Box,
        action: str,
        request: dict[str, Any],
        progress: Progress,
        stdin: Reader = no_input,
    ) -> dict[str, Any]:
        """Runs `box-guest image ACTION` in the box, stores the tar that it sends, and describes the new image."""
        room = await self._files.room_for(draft.user_id)
        logins = json.dumps(self._secrets.placeholders_by_host(box))
        env = self._secrets.environment(box) | {"HOPBOX_LOGINS": logins}
        argv = ["box-guest", "image", action, json.dumps(request | {"limit": room})]
        async with self._files.new_folder(draft.user_id) as folder:
            async with self._lifecycle.visit(box, progress) as link:
                machine = self._machines.of(box)
                try:
                    with await link.open(RunCommand(op="command", argv=argv, env=env)) as stream:
                        try:
                            await self._receive(box, stream, stdin, folder / "root.tar", room, progress)
                        finally:
                            stream.note({"signal": "INT"})
                except LinkLostError:
                    raise await machine.explain_loss() from None
            progress("unpacking the image")
            size = await self._files.finish(folder, room)
            image = draft.model_copy(update={"id": folder.name, "size": size, "created_at": self._clock()})
            async with self._store.transaction():
                for existing in await self._store.images.all():
                    if _replaces(image, existing):
                        await self._store.images.delete(existing)
                await self._store.images.add(image)
        return self._index.describe_one(image)

    async def _receive(self, box: Box, stream: Stream, stdin: Reader, tar: Path, room: int, progress: Progress) -> None:
        """Writes the command's output to `tar`, and shows its standard error as progress. Raises if it fails."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        unfinished_line = ""
        failure = Failure(message=f"the work failed in {box.name}", hint="")
        mask = partial(self._secrets.mask, box.user_id)
        async with task_group() as group, await anyio.open_file(tar, "wb") as file:
            group.start_soon(_send, stdin, stream)
            while True:
                kind, data = await stream.read_any()
                if not data:
                    break
                if kind is not Kind.ERRORS:
                    if file.wrapped.tell() + len(data) > room:
                        raise too_large(room)
                    await file.write(data)
                    continue
                text = unfinished_line[-_LONGEST_LINE:] + decoder.decode(data)
                *lines, unfinished_line = re.split("[\r\n]", text)
                for line in lines:
                    if reported := reported_failure(line):
                        failure = reported
                    elif line.strip():
                        progress(mask(line)[:_LONGEST_LINE])
                await anyio.lowlevel.checkpoint()
            ending = await stream.result()
            group.cancel_scope.cancel()
        if ending.get("exit") != 0:
            error_class = UsageError if ending.get("exit") == 2 else HopdError
            raise error_class(mask(failure.message), mask(failure.hint) or f"if it fails again, try rm {BUILDER}")


def _replaces(new: UserImage, existing: UserImage) -> bool:
    """Returns whether both have the same name, either among the shared images or among one user's own."""
    if existing.name != new.name or existing.shared != new.shared:
        return False
    return existing.shared or existing.user_id == new.user_id


async def _send(stdin: Reader, stream: Stream) -> None:
    size = 0
    with suppress(StreamClosedError):
        while data := await stdin():
            size += len(data)
            if size > MAX_SOURCES:
                raise UsageError("the tar is over 4 GiB", "send only what the build needs, as git archive does")
            await stream.write(data)
        stream.write_eof()
