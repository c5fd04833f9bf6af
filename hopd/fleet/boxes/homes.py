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
        """Puts the account's home files in the box, and then the workspace's over them. Safe to repeat."""
        for workspace in ("", box.workspace):
            if sealed := await self._store.homes.content(box.user_id, workspace):
                packed = self._sealer.open(sealed, home_place(box.user_id, workspace))
                await self._run_in(box, ["box-guest", "home"], packed)
        # This comes last, since a setting of the account's may name a key or a hook among the workspace's files.
        if await self._brings_git_settings(box):
            await self._run_in(box, ["box-guest", "home", "adapt-git"])

    async def _brings_git_settings(self, box: Box) -> bool:
        homes = [home for home in await self._store.homes.of(box.user_id) if home.workspace in ("", box.workspace)]
        return any(name in home.files for home in homes for name in _GIT_SETTINGS)

    async def _run_in(self, box: Box, argv: list[str], stdin: bytes = b"") -> None:
        with self._machines.deadlines.limit(Step.HOME_FILES):
            result = await capture(self._machines, box, argv, stdin=stdin, repeatable=True)
            if result.status == 0:
                await write_out(self._machines.of(box))
        if result.status != 0:
            # The cause goes in the message, which is all that a failed task keeps. tar gives it on its first line.
            first_line, _, _ = self._secrets.mask(box.user_id, result.errors).partition("\n")
            cause = first_line[:300] or "it did not say why"
            raise HopdError(
                f"the files of home set could not be put in {box.name}: {cause}",
                "mend that and try again, or upload other files with home set",
            )

    async def git_settings(self, box: Box) -> bytes:
        """Returns the git settings among the box's home files, joined in the order in which git would read them."""
        files: dict[str, bytes] = {}
        for home in sorted(await self._store.homes.of(box.user_id), key=lambda home: home.workspace):
            names = [name for name in _GIT_SETTINGS if name in home.files]
            if not names or home.workspace not in ("", box.workspace):
                continue
            if sealed := await self._store.homes.content(box.user_id, home.workspace):
                packed = self._sealer.open(sealed, home_place(box.user_id, home.workspace))
                files |= await anyio.to_thread.run_sync(_read_files, packed, names)
        return b"\n".join(files[name] for name in _GIT_SETTINGS if name in files)


def _read_files(packed: bytes, names: list[str]) -> dict[str, bytes]:
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        members = [member for member in archive if member.name in names and member.isfile()]
        files = {member.name: archive.extractfile(member) for member in members}
        return {name: file.read() for name, file in files.items() if file}


@dataclass
class Homes(Operations):
    _store: Store
    _secrets: SecretStore
    _sealer: Sealer
    _clock: Clock

    @operation(Action.ACCOUNT)
    async def set(self, who: Principal, workspace: str | None, tar: bytes) -> Home:
        """Stores the home files of a workspace, or of the whole account, in place of any that were set before.

        They are sealed, since dotfiles and MCP servers often hold tokens.
        """
        workspace = _workspace_name(workspace)
        archive = await anyio.to_thread.run_sync(read_home_archive, tar, self._secrets.agent_credentials(who.user_id))
        home = Home(
            user_id=who.user_id, workspace=workspace, files=archive.files, size=archive.size, updated_at=self._clock()
        )
        async with self._store.transaction():
            other_homes = [other for other in await self._store.homes.of(who.user_id) if other.workspace != workspace]
            if len(other_homes) >= MAX_HOMES:
                raise RefusedError(f"a user may have {MAX_HOMES} homes", "remove one with home rm")
            sealed = self._sealer.seal(archive.packed, home_place(who.user_id, workspace))
            await self._store.homes.put(home, sealed)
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
    """Returns the checked name of the workspace, or "" for the whole account."""
    return "" if workspace is None else check_name(workspace, "workspace")
