"""Takes up a task with --plan: its owner approves the plan, declines it, or asks for another."""

from dataclasses import dataclass

import anyio

from box_guest.agents import load_adapter
from hopd.api.vocabulary import AttemptKind, Status
from hopd.core.errors import RefusedError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.base.progress import Progress
from hopd.fleet.errands.prompts import APPROVED
from hopd.fleet.saves.history import History
from hopd.fleet.saves.home_tars import session_in
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import CONVERSATION
from hopd.fleet.saves.seeds import SeedFiles
from hopd.fleet.saves.timeline import as_if_nothing_changed
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.reopening import NewBeginning, Reopening
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.task_records import Save, Seed

_DISCARDED = "You are now in a new machine. What you changed while you planned has been thrown away."


def _wrote_nothing(save: Save | None) -> bool:
    return bool(save and save.changed_nothing and not (save.files or save.commits or save.leftovers or save.stragglers))


@dataclass
class Plans:
    _store: Store
    _reopening: Reopening
    _saves: SaveFiles

    async def follow_up(
        self, who: Principal, box: Box, text: str | None, changes: Changes, fork: str | None, progress: Progress
    ) -> None:
        """Follows up any task. For one that has so far only planned, the text is the answer to its plan."""
        history = await History.read(self._store, box)
        last = history.last_that_began
        planner = history.conversation_at(last.number)
        if not (planner and history.attempts[(planner.attempt or 1) - 1].is_planning):
            return await self._reopening.follow_up(who, box, text, changes, fork, progress)
        word = (text or "").strip().lower().rstrip(".!")
        if word in ("no", "n") and planner.outcome is Status.DONE:
            return await self._reopening.end(box)
        is_yes = word in ("yes", "y") and planner.outcome is Status.DONE
        was_approved_before = not history.latest.is_planning  # That attempt was stopped, or failed, before its run.
        if not (is_yes or was_approved_before):
            return await self._reopening.follow_up(who, box, text, changes, fork, progress)
        prompt = APPROVED if is_yes or not text else f"{APPROVED}\n\n{text}"
        save = history.save_of(history.attempts[(planner.attempt or 1) - 1])
        if _wrote_nothing(save):
            return await self._reopening.follow_up(who, box, prompt, changes, fork, progress, is_planning=False)
        seed = Seed(conversation=planner.conversation, notice=_DISCARDED)
        files = await self._only_the_conversation(box, planner, save)
        beginning = NewBeginning(AttemptKind.FOLLOW_UP, prompt, seed, files, is_planning=False)
        return await self._reopening.begin_anew(who, box, beginning, changes, fork, progress)

    async def _only_the_conversation(self, box: Box, planner: Run, save: Save | None) -> SeedFiles:
        if save is None or save.has_failed:
            hint = f"retry {box.name} plans again"
            raise RefusedError(f"{box.name} changed files while it planned, and could not be saved", hint)
        tar = bytes((await self._saves.read(box, save.attempt)).parts[CONVERSATION])
        steering = load_adapter(planner.agent).steering

        def seed_files() -> SeedFiles:
            found = session_in(tar, planner.conversation or "")
            return SeedFiles(
                tar, as_if_nothing_changed(list(steering.calls_in(found[1])) if steering and found else [])
            )

        return await anyio.to_thread.run_sync(seed_files)
