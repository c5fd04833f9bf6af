"""Saves an attempt's work, and looks afterwards for what the save has missed."""

from contextlib import suppress
from dataclasses import dataclass

import anyio

from box_guest.agents import load_adapter
from hopd.api.receipts import Output
from hopd.api.vocabulary import AttemptKind
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.phases import what_to_inspect
from hopd.fleet.errands.prompts import commit_subject
from hopd.fleet.runs.workdir import WorkdirError, Workdirs
from hopd.fleet.saves.check_files import files_behind_the_check
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import PATCH, WholeSave, from_home
from hopd.fleet.saves.seeds import Seeds
from hopd.store.queries import Store
from hopd.store.task_records import Leftover, LeftoverKind, Save

_FILES_LISTED = 1000
_LEFTOVERS_LISTED = 10


@dataclass
class Saving:
    _store: Store
    _workdirs: Workdirs
    _files: SaveFiles
    _seeds: Seeds
    _secrets: SecretStore
    _clock: Clock

    async def save(self, errand: ErrandUnderWay) -> None:
        """Saves the attempt's work. Raises HopdError if it cannot, and the caller then calls `record_failure`."""
        facts = errand.facts
        if facts.work is None:
            return
        if errand.record.only_pushes:
            # What has changed in a shared folder since the task's own save is other people's work.
            if not facts.works_in_a_shared_folder:
                await self._save_changes_by_hand(errand)
        elif facts.save is None:
            whole = await self._take(errand)
            await self._write(errand, errand.attempt.number, whole)
            if whole.description.has_steps:
                with suppress(WorkdirError):  # The work is saved all the same, and `steps` says what was not recorded.
                    records = await self._workdirs.steps(errand.box, facts.work.id)
                    await self._seeds.write_steps(errand.box, errand.attempt.number, records)
            summary = await self._summary(errand, errand.attempt.number, whole)
            async with self._store.transaction():
                await self._record(errand, summary)

    async def _save_changes_by_hand(self, errand: ErrandUnderWay) -> None:
        """Saves a kept box before a later push. If someone has changed the work, that becomes an attempt of its own."""
        box = errand.box
        parent = errand.attempt.number
        whole = await self._take(errand)
        if self._files.has(box, parent):
            earlier = await self._files.read(box, parent)
            if whole.adds_nothing_to(earlier):
                summary = await self._summary(errand, parent, whole)
                await errand.update(unsaved=summary.leftovers)
                return
        attempt = errand.history.next_attempt(AttemptKind.BY_HAND, parent, self._clock(), prompt="")
        await self._write(errand, attempt.number, whole)
        summary = await self._summary(errand, attempt.number, whole)
        async with self._store.transaction():
            await errand.update(attempt=attempt.number)
            await self._store.delegations.add(attempt)
            await self._record(errand, summary)

    async def _take(self, errand: ErrandUnderWay) -> WholeSave:
        """Has the box make a save of its work and of the agent's conversation."""
        await errand.resume()
        agents_run = errand.history.conversation_at(errand.attempt.number)
        patterns = []
        if agents_run:
            patterns = load_adapter(agents_run.agent).conversation_files(agents_run.conversation or "")
        subject = commit_subject(errand.facts, errand.history)
        return await self._workdirs.save(errand.box, errand.attempt.options.cwd, errand.task.branch, subject, patterns)

    async def _write(self, errand: ErrandUnderWay, attempt: int, whole: WholeSave) -> None:
        earlier = max((save.attempt for save in errand.history.saves if not save.has_failed), default=None)
        await self._files.write(errand.box, attempt, whole, earlier)

    async def _record(self, errand: ErrandUnderWay, save: Save) -> None:
        await errand.update(unsaved=save.leftovers)
        await self._store.delegations.add(save)

    async def record_failure(self, errand: ErrandUnderWay, error: HopdError) -> None:
        """Records that the work could not be saved, so that the box keeps its disk. Call it in a transaction."""
        leftovers = [Leftover(text=error.message, kind=LeftoverKind.EVERYTHING)]
        if errand.facts.save:
            # That save is an earlier errand's, and pushing it would leave out what has changed since.
            await errand.update(unsaved=leftovers, failure=error.message)
        else:
            failed = Save(box_id=errand.box.id, attempt=errand.attempt.number, saved_at=None, leftovers=leftovers)
            await self._record(errand, failed)

    async def _summary(self, errand: ErrandUnderWay, attempt: int, whole: WholeSave) -> Save:
        """Returns the record of a save: what is shown of it, with its secrets masked and its lists cut short."""
        box = errand.box
        description = whole.description
        check = errand.attempt.check_command
        patched_files = await anyio.to_thread.run_sync(files_of, bytes(whole.parts[PATCH]))
        paths = [file.path for file in patched_files]
        check_files = await anyio.to_thread.run_sync(files_behind_the_check, check, paths) if check else []

        def shown(text: str, most: int) -> str:
            return self._secrets.mask(box.user_id, text)[:most]

        branch = description.main_branch
        commits = branch.commits if branch else []
        other_folders = [description.folder_of(other) for other in description.branches if other is not branch]
        file_count = len(paths)
        if not paths and branch and branch.changes_the_tree:
            file_count = 1  # The patch has nothing of a submodule that is not checked out.
        return Save(
            box_id=box.id,
            attempt=attempt,
            saved_at=self._clock(),
            files=[
                {"path": shown(file.path, 500), "change": file.change[:10]}
                for file in description.files[:_FILES_LISTED]
            ],
            outputs=[
                Output(path=shown(output.path, 500), size=output.size) for output in description.outputs[:_FILES_LISTED]
            ],
            commits=[
                {"id": commit.id, "author": shown(commit.author, 100), "subject": shown(commit.subject, 300)}
                for commit in commits
            ],
            repository=description.folder_of(branch) if branch else None,
            base_commit=(branch.merge_base or branch.base) if branch else None,
            head_commit=branch.tip if branch else None,
            has_origin=bool(branch.origin) if branch else None,
            file_count=file_count,
            check_files=[shown(path, 500) for path in check_files[:_FILES_LISTED]],
            left_out=[shown(path, 500) for path in description.left_out[:_LEFTOVERS_LISTED]],
            other_repositories=[shown(from_home(folder), 500) for folder in other_folders[:_LEFTOVERS_LISTED]],
            may_have_a_hook=branch is not None and branch.had_a_hook is not False,
            pushed_by_the_run=branch.pushed_by_the_run if branch else [],
            stragglers=description.stragglers,
            leftovers=[
                Leftover(text=shown(leftover.text, 300), kind=leftover.kind)
                for leftover in description.leftovers[:_LEFTOVERS_LISTED]
            ],
        )

    async def inspect(self, errand: ErrandUnderWay) -> None:
        """Notes what the check built, and keeps the box for what anyone else has written since the save."""
        facts = errand.facts
        if facts.save is None or facts.save.has_failed:  # There is nothing to compare with, and the box is kept.
            return
        wanted = what_to_inspect(facts)
        if not (wanted.inside or wanted.outside):
            return
        await errand.resume()
        changed = await self._workdirs.inspect(
            errand.box,
            errand.attempt.options.cwd,
            inside=wanted.inside,
            by_the_check=facts.knows_what_the_check_built,
            outside=wanted.outside,
        )
        if changed.inside and facts.has_stragglers:
            await keep_for(errand, f"the run left a process behind, and {changed.inside} changed after the save")
        if changed.outside:
            reason = f"someone used the box during the run, and {changed.outside} changed outside the working folder"
            await keep_for(errand, reason)


async def keep_for(errand: ErrandUnderWay, reason: str) -> None:
    """Records that the box's disk may hold work which no save does."""
    leftover = Leftover(text=reason)
    if leftover not in errand.record.unsaved:
        await errand.update(unsaved=[*errand.record.unsaved, leftover])
