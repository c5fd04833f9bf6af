"""Accepts `merge`: a task whose branch combines those of others. `errands/combining.py` does its work."""

from dataclasses import dataclass, replace

from box_guest.protocol import SHARED_FOLDER
from hopd.api.tasks import Merge, TaskOptions
from hopd.core.errors import RefusedError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.progress import Progress
from hopd.fleet.errands.combining import combination_of, summary_of
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.tasks.building_on import BuildingOn, with_the_machine_of
from hopd.fleet.tasks.delegations import Delegations
from hopd.fleet.tasks.task_options import request_without_a_project
from hopd.store.queries import Store
from hopd.store.records import Box

MAX_BRANCHES = 200


@dataclass
class Merging(Operations):
    _store: Store
    _delegations: Delegations
    _building_on: BuildingOn

    @operation(Action.READ, Action.CREATE, Action.WORK)
    async def merge(self, who: Principal, boxes: list[Box], merge: Merge, progress: Progress) -> Box:
        """Queues the task. Its machine is made like that of the first task that had an agent, or else of the first."""
        if len(boxes) > MAX_BRANCHES:
            raise UsageError(f"merge takes up to {MAX_BRANCHES} tasks", "merge some of them, and then the results")
        async with self._store.transaction(write=False):
            delegations = await self._store.delegations.among([box.id for box in boxes])
        names = {box.id: box.name for box in boxes}
        combination = combination_of(names, delegations, has_own_check=merge.check is not None)
        parts = combination.parts
        boxes_by_id = {box.id: box for box in boxes}
        ready = [boxes_by_id[part.box_id] for part in combination.kept]
        if not ready:
            raise RefusedError(
                "none of those tasks has a ready branch", "digest says how each went", detail=summary_of(combination)
            )
        model = next((box for box in ready if delegations[box.id].task.agent != SHELL), ready[0])
        delegation = delegations[model.id]
        if any(box.workspace != model.workspace for box in ready):
            raise RefusedError("those tasks are in several workspaces", "merge the tasks of each by themselves")
        if f"{delegation.attempt.options.cwd}/".startswith(f"{SHARED_FOLDER}/"):
            raise RefusedError(
                f"{model.name} works in {SHARED_FOLDER}, which others share", "merge its branch with git"
            )

        given = merge.model_dump(exclude={"box", "labels"}, exclude_unset=True)
        options = TaskOptions(**given, agent=delegation.task.agent != SHELL)
        text = f"Combine the branches of {', '.join(box.name for box in ready)}"
        request = request_without_a_project(options, text)
        request = replace(
            request,
            # Each attempt gets the checks of the branches that it has. This one only says that there will be some.
            check=merge.check or next((part.check for part in parts if part.check), None),
            timeout=delegation.attempt.timeout,
            options=delegation.attempt.options,
            plan=request.plan.model_copy(update={"check_in_place": delegation.task.plan.check_in_place}),
            combination=combination,
        )
        request = with_the_machine_of(self._building_on.request_like(model, delegation), request)
        with_a_set_up = next((box for box in ready if delegations[box.id].task.plan.setup), None)
        if with_a_set_up and not (request.plan.setup or request.plan.project):
            setup = self._building_on.request_like(with_a_set_up, delegations[with_a_set_up.id]).plan.setup
            request = replace(request, plan=request.plan.model_copy(update={"setup": setup}))
        (accepted,) = await self._delegations.delegate(who, [request], progress)
        for part in parts:
            if part.left_out:
                progress(f"leaving out {part.name}, which {part.left_out}")
        return accepted.boxes[0]
