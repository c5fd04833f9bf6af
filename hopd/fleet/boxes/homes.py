"""The files that a user has laid over the home folder of each new box: skills, MCP servers, dotfiles."""

import io
import tarfile
from dataclasses import dataclass

import anyio

from hopd.core.errors import HopdError, NotFoundError, RefusedError
from hopd.fleet.accounts.home_archive import read_home_archive
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.names import check_name
from hopd.fleet.machines.deadlines import Step
from hopd.fleet.machines.exec import capture
from hopd.fleet.machines.manager import Machines
from hopd.fleet.machines.write_out import write_out
from hopd.store.queries import Store
from hopd.store.records import Box, Home
from hopd.store.sealing import Sealer, home_place

MAX_HOMES = 20
_GIT_SETTINGS = (".config/git/config", ".gitconfig")


@dataclass
class HomeInstaller:
    _store: Store
    _machines: Machines
    _secrets: SecretStore
    _sealer: Sealer

    async def install(self, box: Box) -> None:
        """The account's files, and over them the workspace's. Safe to repeat."""
        for workspace in ("", box.workspace):
            if sealed := await self._store.homes.content(box.user_id, workspace):
                packed = self._sealer.open(sealed, home_place(box.user_id, workspace))
                argv = ["box-guest", "home"]
                with self._machines.deadlines.limit(Step.HOME_FILES):
                    done = await capture(self._machines, box, argv, stdin=packed, repeatable=True)
                    if done.status == 0:
                        await write_out(self._machines.of(box))
                if done.status != 0:
                    # The cause goes in the message, which is all that a failed task keeps. tar gives it first.
                    cause = self._secrets.mask(box.user_id, done.errors).partition("\n")[0][:300]
                    raise HopdError(
                        f"the files of home set could not be put in {box.name}: {cause or 'it did not say why'}",
                        "mend that and try again, or home set others",
                    )

    async def git_settings(self, box: Box) -> bytes:
        """The content of git's own files among them, in the order in which git would read them."""
        files: dict[str, bytes] = {}
        for home in sorted(await self._store.homes.of(box.user_id), key=lambda home: home.workspace):
            names = [name for name in _GIT_SETTINGS if name in home.files and home.workspace in ("", box.workspace)]
            if names and (sealed := await self._store.homes.content(box.user_id, home.workspace)):
                packed = self._sealer.open(sealed, home_place(box.user_id, home.workspace))
                files |= await anyio.to_thread.run_sync(_read_files, packed, names)
        return b"\n".join(files[name] for name in _GIT_SETTINGS if name in files)


def _read_files(packed: bytes, names: list[str]) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        files = {it.name: archive.extractfile(it) for it in archive if it.name in names and it.isfile()}
        return {name: file.read() for name, file in files.items() if file}


@dataclass
class Homes(Operations):
    _store: Store
    _secrets: SecretStore
    _sealer: Sealer
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, workspace: str | None, tar: bytes) -> Home:
        """Replaces what was set before. It is sealed, since dotfiles and MCP servers often hold tokens."""
        workspace = _workspace_name(workspace)
        archive = await anyio.to_thread.run_sync(read_home_archive, tar, self._secrets.agent_credentials(who.user_id))
        home = Home(
            user_id=who.user_id, workspace=workspace, files=archive.files, size=archive.size, updated_at=self._clock()
        )
        async with self._store.transaction():
            if sum(it.workspace != workspace for it in await self._store.homes.of(who.user_id)) >= MAX_HOMES:
                raise RefusedError(f"a user may have {MAX_HOMES} homes", "remove one with home rm")
            await self._store.homes.put(home, self._sealer.seal(archive.packed, home_place(who.user_id, workspace)))
        return home

    @operation(Action.ACCOUNT)
    async def all(self, who: Principal) -> list[Home]:
        return await self._store.homes.of(who.user_id)

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, workspace: str | None) -> None:
        if not await self._store.homes.delete(who.user_id, _workspace_name(workspace)):
            owner = f"the workspace {workspace}" if workspace else "the account"
            raise NotFoundError(f"{owner} has no home files", "home ls lists them, and -w names a workspace")


def _workspace_name(workspace: str | None) -> str:
    return "" if workspace is None else check_name(workspace, "workspace")
