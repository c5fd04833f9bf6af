"""The keyword options of the SDK's calls. Durations are in seconds, or text such as 10m.

`make format` writes this file from `hopd.api`, so that the SDK has its types without importing pydantic.
"""

from collections.abc import Mapping, Sequence
from typing import TypedDict


class BoxOptions(TypedDict, total=False):
    """What a new box is made with."""

    image: str | None
    """One that images lists. By default base, or claude-code for an agent's task."""
    workspace: str | None
    """The workspace whose /wrk and secrets the box has."""
    size: str | None
    """small, medium or large. By default, medium."""
    snapshot: str | None
    """Start from a copy of this snapshot."""
    egress: str | Sequence[str] | None
    """What the box may reach: open, none, ask, or hosts with commas."""
    labels: Mapping[str, str] | Sequence[str] | str | None
    """A KEY=VALUE by which to find the box."""
    env: Mapping[str, str] | Sequence[str] | str | None
    """A KEY=VALUE for the environment of every command."""
    spawn: int | None
    """How many boxes of its own the box may have at once."""
    ttl: str | float | None
    """Suspend the box after this long, whatever it is doing."""
    delete_after: str | float | None
    """Remove the box after this long, whatever it is doing; or never."""
    always_on: bool | None
    """Never suspend the box for being idle."""
    project: str | None
    """Start from this project's prepared machine, at the newest commit."""
    pip: Sequence[str] | str | None
    """A package to install first."""
    ports: Sequence[int] | None
    """An HTTP port to give a URL that only you can open."""


class DelegateOptions(TypedDict, total=False):
    """How a task is run."""

    image: str | None
    """One that images lists. By default base, or claude-code for an agent's task."""
    workspace: str | None
    """The workspace whose /wrk and secrets the box has."""
    size: str | None
    """small, medium or large. By default, medium."""
    snapshot: str | None
    """Start from a copy of this snapshot."""
    egress: str | Sequence[str] | None
    """What the box may reach: open, none, ask, or hosts with commas."""
    labels: Mapping[str, str] | Sequence[str] | str | None
    """A KEY=VALUE by which to find the box."""
    env: Mapping[str, str] | Sequence[str] | str | None
    """A KEY=VALUE for the environment of every command."""
    spawn: int | None
    """How many boxes of its own the box may have at once."""
    pr: bool | None
    """Push good work, open a pull request, and follow it."""
    pr_draft: bool | None
    """Open it as a draft."""
    pr_base: str | None
    """The branch that it is to be merged into. By default, the one that the task started from."""
    pr_reviewer: Sequence[str] | str | None
    """Ask this account for a review."""
    pr_rounds: int | None
    """Let the forge start this many follow-ups before you are asked."""
    review: bool | None
    """Have a second agent review the checked branch."""
    review_with: str | None
    """The reviewer, as AGENT or AGENT:MODEL. By default, the task's own."""
    review_endpoint: str | None
    """The reviewer's model server. By default, the task's own."""
    project: str | None
    """Take this project's options, and start from its prepared machine."""
    repo: str | None
    """Clone this URL first, and work there."""
    ref: str | None
    """The branch, tag or commit to start from. A fork or a snapshot fetches it from its origin."""
    setup: str | Sequence[str] | None
    """A shell command to run first, such as an install. What it makes is not work."""
    check_in_place: bool | None
    """Run the check in the task's own box, and not in a clean machine."""
    retries: int | None
    """Hand a failed check or a review back to the agent, this many times."""
    push: bool | None
    """Push good work to origin, as the branch hopd/NAME."""
    on_pr: int | None
    """Work on the branch of this open pull request, push to it, and follow it."""
    after: str | None
    """Wait for this task to succeed, and start from its branch. In a task file, another task's key."""
    then: str | Sequence[str] | None
    """A shell command to run last, if all went well."""
    wait_for_limit: bool | None
    """Go on by itself when a usage limit is reset."""
    cwd: str | None
    """Where to work. By default, the box's one repository, or its home."""
    agent_cli: str | None
    """The agent: claude-code, codex or opencode. By default, the image's."""
    model: str | None
    """A model's name or alias."""
    endpoint: str | None
    """The stored model server to use, or none for the model's maker."""
    effort: str | None
    """How hard the model thinks."""
    trust_repo: bool | None
    """Run the repository's hooks and MCP servers too."""
    tools: str | Sequence[str] | None
    """Allow only these tools, such as Read or Bash(git *), joined by commas."""
    agent: bool | None
    """Give the task to a coding agent, and not to a shell."""
    plan: bool | None
    """Have the agent write a plan first, and wait for you to approve it."""
    keep: bool | None
    """Suspend the box afterwards; do not archive it."""
    name: str | None
    """The box's name. Copies are numbered."""
    fork: str | None
    """Work in a copy of this box. From inside a box, a dot means that box."""
    copies: int | None
    """How many boxes work on the task, each by itself."""
    check: str | Sequence[str] | None
    """A shell command that judges the work, such as make test."""
    timeout: str | float | None
    """Kill the run after this long."""
    max_cost: str | float | None
    """Ask before spending more US dollars than this."""
    answer_within: str | float | None
    """Let a question wait no longer than this."""
    stall: str | float | None
    """Say that the run needs you once it is silent this long. For agents, 30m."""
    parallel: int | None
    """Run at most this many of the boxes at once."""
    batch_cost: str | float | None
    """A budget in US dollars for all the boxes together."""
    attach: str | None
    """Give the agent a file, under this name. The command line reads it from stdin."""
    attachment: bytes | None
    """That file's content. JSON has it in base64."""
    session_file: str | None
    """The content of a session file of Claude Code, to go on from."""


class AttemptOptions(TypedDict, total=False):
    """What a follow-up or a retry may change. A `timeout` of 0 lifts the limit."""

    fork: str | None
    """Make the task's new machine from a copy of this box, as it is now."""
    model: str | None
    """Another model."""
    endpoint: str | None
    """Another model server, or none for the model's maker."""
    timeout: str | float | None
    """Another time limit, or never."""
    check: str | Sequence[str] | None
    """Another check."""
    max_cost: str | float | None
    """Another budget in US dollars, for all the task's attempts together."""
    batch_cost: str | float | None
    """Another budget for the task's whole batch."""


class PushOptions(TypedDict, total=False):
    """How a task's work is pushed."""

    pr: bool | None
    """Push good work, open a pull request, and follow it."""
    pr_draft: bool | None
    """Open it as a draft."""
    pr_base: str | None
    """The branch that it is to be merged into. By default, the one that the task started from."""
    pr_reviewer: Sequence[str] | str | None
    """Ask this account for a review."""
    pr_rounds: int | None
    """Let the forge start this many follow-ups before you are asked."""
    fork: str | None
    """Rebuild an archived box from a copy of this one."""
    no_verify: bool | None
    """Push what a secret or a hook holds back."""


class MergeOptions(TypedDict, total=False):
    """How tasks' branches are combined."""

    pr: bool | None
    """Push good work, open a pull request, and follow it."""
    pr_draft: bool | None
    """Open it as a draft."""
    pr_base: str | None
    """The branch that it is to be merged into. By default, the one that the task started from."""
    pr_reviewer: Sequence[str] | str | None
    """Ask this account for a review."""
    pr_rounds: int | None
    """Let the forge start this many follow-ups before you are asked."""
    push: bool | None
    """Push the result to origin, as the branch hopd/NAME."""
    check: str | Sequence[str] | None
    """A check to use in place of the tasks' own."""
    max_cost: str | float | None
    """Ask before spending more US dollars than this on conflicts."""


class SessionOptions(TypedDict, total=False):
    """How a session's agent is started."""

    cwd: str | None
    """Where to work. By default, the box's one repository, or its home."""
    agent_cli: str | None
    """The agent: claude-code, codex or opencode. By default, the image's."""
    model: str | None
    """A model's name or alias."""
    endpoint: str | None
    """The stored model server to use, or none for the model's maker."""
    effort: str | None
    """How hard the model thinks."""
    trust_repo: bool | None
    """Run the repository's hooks and MCP servers too."""
    tools: str | Sequence[str] | None
    """Allow only these tools, such as Read or Bash(git *), joined by commas."""
    session_file: str | None
    """The content of a session file of Claude Code, to go on from."""


class ScheduleOptions(TypedDict, total=False):
    """When a schedule's file is applied."""

    every: str | float | None
    """Apply the file this often, counting from when this period was first set."""
    at: str | None
    """Or at this time of day, as HH:MM."""
    days: str | None
    """Only on these days, as mon-fri or sat,sun."""
    tz: str | None
    """A zone such as Europe/Berlin. By default, the host's."""
    overlap: bool | None
    """Start a task even while its last run is still at work."""


class SecretOptions(TypedDict, total=False):
    """Where a secret is used."""

    workspace: str | None
    """A workspace, instead of the whole account."""
    hosts: Sequence[str] | str | None
    """Keep the secret out of boxes, and add it to HTTPS requests to this host."""
    git_only: bool | None
    """Add it only to git's requests, and let it push only hopd/* branches."""
    query: str | None
    """Also put it in this parameter of those requests' URLs."""
    in_box: bool | None
    """Put an agent credential's real value in boxes."""


class ForgeOptions(TypedDict, total=False):
    """What kind of forge a token is for, and where it is used."""

    kind: str | None
    """One of github, gitlab and gitea. Forgejo is gitea. It is known for github.com and gitlab.com."""
    api: str | None
    """The URL of its API, if that is not in the usual place."""
    workspace: str | None
    """A workspace, instead of the whole account."""


class EndpointOptions(TypedDict, total=False):
    """What a model server speaks, and where it is used."""

    api: str | None
    """The API that it speaks: anthropic or openai."""
    auth: str | None
    """How the key is sent: bearer or api-key. By default, as that API's maker takes it."""
    model: str | None
    """The model for runs that name none."""
    small_model: str | None
    """The model for an agent's small jobs. By default, the same."""
    context: int | None
    """How many tokens the model takes. If the agent does not know the model, 128000."""
    free: bool | None
    """Count its tokens as costing nothing."""
    default: bool | None
    """Use it for runs that name no endpoint."""
    workspace: str | None
    """A workspace, instead of the whole account."""
    shared: bool | None
    """Let every user use it. For admins."""


class PullOptions(TypedDict, total=False):
    """What a pulled image is for."""

    agent_cli: str | None
    """The image's agent: claude-code, which is the default, or codex or opencode."""
    shared: bool | None
    """Offer the image to every user. Only admins may."""


class BuildOptions(TypedDict, total=False):
    """What an image is built from, and what it is for."""

    agent_cli: str | None
    """The image's agent: claude-code, which is the default, or codex or opencode."""
    shared: bool | None
    """Offer the image to every user. Only admins may."""
    file: str | None
    """The Dockerfile or devcontainer.json, if not the usual one."""
    repo: str | None
    """Build from this URL or repository in /wrk, and not from a tar."""
    ref: str | None
    """The repository's branch, tag or commit."""
