"""Handing out tasks, taking them up again, and reading the work that they made."""

import base64
from typing import Annotated

from pydantic import Field

from hopd.api.boxes import MachineOptions
from hopd.api.fields import (
    NOT_OVER_MCP,
    Amount,
    Argument,
    AttemptNumber,
    BoxName,
    BoxUnlessLabelled,
    Command,
    Count,
    Door,
    InPlaceOfAName,
    Names,
    Only,
    OrSeveral,
    Reply,
    Request,
    Selection,
    Text,
)
from hopd.api.pull_requests import PullRequestOptions
from hopd.api.reviews import ReviewOptions
from hopd.api.runs import AgentChoices
from hopd.api.steering import WithAConversation, WithAnAttachment

MAX_COPIES = 100
MAX_RETRIES = 20
MAX_TASKS = 1000
"""How many tasks one command or one task file may have."""

TaskKey = Annotated[str, Field(min_length=1, max_length=200)]


class PlanOptions(ReviewOptions, PullRequestOptions):
    """What a task does around its run. The store keeps each of these fields as it is, in the task's `plan`."""

    project: str | None = None
    """Take this project's options, and start from its prepared machine."""
    repo: str | None = None
    """Clone this URL first, and work there."""
    ref: str | None = None
    """The branch, tag or commit to start from. A fork or a snapshot fetches it from its origin."""
    setup: Annotated[Command | None, OrSeveral] = None
    """A shell command to run first, such as an install. What it makes is not work."""
    check_in_place: bool = False
    """Run the check in the task's own box, and not in a clean machine."""
    retries: Annotated[int, Field(ge=0, le=MAX_RETRIES)] = 0
    """Hand a failed check or a review back to the agent, this many times."""
    push: bool = False
    """Push good work to origin, as the branch hopd/NAME."""
    on_pr: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    """Work on the branch of this open pull request, push to it, and follow it."""
    after: str | None = None
    """Wait for this task to succeed, and start from its branch. In a task file, another task's key."""
    then: Annotated[Command | None, OrSeveral] = None
    """A shell command to run last, if all went well."""
    wait_for_limit: bool = False
    """Go on by itself when a usage limit is reset."""


class TaskOptions(AgentChoices, PlanOptions, MachineOptions):
    """The options of one task. They are also the keys of a task file."""

    agent: bool = False
    """Give the task to a coding agent, and not to a shell."""
    plan: bool = False
    """Have the agent write a plan first, and wait for you to approve it."""
    keep: bool = False
    """Suspend the box afterwards; do not archive it."""
    name: str | None = None
    """The box's name. Copies are numbered."""
    fork: str | None = None
    """Work in a copy of this box. From inside a box, a dot means that box."""
    copies: Annotated[int, Field(ge=1, le=MAX_COPIES)] = 1
    """How many boxes work on the task, each by itself."""
    check: Annotated[Text | None, OrSeveral] = None
    """A shell command that judges the work, such as make test."""
    timeout: Amount = None
    """Kill the run after this long."""
    max_cost: Amount = None
    """Ask before spending more US dollars than this."""
    answer_within: Amount = None
    """Let a question wait no longer than this."""
    stall: Amount = None
    """Say that the run needs you once it is silent this long. For agents, 30m."""

    def over(self, defaults: "TaskOptions") -> "TaskOptions":
        """Returns the defaults, changed by the options that were set here. Labels and variables are added to theirs."""
        changes = self.model_dump(include=self.model_fields_set & set(TaskOptions.model_fields), exclude_none=True)
        changes["labels"] = defaults.labels + self.labels
        changes["env"] = defaults.env + self.env
        return defaults.model_copy(update=changes)


class BatchOptions(Request):
    """Limits on all the boxes of one command or one task file together."""

    parallel: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Run at most this many of the boxes at once."""
    batch_cost: Amount = None
    """A budget in US dollars for all the boxes together."""


class Delegate(WithAConversation, WithAnAttachment, BatchOptions, TaskOptions):
    """Run a task in a box of its own, unattended"""

    task: Annotated[Text, Argument("TEXT", "the task", is_free_text=True)]
    """Complete instructions for an agent, or else a shell command."""
    each: bool = False
    """Make each line a task of its own. The command line reads them from stdin."""
    key: Annotated[TaskKey | None, Only(Door.HTTP)] = None
    """As in a task file: a key that was applied before starts nothing, and gives the box that has it."""


class Wait(Selection):
    """Wait for boxes' work, and compare it"""

    timeout: Amount = None
    """Give up after this long. A command then exits with 124."""


class AttemptOptions(Request):
    """What a follow-up or a retry may change, from its attempt on."""

    fork: str | None = None
    """Make the task's new machine from a copy of this box, as it is now."""
    model: str | None = None
    """Another model."""
    endpoint: str | None = None
    """Another model server, or none for the model's maker."""
    timeout: Amount = None
    """Another time limit, or never."""
    check: Annotated[Text | None, OrSeveral] = None
    """Another check."""
    max_cost: Amount = None
    """Another budget in US dollars, for all the task's attempts together."""
    batch_cost: Amount = None
    """Another budget for the task's whole batch."""


class Continue(WithAnAttachment, AttemptOptions):
    """Pick up an agent's run where it ended"""

    box: BoxUnlessLabelled = None
    labels: InPlaceOfAName = []
    text: Annotated[Text | None, Argument("TEXT", "the message", is_free_text=True, may_look_like_an_option=True)] = (
        None
    )
    """What to tell the agent."""


class Retry(AttemptOptions, Selection):
    """Run tasks again, each as a new attempt"""

    status: Names = []
    """Take only the tasks with this status, such as failed."""


class Merge(PullRequestOptions, Selection):
    """Combine ready branches, and check the result"""

    name: str
    """The name of the new task, whose branch has theirs."""
    push: bool = False
    """Push the result to origin, as the branch hopd/NAME."""
    check: Annotated[Text | None, OrSeveral] = None
    """A check to use in place of the tasks' own."""
    max_cost: Amount = None
    """Ask before spending more US dollars than this on conflicts."""


class Push(PullRequestOptions):
    """Push a finished task's branch to origin"""

    box: BoxUnlessLabelled = None
    labels: InPlaceOfAName = []
    fork: str | None = None
    """Rebuild an archived box from a copy of this one."""
    no_verify: Annotated[bool, NOT_OVER_MCP] = False
    """Push what a secret or a hook holds back."""


class Diff(Request):
    """Print a delegated run's changes, for git apply"""

    box: BoxName
    all: bool = False
    """Include the files that git ignores."""
    stat: bool = False
    """List only the files, with their counts of lines."""
    attempt: AttemptNumber = None
    step: Count | None = None
    """The work as it was after this step, as steps lists them."""


class Patch(Reply):
    diff: str
    base64: str | None = Field(None, exclude_if=lambda value: value is None)
    """The patch's exact bytes. It is there only if they are not UTF-8, so that `diff` would not apply."""

    @classmethod
    def of(cls, content: bytes) -> "Patch":
        text = content.decode(errors="replace")
        is_exact = text.encode() == content
        return cls(diff=text, base64=None if is_exact else base64.b64encode(content).decode())

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.base64) if self.base64 else self.diff.encode()


class ChangedFile(Reply):
    path: str
    added: int
    removed: int
    is_binary: bool


class PatchSummary(Reply):
    files: list[ChangedFile]


class ReadOutput(Request):
    """Print a file that a task saved from its home"""

    box: BoxName
    path: Annotated[str, Argument()]
    """The path from the box's home, as the receipt lists it under outputs."""
    attempt: AttemptNumber = None


class OutputContent(Reply):
    base64: str

    @property
    def content(self) -> bytes:
        return base64.b64decode(self.base64)
