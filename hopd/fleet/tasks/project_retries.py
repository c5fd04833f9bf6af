"""Gives the retry of a project's task the machine and the check that the project has by then."""

from dataclasses import dataclass

from hopd.api.projects import ProjectOptions
from hopd.core.errors import RefusedError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.names import spell_login
from hopd.fleet.boxes.create import BoxCreator
from hopd.fleet.boxes.options import BoxOptions, parse_env
from hopd.fleet.projects.definitions import ProjectDefinitions
from hopd.fleet.runs.launch import SHELL, Launcher
from hopd.fleet.tasks.delegations import AGENT_IMAGE
from hopd.fleet.tasks.task_options import parse_egress
from hopd.store.records import Box
from hopd.store.task_records import Delegation


@dataclass(frozen=True)
class Renewal:
    project: str
    made_of: dict[str, object]
    """The fields of the box that say what its machine is."""
    check: str | None
    takes_the_check: bool


@dataclass
class ProjectRetries:
    _definitions: ProjectDefinitions
    _creator: BoxCreator
    _launcher: Launcher
    _typed: TypedText

    async def renew(self, who: Principal, box: Box, delegation: Delegation) -> Renewal | None:
        """Returns what the task left to its project, as that is now. Returns None if it does not begin from one."""
        plan = self._typed.exact_plan(box, delegation.task)
        errand = delegation.errand
        project = (await self._definitions.visible_to(who)).get(plan.project or "")
        if project is None or errand.source_box or errand.source_snapshot:
            return None
        options = self._definitions.options_of(project)
        if delegation.save and "repo" in plan.from_project and options.repo != plan.repo:
            hint = "hand the task out anew, since its attempts are work on the other one"
            raise RefusedError(f"the project {project.name} has another repository than {box.name} had", hint)
        draft = await self._creator.draft(who, _machine(box, delegation, options), None)
        fields = {"image", "build", "size", "driver", "egress", "env"}
        has_an_agent = delegation.task.agent != SHELL
        if has_an_agent and self._launcher.check_can_run(draft, delegation.attempt.options) != delegation.task.agent:
            raise RefusedError(
                f"the project {project.name} has another agent than {box.name}", "hand the task out anew"
            )
        return Renewal(project.name, draft.model_dump(include=fields), options.check, "check" in plan.from_project)


def _machine(box: Box, delegation: Delegation, options: ProjectOptions) -> BoxOptions:
    plan = delegation.task.plan
    left = plan.from_project
    usual_image = None if delegation.task.agent == SHELL else AGENT_IMAGE
    image = options.image or usual_image if "image" in left else box.image
    size = options.size if "size" in left else box.size
    egress = parse_egress(options.egress if "egress" in left else box.egress)
    own_env = {name: value for name, value in box.env.items() if name in plan.own_variables}
    env = parse_env(options.env) | own_env if "env" in left else box.env
    return BoxOptions(spell_login(box.name, box.workspace, image, size), egress, box.labels, env)
