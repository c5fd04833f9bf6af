"""What an owner does with projects: storing, showing, refreshing and removing them, and making a box of one."""

import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import tomli_w

from hopd.api.projects import PreparedMachineView, ProjectDetail, ProjectOptions, ProjectView
from hopd.api.tasks import TaskOptions
from hopd.api.vocabulary import Status
from hopd.core.concurrency import Background
from hopd.core.errors import HopdError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.base.names import check_name
from hopd.fleet.base.progress import Progress
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.lifecycle import BoxLifecycle
from hopd.fleet.boxes.options import BoxOptions
from hopd.fleet.boxes.snapshot_files import SnapshotFiles
from hopd.fleet.projects.build import ProjectParts
from hopd.fleet.projects.definitions import PROJECT_LABEL, FindProject
from hopd.fleet.projects.dev_images import IMAGE_PREFIX
from hopd.fleet.runs.transcripts import Transcripts
from hopd.fleet.tasks.delegations import Delegations
from hopd.fleet.tasks.task_file import read_project_file
from hopd.fleet.tasks.task_options import BatchLimits, DelegationRequest, request_of
from hopd.store.project_records import Project
from hopd.store.queries import Store
from hopd.store.records import Box, Options
from hopd.store.task_records import Phase, Plan

MAX_PROJECTS = 100
LONGEST_NAME = 40 - len(IMAGE_PREFIX)
"""A name has to fit into that of the project's image."""
_MACHINE_STEPS = {"repo", "ref", "setup", "project", "from_project"}

T = TypeVar("T")


@dataclass
class ProjectService(Operations):
    _store: Store
    _projects: ProjectParts
    _delegations: Delegations
    _creator: BoxCreator
    _lifecycle: BoxLifecycle
    _snapshot_files: SnapshotFiles
    _transcripts: Transcripts
    _events: Events
    _background: Background
    _clock: Clock

    @operation(Action.READ)
    async def finder(self, who: Principal) -> FindProject:
        return await self._projects.definitions.finder(who)

    @operation(Action.ACCOUNT, Action.CREATE, Action.WORK)
    async def set(self, who: Principal, name: str, workspace: str | None, data: bytes) -> ProjectDetail:
        """Stores or replaces a project. It is checked as a task of it would be, so that a mistake shows now."""
        name = check_name(name, "project")
        if len(name) > LONGEST_NAME:
            raise UsageError(f"a project's name has up to {LONGEST_NAME} characters", "shorten it", field="name")
        keys = _in_workspace(read_project_file(data), workspace)
        options = ProjectOptions.model_validate(keys)
        _check_options(options)
        trial = TaskOptions(project=name, agent=True, pr=True) if options.issue_label else TaskOptions(project=name)
        (planned,) = await self._delegations.plan(who, [request_of(trial, "true", lambda _: options)])
        project = Project(
            user_id=who.user_id,
            name=name,
            workspace=planned.boxes[0].workspace,
            sealed=self._projects.definitions.seal(who.user_id, name, keys),
            updated_at=self._clock(),
            issue_label=options.issue_label,
            tokens=list(who.tokens),
        )
        await self._store_project(project, self._projects.definitions.options_of(project))
        return await self.show(who, name)

    async def _store_project(self, project: Project, options: ProjectOptions) -> None:
        projects = self._store.projects
        async with self._store.transaction():
            earlier = await projects.get(project.user_id, project.name)
            if earlier is None and len(await projects.of(project.user_id)) >= MAX_PROJECTS:
                raise RefusedError(f"a user may have {MAX_PROJECTS} projects", "remove one with project rm")
            if earlier is None:
                await projects.add(project)
                return
            before = self._projects.definitions.options_of(earlier)
            changes = project.model_dump(include={"workspace", "sealed", "updated_at", "issue_label", "tokens"})
            if (before.repo, before.ref) != (options.repo, options.ref):
                changes["image_inputs"] = None
            await projects.update(project, **changes)
        self._projects.rounds.forget_results(project.user_id, project.name, even_failures=True)
        machine_keys = {"repo", "ref", "setup", "image", "size", "workspace", "egress", "env", "devcontainer"}
        if before.model_dump(include=machine_keys) != options.model_dump(include=machine_keys):
            await projects.update(project, notice="")
            await self._projects.prepared.drop_of(project)

    @operation(Action.READ)
    async def all(self, who: Principal) -> list[ProjectView]:
        projects = await self._projects.definitions.visible_to(who)
        return [await self._view(project) for project in projects.values()]

    @operation(Action.READ)
    async def show(self, who: Principal, name: str) -> ProjectDetail:
        project = await self._projects.definitions.find(who, name)
        view = await self._view(project)
        size = await self._projects.prepared.size_of(project)
        file = tomli_w.dumps(view.options, multiline_strings=True)
        notices = await self._store.pulls.issue_notices(project.user_id, project.name) if project.issue_label else []
        return ProjectDetail(**dict(view), file=file, bytes=size, issue_notices=notices)

    async def _view(self, project: Project) -> ProjectView:
        machines = await self._store.projects.prepared_machines(project.user_id, project.name)
        own = next((machine for machine in machines if not machine.ref), None)
        prepared = None
        if own:
            prepared = PreparedMachineView(commit=own.head_commit, set_up_at=own.set_up_at, fetched_at=own.fetched_at)
        return ProjectView(
            **project.model_dump(include={"name", "workspace", "updated_at", "notice"}),
            options=self._projects.definitions.masked_keys_of(project),
            prepared=prepared,
        )

    @operation(Action.ACCOUNT)
    async def remove(self, who: Principal, name: str) -> None:
        """Removes the project and its prepared machines. Each of its tasks has its own copy of the options."""
        project = await self._projects.definitions.find(who, name)
        async with self._store.transaction():
            machines = await self._store.projects.prepared_machines(project.user_id, project.name)
            await self._store.projects.delete(project)
        self._projects.rounds.forget_results(project.user_id, project.name, even_failures=True)
        await self._projects.prepared.discard([machine.snapshot_id for machine in machines])

    @operation(Action.ACCOUNT, Action.CREATE, Action.WORK)
    async def refresh(self, who: Principal, name: str, progress: Progress) -> ProjectDetail:
        """Prepares the project's machine from nothing. If that fails, its tasks go on using the one that it had."""
        project = await self._projects.definitions.find(who, name)
        options = self._projects.definitions.options_of(project)
        if options.fork or options.snapshot or not (options.repo or options.setup):
            hint = "give it a repo or a setup, and no fork or snapshot"
            raise UsageError(f"the project {project.name} has no machine to prepare", hint)
        if options.devcontainer:
            await self._projects.images.build(project, progress)
        request = replace(await self._preparing(who, TaskOptions(project=project.name)), from_scratch=True)

        async def describe(_: Box) -> ProjectDetail:
            return await self.show(who, name)

        return await self._with_a_prepared_box(who, request, progress, describe)

    @operation(Action.CREATE, Action.WORK)
    async def create_box(self, who: Principal, machine: TaskOptions, options: BoxOptions, progress: Progress) -> Box:
        """Makes a box that is as a task of the project would find it. `machine` names the project."""
        await self._creator.check_free(who, options.login.name)
        request = replace(await self._preparing(who, machine), keep=True)

        async def copy(prepared: Box) -> Box:
            snapshot = await self._snapshot_files.take(prepared, None, progress)
            # The prepared box goes first, so that the two never count against a quota together.
            await self._lifecycle.remove(prepared)
            try:
                login = replace(options.login, image=None)
                new = replace(options, login=login, labels=request.labels, spawn=request.spawn)
                return await self._creator.create(who, new, progress, snapshot)
            finally:
                await self._snapshot_files.delete(snapshot)

        return await self._with_a_prepared_box(who, request, progress, copy)

    async def _preparing(self, who: Principal, machine: TaskOptions) -> DelegationRequest:
        """Returns a request for a task that gets the project's machine, and then does nothing."""
        full = request_of(machine, "true", await self._projects.definitions.finder(who))
        image = full.image or ("claude-code" if full.agent and not (full.fork or full.snapshot) else None)
        plan = Plan(**full.plan.model_dump(include=_MACHINE_STEPS), only_prepares=True)
        return DelegationRequest(
            "true",
            name=f"{plan.project}-{secrets.token_hex(3)}",
            image=image,
            plan=plan,
            options=Options(cwd=full.options.cwd),
            workspace=full.workspace,
            size=full.size,
            fork=full.fork,
            snapshot=full.snapshot,
            egress=full.egress,
            labels=full.labels,
            env=full.env,
            timeout=full.timeout,
            spawn=full.spawn,
        )

    async def _with_a_prepared_box(
        self, who: Principal, request: DelegationRequest, progress: Progress, use: Callable[[Box], Awaitable[T]]
    ) -> T:
        """Runs the task and shows its output, calls `use` with its box, and deletes that.

        A box whose set-up has failed is left, since its log is what the owner needs.
        """

        async def prepare_and_use() -> T:
            (accepted,) = await self._delegations.delegate(who, [request], progress, BatchLimits())
            box = accepted.boxes[0]
            await self._follow(box, progress)
            await self._remove_failed_tries(box, request.plan.project)
            try:
                return await use(box)
            finally:
                if await self._store.boxes.get(box.id):
                    await self._lifecycle.remove(box)

        return await self._background.run_to_completion(prepare_and_use)

    async def _remove_failed_tries(self, box: Box, project: str | None) -> None:
        """Removes the boxes that were left for their logs, now that the project's set-up has worked."""
        for other in await self._store.delegations.preparing_boxes(box.user_id):
            delegation = await self._store.delegations.of(other.id)
            has_failed = delegation is not None and delegation.errand.outcome not in (None, Status.DONE)
            if has_failed and other.labels.get(PROJECT_LABEL) == project:
                await self._lifecycle.remove(other)

    async def _follow(self, box: Box, progress: Progress) -> None:
        """Passes on the output of the box's clone and set-up until its errand ends. Raises if that has failed."""
        shown: set[str] = set()
        async for _ in self._events.follow(Topic.box(box.id)):
            errand = await self._store.delegations.errand(box.id)
            if errand is None:
                raise HopdError(f"{box.name} was removed while it was preparing the project", "try again")
            for run in await self._store.runs.of_attempt(box.id, errand.attempt):
                if run.id not in shown:
                    shown.add(run.id)
                    async for page in self._transcripts.follow(box, run):
                        for line in page.lines:
                            progress(line)
            if errand.phase is Phase.FINISHED and errand.outcome is Status.DONE:
                return
            if errand.phase is Phase.FINISHED:
                raise HopdError(errand.reason, "mend the project with project set, and try again")


def _in_workspace(keys: dict[str, Any], workspace: str | None) -> dict[str, Any]:
    """Returns the file's keys with the workspace of the command, if it has one."""
    if workspace is None:
        return keys
    if keys.get("workspace", workspace).lower() != workspace.lower():
        raise UsageError("the file and --workspace name two workspaces", "leave one of them out", field="workspace")
    return keys | {"workspace": workspace}


def _check_options(options: ProjectOptions) -> None:
    if options.project is not None:
        raise UsageError("a project cannot name another project", "leave out the key project", field="file")
    if options.after is not None or options.on_pr is not None:
        raise UsageError("after and on_pr are for one task", "leave them out of the project's file", field="file")
    if options.issue_label and not options.repo:
        raise UsageError("issue_label needs the repository whose issues are meant", "give repo", field="file")
    if options.devcontainer and (not options.repo or options.image or options.fork or options.snapshot):
        hint = "give repo, and leave out image, fork and snapshot"
        raise UsageError("devcontainer builds the project's image from its repository", hint, field="file")
    BatchLimits.parse(options)
