"""Reads a box's conversation and its task's steps: from the box while its agent works, and else from the saves."""

from contextlib import suppress
from dataclasses import dataclass

import anyio

from box_guest.agents import load_adapter
from box_guest.protocol.step_records import StepRecord
from hopd.api.steering import SessionFile, ToolCallView
from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError, RefusedError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.errands.phases import Facts
from hopd.fleet.machines.running_machine import BoxDownError
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.runs.workdir import Workdirs
from hopd.fleet.saves.history import History
from hopd.fleet.saves.home_tars import session_in
from hopd.fleet.saves.moved_conversations import steering_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.save_format import CONVERSATION
from hopd.fleet.saves.seeds import Seeds
from hopd.fleet.saves.timeline import Step, patch_after, steps_of
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.task_records import Delegation, Phase

_FILES_LISTED = 100


@dataclass(frozen=True)
class Timeline:
    """A task's conversation, and the work after each of its tool calls."""

    conversation: str | None
    path: str
    session: bytes
    steps: list[Step]
    records: list[StepRecord]

    def records_up_to(self, box: Box, number: int) -> list[StepRecord]:
        if number > len(self.steps):
            hint = f"it has steps 0 to {len(self.steps)}; steps {box.name} lists them"
            raise NotFoundError(f"{box.name} has no step {number}", hint, field="step")
        if number == 0:
            return []
        step = self.steps[number - 1]
        if step.files is None:
            problem = f"the work of {box.name} was not recorded after step {number}"
            raise RefusedError(problem, f"steps {box.name} shows which ones were", field="step")
        return self.records[: step.records]


def _unsaved_run(delegation: Delegation, history: History) -> Run | None:
    """Returns the task's run, if that has begun and has not been saved yet."""
    is_unsaved = delegation.errand.phase in (Phase.RUNNING, Phase.SAVING) and not history.save_of(delegation.attempt)
    return history.work_of(delegation.attempt) if is_unsaved else None


@dataclass
class Steps(Operations):
    _store: Store
    _lifecycle: BoxLifecycle
    _workdirs: Workdirs
    _saves: SaveFiles
    _seeds: Seeds
    _secrets: SecretStore

    async def _read(self, box: Box) -> tuple[Delegation, History]:
        async with self._store.transaction(write=False):
            delegation = await self._store.delegations.of(box.id)
            if delegation is None:
                raise NotFoundError(f"{box.name} has no delegated task", "hand one out with delegate")
            return delegation, await History.read(self._store, box)

    @operation(Action.READ)
    async def timeline(self, who: Principal, box: Box) -> Timeline:
        delegation, history = await self._read(box)
        if delegation.task.agent == SHELL:
            raise RefusedError(f"the task of {box.name} is a command, which has no steps", f"see diff {box.name}")
        steering = steering_of(delegation.task.agent, "cut the conversation, or tell the steps,")
        if Facts(delegation.task, delegation.attempt, delegation.errand).works_in_a_shared_folder:
            problem = f"{box.name} works in /wrk, where others write too, so its steps are neither recorded nor undone"
            raise RefusedError(problem, f"log {box.name} shows its tool calls")
        attempt = history.last_that_began.number
        run = history.conversation_at(attempt)
        records = await self._seeds.records_behind(box, history, attempt)
        if run and (unsaved := _unsaved_run(delegation, history)):
            # A call is recorded before its result is in the conversation, so the conversation is read first.
            tar = await self._ask_the_box(box, run)
            records += await self._workdirs.steps(box, unsaved.id)
        else:
            tar = await self._saved_conversation(box, history, attempt)

        def join() -> Timeline:
            conversation = run.conversation if run else None
            path, session = (conversation and session_in(tar, conversation)) or ("", b"")
            return Timeline(conversation, path, session, steps_of(list(steering.calls_in(session)), records), records)

        return await anyio.to_thread.run_sync(join)

    async def _ask_the_box(self, box: Box, run: Run) -> bytes:
        await self._lifecycle.resume(box)
        return await self._workdirs.conversation(
            box, load_adapter(run.agent).conversation_files(run.conversation or "")
        )

    async def _saved_conversation(self, box: Box, history: History, attempt: int) -> bytes:
        save = next((save for save in history.saves_behind(attempt) if not save.has_failed), None)
        return bytes((await self._saves.read(box, save.attempt)).parts[CONVERSATION]) if save else b""

    @operation(Action.READ)
    async def listed(self, who: Principal, box: Box) -> list[ToolCallView]:
        def shown(text: str) -> str:
            return self._secrets.mask(box.user_id, text.encode(errors="replace").decode())[:500]

        return [
            ToolCallView(
                number=number,
                tool=shown(step.call.tool),
                subject=shown(step.call.subject),
                files=None if step.files is None else list(map(shown, step.files[:_FILES_LISTED])),
                file_count=len(step.files or ()),
            )
            for number, step in enumerate((await self.timeline(who, box)).steps, 1)
        ]

    @operation(Action.READ)
    async def diff_after(self, who: Principal, box: Box, step: int) -> bytes:
        return patch_after((await self.timeline(who, box)).records_up_to(box, step))

    @operation(Action.READ)
    async def diff_so_far(self, who: Principal, box: Box) -> bytes | None:
        """Returns the changes of a task that is in mid-run, or None if the box has no such task."""
        if await self._store.delegations.errand(box.id) is None or not _unsaved_run(*await self._read(box)):
            return None
        with suppress(BoxDownError):  # The task has ended meanwhile, and has a save.
            await self._lifecycle.resume(box)
            return await self.diff_now(who, box)
        return None

    @operation(Action.READ)
    async def diff_now(self, who: Principal, box: Box) -> bytes:
        """Returns the task's changes as they are in its machine, which has to be running."""
        await self._read(box)
        if box.state is State.ARCHIVED:
            raise NotFoundError(f"{box.name} has no machine now", f"diff {box.name} has its saved work")
        records = await self._workdirs.steps(box, None)
        if not records or records[-1].is_lost:
            raise RefusedError(f"the changes of {box.name} are too large to show in mid-run", f"wait {box.name}")
        return patch_after(records)

    @operation(Action.READ)
    async def commits_now(self, who: Principal, box: Box) -> list[dict[str, str]]:
        """Returns the task's commits as they are in its machine. Until the first save, their base is not known."""
        delegation, _ = await self._read(box)
        save = delegation.save
        if save is None or not (save.repository and save.base_commit):
            return []
        return await self._workdirs.commits_since(box, save.repository, save.base_commit)

    @operation(Action.READ)
    async def session_file(self, who: Principal, box: Box) -> SessionFile:
        """Returns the file of the box's latest conversation. A box that has a disk is woken, since it may have more."""
        has_a_disk = box.state not in (State.ARCHIVED, State.QUEUED)
        has_a_disk = has_a_disk and not await self._store.delegations.is_rebuilding(box.id)
        run = await self._store.runs.latest_of_any_conversation(box.id, only_the_tasks=not has_a_disk)
        if run is None or run.conversation is None:
            raise NotFoundError(f"{box.name} has no conversation", "an agent's run begins one")
        if has_a_disk:
            tar = await self._ask_the_box(box, run)
        else:
            tar = await self._saved_conversation(box, await History.read(self._store, box), run.attempt or 1)
        found = await anyio.to_thread.run_sync(session_in, tar, run.conversation)
        if found is None:
            problem = f"{run.agent} has left no file of its own for that conversation"
            raise NotFoundError(problem, f"log {box.name} shows what was said")
        _, session = found
        whole_lines = session[: session.rfind(b"\n") + 1]  # The agent may be writing the last line now.
        return SessionFile(conversation=run.conversation, content=whole_lines.decode(errors="replace"))
