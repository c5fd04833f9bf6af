"""Turns a request for a run into the message that has a box start it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Assignment
from box_guest.streams import Message
from hopd.catalog.builds import Catalog
from hopd.egress.providers import AGENT_CREDENTIALS, BOX_ENV, URL_IN_BOX
from hopd.errors import RefusedError, UsageError
from hopd.fleet.accounts.secrets import SecretStore
from hopd.store.records import Box, Options, Role

HOME = "/home/dev"
SHELL = "shell"


@dataclass(frozen=True)
class RunRequest:
    key: str
    """The same key again gives the same run."""
    task: str
    options: Options
    instructions: str = ""
    env: dict[str, str] = field(default_factory=dict)
    out: str | None = None
    agent: str | None = None
    """The adapter's name, if it is not the image's own."""
    role: Role = "own"
    session_id: str | None = None
    conversation: str | None = None
    timeout: float | None = None
    shown: str | None = None
    """The task as it was masked when it was typed. A secret in it may have been replaced since."""


@dataclass
class Launcher:
    _catalog: Catalog
    _secrets: SecretStore

    def image_agent(self, box: Box) -> str | None:
        return self._catalog.recipe(box.image).agent

    def check_can_run(self, box: Box, options: Options | None = None) -> str:
        """Returns the name of the box's agent. The box need not exist yet."""
        if (agent := self.image_agent(box)) is None:
            raise RefusedError(f"the image {box.image} has no agent", "use a box that has one: NAME:claude-code@HOST")
        credentials = load_adapter(agent).credentials
        if self._secrets.payer(box.user_id, box.workspace, credentials) is None:
            raise RefusedError("no agent credential", f"set one with ssh cli@HOST secret set {credentials[0]}")
        if options:
            self.message(box, agent, "", RunRequest("", "a task", options))
        return agent

    def message(self, box: Box, agent: str, run_id: str, request: RunRequest) -> Message:
        folder = f"/run/hopbox/{run_id}"
        given: dict[str, Any] = request.options.model_dump() | {
            "cwd": request.options.cwd or HOME,
            "gateway": f"{URL_IN_BOX}/{run_id}",
        }
        assignment = Assignment(
            request.task, instructions=request.instructions, conversation=request.conversation, **given
        )
        try:
            launch = load_adapter(agent).launch(assignment, folder)
        except ValueError as error:
            raise UsageError(*str(error).split("; ", 1)) from None
        # The caller's shell may be older than the latest change of credential, so its copies of those are dropped.
        inherited = {name: value for name, value in request.env.items() if name not in (*AGENT_CREDENTIALS, *BOX_ENV)}
        env = self._secrets.environment(box) | inherited | launch.env | {"HOPBOX_RUN": run_id}
        return asdict(replace(launch, env=env)) | {"folder": folder, "cwd": assignment.cwd}
