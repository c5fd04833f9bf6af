"""Turns a request for a run into the message that has a box start it."""

import json
from dataclasses import dataclass, field
from typing import Any

from box_guest.agents import SHELL as SHELL
from box_guest.agents import load_adapter
from box_guest.agents.adapter import Assignment, Image
from box_guest.agents.manifests import AGENTS, Manifest
from box_guest.protocol import BOX_GUEST_FOLDER, PLACEHOLDER, SCRATCH_FOLDER
from box_guest.protocol.failure import CommandError
from box_guest.protocol.requests import JobLaunch
from box_guest.protocol.tools import split_tools
from hopd.api.endpoints import NO_ENDPOINT
from hopd.catalog.builds import Catalog
from hopd.core.errors import NextCommand, RefusedError, UnavailableError, UsageError, suggest
from hopd.egress.dialects import AGENT_CREDENTIALS, BOX_ENV, MODEL_CREDENTIALS
from hopd.egress.dialects.dialect import URL_IN_BOX
from hopd.egress.policy import Policy
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.endpoints.directory import Endpoints
from hopd.fleet.saves.save_format import HOME
from hopd.store.endpoint_records import Endpoint
from hopd.store.records import Box, Options, Role

CONTINUE_PROMPT = "Continue from where you stopped."
_MAX_TOOLS_TEXT = 8192


@dataclass(frozen=True)
class RunRequest:
    key: str
    """Makes the request safe to repeat: a second request with the same key returns the first one's run."""
    task: str
    options: Options
    env: dict[str, str] = field(default_factory=dict)
    out: str | None = None
    agent: str | None = None
    """The adapter's name. If None, that is the options' agent, or else the image's."""
    role: Role = "own"
    attempt: int | None = None
    session_id: str | None = None
    conversation: str | None = None
    timeout: float | None = None
    shown: str | None = None
    """The task as it was masked when it was typed. A secret in it may have been replaced since."""
    notices: list[str] = field(default_factory=list)
    machine: Box | None = None
    """The clean machine to run it in, in place of the box's own."""
    how_it_is_judged: str = ""
    """Text for the end of the agent's brief, which says what counts as its result and how that is checked."""
    files: dict[str, str] = field(default_factory=dict)
    """Texts by the name of an environment variable. Each is written to a file, and the variable holds its path."""
    is_a_set_up: bool = False
    """Whether the variables that the command exports are kept for the machine's later runs."""
    without_secrets: bool = False
    """Whether to leave out the secrets that are stored with --in-box. Placeholders are still given."""
    images: list[Image] = field(default_factory=list)
    only_plans: bool = False
    notes_steps: bool = False


def parse_tools(text: str | None) -> list[str] | None:
    if text is not None and len(text) > _MAX_TOOLS_TEXT:
        raise UsageError(f"the list of tools is over {_MAX_TOOLS_TEXT} characters", "name fewer")
    try:
        return None if text is None else split_tools(text)
    except CommandError as error:
        raise UsageError(error.message, error.hint) from None


def check_is_an_agent(name: str, field: str) -> None:
    if name not in AGENTS:
        hint = suggest(name, AGENTS, f"use one of {', '.join(AGENTS)}")
        raise UsageError(f"there is no agent {name[:60]!r}", hint, field=field)


@dataclass
class Launcher:
    _catalog: Catalog
    _secrets: SecretStore
    _endpoints: Endpoints

    def image_agent(self, box: Box) -> str | None:
        return self._catalog.agent_of(box.image, box.build)

    def check_can_run(self, box: Box, options: Options) -> str:
        """Returns the name of the agent that these options start in the box, which need not exist yet.

        Raises a HopdError if there is no such agent, if nothing pays for it, or if it refuses the options.
        """
        agent = options.agent_cli or self.image_agent(box)
        if agent is None:
            hint = "use a box that has one: NAME:claude-code@HOST; or add --agent-cli claude-code"
            raise RefusedError(f"the image {box.image} has no agent", hint)
        check_is_an_agent(agent, "agent_cli")
        if not (self._catalog.has_agent(box.image, box.build, agent) or self._catalog.pack(AGENTS[agent]).exists()):
            hint = "on the daemon's host, run: hopd catalog build agents"
            raise UnavailableError(f"{agent} has not been fetched for the image {box.image} yet", hint)
        credentials = load_adapter(agent).credentials_for(options.model)
        has_a_credential = self._secrets.payer(box.user_id, box.workspace, credentials)
        if self._endpoint_of(box, agent, options) is None and not has_a_credential:
            raise RefusedError("no agent credential", NextCommand("set one with", f"secret set {credentials[0]}"))
        # The adapter refuses bad options while it builds the message.
        self.message(box, agent, "", RunRequest("", "a task", self.settled(box, agent, options)))
        return agent

    def _endpoint_of(self, box: Box, agent: str, options: Options) -> Endpoint | None:
        if agent == SHELL:
            return None
        payer = self._secrets.payer(box.user_id, box.workspace, load_adapter(agent).credentials_for(options.model))
        return self._endpoints.for_a_run(box, options, AGENTS[agent].apis, has_a_credential=bool(payer))

    def speaks_to(self, box: Box, agent: Manifest, options: Options) -> bool:
        """Returns whether the agent can use the options' endpoint. Raises NotFoundError if that has been removed."""
        if options.endpoint is None or options.endpoint == NO_ENDPOINT:
            return True
        return (
            self._endpoints.named(box.user_id, box.workspace, options.endpoint, options.endpoint_scope).api
            in agent.apis
        )

    def settled(self, box: Box, agent: str, options: Options) -> Options:
        """Returns the options with the default endpoint named, if that is what they lead to.

        Work that began on a user's own server then never goes on at a model's maker, whatever becomes of the default.
        """
        endpoint = self._endpoint_of(box, agent, options)
        if endpoint is None:
            return options
        return options.model_copy(update={"endpoint": endpoint.name, "endpoint_scope": endpoint.scope_for(box.user_id)})

    def check_has_prices(self, box: Box, options: Options) -> None:
        """Raises RefusedError if the options lead to an endpoint's model whose cost no budget could be kept for."""
        endpoint = self._endpoint_of(box, self.check_can_run(box, options), options)
        if endpoint is None:
            return
        for model in (options.model or endpoint.model, endpoint.small_model):
            if model and not self._endpoints.has_price(endpoint, model):
                hint = "leave out the budget, set the endpoint with --free, or have the operator add to --prices-file"
                raise RefusedError(f"a budget cannot be kept, since {model[:100]} has no known price", hint)

    def check_can_keep_a_budget(self, box: Box) -> None:
        """Raises RefusedError if the box holds a model's credential, with which it could spend past the gateway."""
        in_box = self._secrets.in_box_values(box)
        for name in MODEL_CREDENTIALS:
            if name in in_box:
                raise RefusedError(
                    f"a budget cannot be kept while {name} is in the box", f"secret set {name} again, without --in-box"
                )

    def message(self, box: Box, agent: str, run_id: str, request: RunRequest) -> JobLaunch:
        """Returns the message that tells the box's supervisor how to start the run. Its options are settled."""
        folder = f"/run/hopbox/{run_id}"
        adapter = load_adapter(agent)
        options: dict[str, Any] = request.options.model_dump(exclude={"agent_cli", "endpoint", "endpoint_scope"})
        options["cwd"] = request.options.cwd or HOME
        credentials = adapter.credentials_for(request.options.model)
        if agent != SHELL and request.options.endpoint not in (None, NO_ENDPOINT):
            endpoint = self._endpoints.named(
                box.user_id, box.workspace, request.options.endpoint or "", request.options.endpoint_scope
            )
            options["model"] = request.options.model or endpoint.model
            options |= {"endpoint_api": endpoint.api, "small_model": endpoint.small_model, "context": endpoint.context}
        elif payer := self._secrets.payer(box.user_id, box.workspace, credentials):
            options["credential"] = payer.name
        else:
            options["credential"] = next(iter(credentials), "")
        assignment = Assignment(
            request.task,
            conversation=request.conversation,
            gateway=f"{URL_IN_BOX}/{run_id}",
            egress_is_open=Policy.parse(box.egress).mode == "open",
            scratch=f"{SCRATCH_FOLDER}/{run_id}",
            spawn=0 if request.role == "review" else box.spawn,
            stops_at_a_failure=request.role not in ("own", "turn", "delegated"),
            is_a_set_up=request.is_a_set_up,
            how_it_is_judged=request.how_it_is_judged,
            images=request.images,
            only_plans=request.only_plans,
            notes_steps_as=run_id if request.notes_steps else "",
            **options,
        )
        try:
            launch = adapter.launch(assignment, folder)
        except CommandError as error:
            raise UsageError(error.message, error.hint) from None
        env = self._secrets.environment(box)
        if request.without_secrets:
            in_box = self._secrets.in_box_values(box)
            env = {name: value for name, value in env.items() if name not in in_box}
        # The caller's shell may be older than the latest change of credential, so its copies of those are dropped.
        dropped = (*AGENT_CREDENTIALS, *BOX_ENV)
        callers_env = {
            name: value for name, value in request.env.items() if name not in dropped and value != env.get(name)
        }
        if agent != SHELL or request.role in ("check", "base", "hook"):
            # Leave out the gateway's variables and the placeholders. With them, the SDKs in a project's own tests would
            # call the gateway, and spend the owner's money.
            env = {name: value for name, value in env.items() if name not in BOX_ENV and value != PLACEHOLDER}
        machine = request.machine or box
        plan = {
            "agent": agent,
            "is_the_images": self._catalog.has_agent(machine.image, machine.build, agent),
            "own_env": launch.env,
            "callers_variables": list(callers_env),
            "trust_repo": assignment.trust_repo,
            "is_a_set_up": request.is_a_set_up,
            "resumes": request.conversation is not None,
        }
        file_paths = {name: f"{folder}/{name}" for name in request.files}
        return JobLaunch(
            argv=[f"{BOX_GUEST_FOLDER}/box_guest/bin/box-guest", "launch", folder, *launch.argv],
            stdin=launch.stdin,
            env=env | callers_env | file_paths | {"HOPBOX_RUN": run_id},
            files=launch.files | request.files | {"plan.json": json.dumps(plan)},
            fatal_warning=launch.fatal_warning,
            folder=folder,
            cwd=assignment.cwd,
            end_of_a_turn=adapter.steering.end_of_a_turn if adapter.steering else "",
        )
