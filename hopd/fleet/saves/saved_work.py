"""Gives an owner what the attempts at a task have made: their patches, branches and outputs. No machine is needed."""

import stat
from contextlib import suppress
from dataclasses import dataclass

import anyio

from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError, UnavailableError, suggest
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.saves.history import find_attempt
from hopd.fleet.saves.joined_packs import JoinedPack
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import HOME, IGNORED_PATCH, PATCH, SavedBranch, SavedOutput, from_home
from hopd.store.queries import Store
from hopd.store.records import Box


@dataclass(frozen=True)
class SavedRepository:
    """What the attempts at a task have saved of one repository."""

    place: str
    """The repository's absolute path in the box."""
    own_ref: str
    """The ref of the task's branch."""
    branches: dict[int, SavedBranch]
    """The branch that each attempt saved, by the attempt's number, oldest first."""

    @property
    def latest(self) -> SavedBranch:
        return self.branches[max(self.branches)]

    @property
    def object_format(self) -> str:
        return "sha1" if len(self.latest.tip) == 40 else "sha256"

    @property
    def attempts_refs(self) -> dict[str, str]:
        """The refs through which earlier attempts can be fetched.

        There is one for each attempt's result, and one for each of its other branches and tags that the latest attempt
        does not have.
        """
        refs = {}
        for attempt, branch in self.branches.items():
            refs[f"refs/attempts/{attempt}"] = branch.tip
            for name, oid in branch.refs.items():
                if name != self.own_ref and self.latest.refs.get(name) != oid:
                    refs[f"refs/earlier/{attempt}/{name.removeprefix('refs/')}"] = oid
        return refs


@dataclass
class SavedWork(Operations):
    _store: Store
    _files: SaveFiles

    @operation(Action.READ)
    async def has_no_machine_to_ask(self, who: Principal, box: Box) -> bool:
        """Returns whether the saves are all that there is of the box's work. A half-built machine has none of it."""
        return box.state in (State.ARCHIVED, State.QUEUED) or await self._store.delegations.is_rebuilding(box.id)

    async def _attempts_with_a_save(self, box: Box) -> list[int]:
        saves = await self._store.delegations.saves(box.id)
        return [save.attempt for save in saves if not save.has_failed and self._files.has(box, save.attempt)]

    async def _choose(self, box: Box, attempt: int | None, what: str) -> int:
        """Returns the attempt whose save is to be read: the one that was asked for, or else the one saved last.

        If that save failed, raises NotFoundError, so that an earlier save never passes for it. `what` is the message's
        word for the thing that was wanted.
        """
        saves = await self._store.delegations.saves(box.id)
        if attempt is not None:
            await find_attempt(self._store, box, attempt)
        save = next((save for save in reversed(saves) if attempt in (None, save.attempt)), None)
        if save and not save.has_failed:
            return save.attempt
        whose = box.name if attempt is None else f"attempt {attempt} of {box.name}"
        hint = f"one is saved when a delegated run ends; see show {box.name}"
        if others := await self._attempts_with_a_save(box):
            hint = f"--attempt {others[-1]} has one; see show {box.name}"
        raise NotFoundError(f"{whose} has no saved {what}", hint)

    @operation(Action.READ)
    async def diff(self, who: Principal, box: Box, attempt: int | None = None) -> tuple[bytes, bytes]:
        """Returns the patch of the files that git would not ignore, and the patch of those that it would."""
        chosen = await self._choose(box, attempt, "diff")
        save = await self._files.read(box, chosen)
        return bytes(save.parts[PATCH]), bytes(save.parts[IGNORED_PATCH])

    @operation(Action.READ)
    async def outputs(self, who: Principal, box: Box) -> dict[str, tuple[SavedOutput, int]]:
        """Returns every output that any attempt saved, by its path from the home, with the last attempt that has it."""
        outputs: dict[str, tuple[SavedOutput, int]] = {}
        for attempt in await self._attempts_with_a_save(box):
            description = await self._files.describe(box, attempt)
            outputs |= {output.path: (output, attempt) for output in description.outputs}
        return outputs

    @operation(Action.READ)
    async def contents_of_outputs(self, who: Principal, box: Box, attempt: int) -> dict[str, memoryview]:
        """Returns each output's content by its path from the home. The content of a link is its target."""
        save = await self._files.read(box, attempt)
        return {path: content for path, (_, content) in save.outputs().items()}

    @operation(Action.READ)
    async def output(self, who: Principal, box: Box, path: str, attempt: int | None) -> bytes:
        """Returns one output's content, from that attempt, or else from the latest attempt that has it."""
        name = path.removeprefix(f"{HOME}/").removeprefix("~/").removeprefix("./")
        latest = await self.outputs(who, box)
        if name not in latest:
            on_the_disk = "" if box.state is State.ARCHIVED else ", and scp reads any file of its disk"
            hint = suggest(name, latest, f"show {box.name} lists its outputs{on_the_disk}")
            raise NotFoundError(f"{box.name} has no output {path[:200]!r}", hint)
        _, latest_attempt = latest[name]
        chosen = latest_attempt if attempt is None else await self._choose(box, attempt, "outputs")
        outputs = (await self._files.read(box, chosen)).outputs()
        if name not in outputs:
            hint = f"attempt {latest_attempt} has it"
            raise NotFoundError(f"attempt {attempt} of {box.name} has no output {path[:200]!r}", hint)
        output, content = outputs[name]
        if stat.S_ISLNK(output.mode):
            target = bytes(content[:200]).decode(errors="replace")
            raise NotFoundError(f"{name[:200]!r} is a link to {target!r}", "name the file itself")
        return bytes(content)

    @operation(Action.READ)
    async def repository(self, who: Principal, box: Box, folder: str) -> SavedRepository:
        """Returns what the attempts have saved of the repository in `folder`, which is as git sends it.

        Raises NotFoundError if no attempt has saved a branch there.
        """
        delegation = await self._store.delegations.of(box.id)
        branches = {}
        description = None
        place = ""
        for attempt in await self._attempts_with_a_save(box):
            description = await self._files.describe(box, attempt)
            if branch := description.branch_in(folder):
                branches[attempt] = branch
                place = description.folder_of(branch)
        if delegation and branches:
            return SavedRepository(place, f"refs/heads/{delegation.task.branch}", branches)
        if description is None:
            raise NotFoundError(f"{box.name} has no saved work", f"show {box.name} says why")
        if description.has_only_a_patch:
            raise NotFoundError(f"{box.name} was archived with only a patch", f"use diff {box.name}")
        others = ", ".join(from_home(description.folder_of(branch)) for branch in description.branches[:10])
        hint = f"it has one for {others}" if others else f"its work is in no repository; use diff {box.name}"
        raise NotFoundError(f"{box.name} has no saved branch for {folder[:200]!r}", hint)

    @operation(Action.READ)
    async def pack(
        self, who: Principal, box: Box, repository: SavedRepository, wanted: set[str]
    ) -> tuple[bytes, set[str]]:
        """Returns a pack that has the objects of the `wanted` commits, and the commits that this pack builds on."""
        joined = JoinedPack(repository.object_format)
        needs: set[str] = set()
        missing = set(wanted)
        for attempt, branch in reversed(repository.branches.items()):
            in_this_save = missing & {branch.tip, *branch.refs.values()}
            if in_this_save:
                save = await self._files.read(box, attempt)
                await anyio.to_thread.run_sync(joined.add, *save.pack_of(branch))
                needs.update(branch.needs)
                missing = {oid for oid in missing - in_this_save if not joined.has(oid)}
        return await anyio.to_thread.run_sync(joined.finish), needs

    @operation(Action.READ)
    async def note_fetch(self, who: Principal, box: Box, commit: str) -> None:
        """Records that the owner has fetched the task's work, if `commit` is the tip of its latest save."""
        with suppress(UnavailableError):  # A full disk must not keep anyone from their work.
            delegation = await self._store.delegations.of(box.id)
            if delegation and delegation.save and delegation.save.head_commit == commit:
                await self._store.delegations.mark_fetched(box.id, commit)
                await self._store.delegations.mark_its_branches_fetched(delegation.errand, delegation.save.attempt)
