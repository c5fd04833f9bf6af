"""Takes a task back to just after one of its steps: as its next attempt, or as a new task. Both get a new machine."""

from dataclasses import dataclass, replace
from functools import partial

import anyio

from hopd.api.vocabulary import AttemptKind
from hopd.core.concurrency import Background
from hopd.core.errors import NotFoundError, RefusedError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.progress import Progress
from hopd.fleet.errands.prompts import APPROVED
from hopd.fleet.runs.launch import CONTINUE_PROMPT, Launcher
from hopd.fleet.runs.mail import Mail
from hopd.fleet.saves.history import History
from hopd.fleet.saves.home_tars import tar_of_one
from hopd.fleet.saves.moved_conversations import steering_of
from hopd.fleet.saves.save_files import SaveFiles
from hopd.fleet.saves.seeds import SeedFiles, Seeds
from hopd.fleet.steering.steps import Steps
from hopd.fleet.tasks.attempt_changes import Changes
from hopd.fleet.tasks.building_on import BuildingOn
from hopd.fleet.tasks.delegations import Accepted, Delegations
from hopd.fleet.tasks.reopening import NewBeginning, Reopening
from hopd.store.queries import Store
from hopd.store.records import Box
from hopd.store.task_records import Delegation, Phase, Seed

_AFTER_A_REWIND = (
    "You are now in a new machine. The files in your working folder and its HEAD are as they were after your last tool "
    "call. What you installed or started is gone, and so are the files that git ignores and those outside that folder."
)


@dataclass
class Rewinding(Operations):
    _store: Store
    _steps: Steps
    _saves: SaveFiles
    _seeds: Seeds
    _mail: Mail
    _launcher: Launcher
    _reopening: Reopening
    _delegations: Delegations
    _building_on: BuildingOn
    _typed: TypedText
    _background: Background

    @operation(Action.WORK, Action.CREATE)
    async def rewind(
        self, who: Principal, box: Box, step: int, text: str | None, new_name: str | None, progress: Progress
    ) -> Box:
        """Returns the box that goes on."""
        timeline = await self._steps.timeline(who, box)
        delegation = await self._store.delegations.of(box.id)
        if delegation is None or delegation.errand.phase is not Phase.FINISHED:
            raise RefusedError(f"{box.name} is still at work", f"stop {box.name} first, which saves its steps")
        if delegation.errand.combination:
            raise RefusedError(
                f"{box.name} combines other tasks, and cannot be rewound", f"retry {box.name} starts again"
            )
        self._launcher.check_can_run(box, delegation.agents_options or delegation.attempt.options)
        records = timeline.records_up_to(box, step)
        history = await History.read(self._store, box)
        save = next(
            (save for save in history.saves_behind(history.last_that_began.number) if not save.has_failed), None
        )
        if save is None:
            raise NotFoundError(f"{box.name} has no saved work to go back in", f"retry {box.name} runs its task again")
        whole = await self._saves.read(box, save.attempt)
        root_branch = next((branch for branch in whole.description.branches if branch.folder == ""), None)
        seed = Seed(step=step, base_commit=root_branch.base if root_branch else None)
        if step:
            seed = seed.model_copy(update={"conversation": timeline.conversation, "notice": _AFTER_A_REWIND})
            steering = steering_of(delegation.task.agent, "cut the conversation")
            calls = [earlier.call for earlier in timeline.steps[:step]]
            session = await anyio.to_thread.run_sync(steering.cut_after, timeline.session, calls)
            tar = tar_of_one(timeline.path, session)
            prompt = text or CONTINUE_PROMPT
        else:
            session = tar = b""
            first = history.attempts[0].seed
            if first and not first.step:  # The task began with a conversation that was moved here.
                seed = seed.model_copy(update={"conversation": first.conversation, "notice": first.notice})
                moved = await self._seeds.read(box, 1)
                tar, records = moved.conversation, moved.records
            task = self._typed.exact(box, delegation.task.text, delegation.task.sealed_text)
            prompt = f"{task}\n\n{text}" if text else task
        pack = bytes(whole.pack_of(root_branch)[0]) if root_branch else b""
        files = SeedFiles(tar, records, b"%b\n%d\n%b" % (whole.line, len(pack), pack))
        # An approval is a turn of the conversation, so going back to before it takes it back too.
        is_planning = history.latest.is_planning or (
            delegation.task.plan.plans_first and APPROVED.encode() not in session
        )
        if delegation.errand.pushed_commit and new_name is None:
            progress(f"origin keeps what was pushed to {delegation.branch_on_origin}, until a push replaces it")
        beginning = NewBeginning(AttemptKind.REWIND, prompt, seed, files, is_planning)
        if new_name is not None:
            return await self._as_a_new_task(who, box, delegation, beginning, new_name, progress)
        await self._background.run_to_completion(
            partial(self._reopening.begin_anew, who, box, beginning, Changes(), None, progress)
        )
        return box

    async def _as_a_new_task(
        self, who: Principal, box: Box, delegation: Delegation, beginning: NewBeginning, name: str, progress: Progress
    ) -> Box:
        task, attempt = delegation.task, delegation.attempt
        like = self._building_on.request_like(box, delegation)
        if await self._building_on.source_like(who, box.id):
            like = replace(like, starts_like=box.id, image=None, size=None)
        else:
            like = replace(like, starts_like=None, image=box.image, size=box.size)
        # The new task has a branch of its own, so it joins no pull request.
        apart = {"after": None, "on_pr": None, "push": like.plan.push and like.plan.on_pr is None}
        request = replace(
            like,
            task=self._typed.exact(box, task.text, task.sealed_text),
            name=name,
            agent=True,
            keep=task.keep,
            labels=box.labels,
            check=self._typed.exact(box, attempt.check_command or "", attempt.sealed_check) or None,
            timeout=attempt.timeout,
            max_cost=box.max_cost,
            spawn=box.spawn,
            options=delegation.agents_options or attempt.options,
            plan=like.plan.model_copy(update=apart | {"plans_first": task.plan.plans_first}),
        )

        async def also_record(accepted: list[Accepted]) -> None:
            (new_box,) = accepted[0].boxes
            prompt, sealed = self._typed.store(new_box, beginning.prompt)
            await self._store.delegations.set_beginning(
                new_box.id, beginning.seed, prompt=prompt, sealed_prompt=sealed, is_planning=beginning.is_planning
            )
            await self._seeds.write(new_box, 1, beginning.files)
            await self._mail.copy_attachments(box, new_box)
            if not beginning.seed.step:
                await self._store.messages.give_the_tasks_again(new_box.id)

        (accepted,) = await self._delegations.delegate(who, [request], progress, also_record=also_record)
        return accepted.boxes[0]
