"""Saves an attempt's work, and looks afterwards for what the save has missed."""

from dataclasses import dataclass

import anyio

from box_guest.agents import load_adapter
from hopd.core.errors import HopdError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.errands.errand import ErrandUnderWay
from hopd.fleet.errands.phases import what_to_review
from hopd.fleet.errands.prompts import commit_subject
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.check_files import files_behind_the_check
from hopd.fleet.saves.patch_files import files_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import PATCH, WholeSave, from_home
from hopd.store.queries import Store
from hopd.store.task_records import AttemptKind, Leftover, LeftoverKind, Output, Save

_FILES_LISTED, _LEFTOVERS_LISTED = 1000, 10


@dataclass
class Saving:
    _store: Store
    _workdirs: Workdirs
    _files: SaveFiles
    _secrets: SecretStore
    _clock: Clock

    async def save(self, errand: ErrandUnderWay) -> None:
        """Raises HopdError if the work is not saved. The caller then calls `record_failure`."""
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
            summary = await self._summary(errand, errand.attempt.number, whole)
            async with self._store.transaction():
                await self._record(errand, summary)

    async def _save_changes_by_hand(self, errand: ErrandUnderWay) -> None:
        """Before a push from a kept box. If someone has changed the work there, that becomes an attempt of its own."""
        box, parent = errand.box, errand.attempt.number
        whole = await self._take(errand)
        if self._files.has(box, parent) and whole.adds_nothing_to(await self._files.read(box, parent)):
            await errand.update(unsaved=(await self._summary(errand, parent, whole)).leftovers)
            return
        attempt = errand.history.next_attempt(AttemptKind.BY_HAND, parent, self._clock(), prompt="")
        await self._write(errand, attempt.number, whole)
        summary = await self._summary(errand, attempt.number, whole)
        async with self._store.transaction():
            await errand.update(attempt=attempt.number)
            await self._store.delegations.add(attempt)
            await self._record(errand, summary)

    async def _take(self, errand: ErrandUnderWay) -> WholeSave:
        await errand.resume()
        talked = errand.history.conversation_at(errand.attempt.number)
        patterns = load_adapter(talked.agent).conversation_files(talked.conversation or "") if talked else []
        subject = commit_subject(errand.facts, errand.history)
        return await self._workdirs.save(errand.box, errand.attempt.options.cwd, errand.task.branch, subject, patterns)

    async def _write(self, errand: ErrandUnderWay, attempt: int, whole: WholeSave) -> None:
        earlier = max((save.attempt for save in errand.history.saves if not save.has_failed), default=None)
        await self._files.write(errand.box, attempt, whole, earlier)

    async def _record(self, errand: ErrandUnderWay, save: Save) -> None:
        await errand.update(unsaved=save.leftovers)
        await self._store.delegations.add(save)

    async def record_failure(self, errand: ErrandUnderWay, error: HopdError) -> None:
        """Call it in a transaction."""
        leftovers = [Leftover(text=error.message, kind=LeftoverKind.EVERYTHING)]
        if errand.facts.save:  # That is an earlier errand's, and pushing it would leave out what has changed since.
            await errand.update(unsaved=leftovers, failure=error.message)
        else:
            failed = Save(box_id=errand.box.id, attempt=errand.attempt.number, saved_at=None, leftovers=leftovers)
            await self._record(errand, failed)

    async def _summary(self, errand: ErrandUnderWay, attempt: int, whole: WholeSave) -> Save:
        box, description, check = errand.box, whole.description, errand.attempt.check_command
        paths = [file.path for file in await anyio.to_thread.run_sync(files_of, bytes(whole.parts[PATCH]))]
        check_files = await anyio.to_thread.run_sync(files_behind_the_check, check, paths) if check else []

        def shown(text: str, most: int) -> str:
            return self._secrets.mask(box.user_id, text)[:most]

        branch = description.main_branch
        commits = branch.commits if branch else []
        others = [it for it in description.branches if it is not branch]
        return Save(
            box_id=box.id,
            attempt=attempt,
            saved_at=self._clock(),
            files=[{"path": shown(it.path, 500), "change": it.change[:10]} for it in description.files[:_FILES_LISTED]],
            outputs=[Output(path=shown(it.path, 500), size=it.size) for it in description.outputs[:_FILES_LISTED]],
            commits=[
                {"id": it.id, "author": shown(it.author, 100), "subject": shown(it.subject, 300)} for it in commits
            ],
            repository=description.folder_of(branch) if branch else None,
            base_commit=branch.merge_base or branch.base if branch else None,
            head_commit=branch.tip if branch else None,
            has_origin=bool(branch.origin) if branch else None,
            # The patch has nothing of a submodule that is not checked out.
            file_count=len(paths) or int(branch is not None and branch.changes_the_tree),
            check_files=[shown(path, 500) for path in check_files[:_FILES_LISTED]],
            left_out=[shown(path, 500) for path in description.left_out[:_LEFTOVERS_LISTED]],
            other_repositories=[shown(from_home(description.folder_of(it)), 500) for it in others[:_LEFTOVERS_LISTED]],
            may_have_a_hook=branch is not None and branch.had_a_hook is not False,
            stragglers=description.stragglers,
            leftovers=[
                Leftover(text=shown(it.text, 300), kind=it.kind) for it in description.leftovers[:_LEFTOVERS_LISTED]
            ],
        )

    async def review(self, errand: ErrandUnderWay) -> None:
        """Notes what the check built, and keeps the box for what anyone else has written since the save."""
        facts = errand.facts
        if facts.save is None or facts.save.has_failed:  # There is nothing to compare with, and the box is kept.
            return
        if not any(wanted := what_to_review(facts)):
            return
        await errand.resume()
        found = await self._workdirs.review(
            errand.box,
            errand.attempt.options.cwd,
            inside=wanted.inside,
            by_the_check=facts.knows_what_the_check_built,
            outside=wanted.outside,
        )
        if found.inside and facts.has_stragglers:
            await keep_for(errand, f"its run left a process behind, and {found.inside} changed after the save")
        if found.outside:
            await keep_for(errand, f"it was used during its run, and {found.outside} changed outside its folder")


async def keep_for(errand: ErrandUnderWay, reason: str) -> None:
    """Records that the box's disk may hold work which no save does."""
    if (leftover := Leftover(text=reason)) not in errand.record.unsaved:
        await errand.update(unsaved=[*errand.record.unsaved, leftover])
