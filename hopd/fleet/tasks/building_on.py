"""Ties a new task to an earlier one: finds the task that --after names, and gives the new one its kind of machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hopd.api.vocabulary import State
from hopd.core.errors import OptionError, blaming
from hopd.egress.policy import Policy
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.names import DEFAULT_IMAGE
from hopd.fleet.boxes.lookup import find_box
from hopd.fleet.errands.starts import Starts
from hopd.fleet.projects.definitions import PROJECT_LABEL
from hopd.fleet.tasks.task_options import DelegationRequest
from hopd.store.queries import Store
from hopd.store.records import Box, Snapshot
from hopd.store.task_records import Delegation


@dataclass
class BuildingOn:
    _store: Store
    _starts: Starts
    _typed: TypedText

    async def after_its_first(
        self, who: Principal, request: DelegationRequest, new: Mapping[str | None, tuple[DelegationRequest, list[Box]]]
    ) -> DelegationRequest:
        """Returns the request with the id of the box that it comes after.

        `new` has the requests of the same command that come earlier and are not stored yet, with their boxes, by key.
        """
        name = request.plan.after
        if name is None:
            return request
        if name in new:
            model, boxes = new[name]
            box = boxes[0]
            if len(boxes) > 1:
                raise OptionError("after", f"names {name:.60}, which has several copies", "name a task with one")
        else:
            with_the_key = await self._store.delegations.box_with_key(who.user_id, who.scope.own_key(name))
            if request.key and with_the_key and who.reaches(with_the_key):
                box = with_the_key
            else:
                with blaming("after"):
                    box = await find_box(self._store, who, name)
            delegation = await self._store.delegations.of(box.id)
            if delegation is None:
                raise OptionError("--after", f"names {box.name}, which has no task", "to copy a box, use --fork")
            model = self.request_like(box, delegation)
        request = replace(request, after_box=box.id, plan=request.plan.model_copy(update={"after": box.name}))
        has_own_machine = request.plan.project or request.plan.repo or request.fork or request.snapshot
        return request if has_own_machine else with_the_machine_of(model, request)

    def request_like(self, box: Box, delegation: Delegation) -> DelegationRequest:
        """Returns a request that says how a stored task's machine was made."""
        errand = delegation.errand
        request = DelegationRequest(
            "",
            workspace=box.workspace,
            egress=Policy.parse(box.egress),
            env=box.env,
            options=delegation.attempt.options,
            plan=self._typed.exact_plan(box, delegation.task),
        )
        if errand.source_box or errand.source_snapshot:
            return replace(request, starts_like=box.id)
        return replace(request, image=box.image, size=box.size)

    async def source_like(self, who: Principal, box_id: str) -> Box | Snapshot | None:
        """Returns the copy that a task began with, or else what that was taken of. Returns None if both are gone."""
        errand = await self._store.delegations.errand(box_id)
        if errand is None:
            return None
        box = await self._store.boxes.get(errand.source_box or "")
        sources = [
            await self._starts.of(errand),
            await self._store.snapshots.get(errand.source_snapshot or ""),
            box if box and box.state not in (State.ARCHIVED, State.QUEUED) else None,
        ]
        return next((source for source in sources if source and who.reaches(source)), None)


def with_the_machine_of(model: DelegationRequest, request: DelegationRequest) -> DelegationRequest:
    """Returns the request with the model's repository, set-up and machine, wherever it has none of its own."""
    own_setup = request.plan.setup
    steps = {
        "project": model.plan.project,
        "repo": model.plan.repo,
        "ref": None if model.plan.on_pr else model.plan.ref,
        "setup": own_setup or model.plan.setup,
        "from_project": [name for name in model.plan.from_project if _is_left_to_the_project(name, request)],
    }
    lacks_an_agent = request.agent and not request.options.agent_cli and model.image == DEFAULT_IMAGE
    return replace(
        request,
        plan=request.plan.model_copy(update=steps),
        fork=model.fork,
        snapshot=model.snapshot,
        starts_like=model.starts_like,
        workspace=request.workspace or model.workspace,
        image=request.image or (None if lacks_an_agent else model.image),
        size=request.size or model.size,
        egress=request.egress or model.egress,
        env=model.env | request.env,
        labels=request.labels | ({PROJECT_LABEL: model.plan.project} if model.plan.project else {}),
        options=request.options.model_copy(update={"cwd": request.options.cwd or model.options.cwd}),
    )


def _is_left_to_the_project(name: str, request: DelegationRequest) -> bool:
    own = {"repo": None, "ref": None, "setup": request.plan.setup, "image": request.image}
    return name in own and own[name] is None
