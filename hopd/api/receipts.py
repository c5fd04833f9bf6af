"""All that is known of one box: its task's attempts, and what its run took and did."""

from typing import Literal

from hopd.api.boxes import BoxView
from hopd.api.fields import Reply
from hopd.api.pull_requests import MergedBranch, PullRequestView
from hopd.api.reviews import Review
from hopd.api.vocabulary import AttemptKind, Moment, Status

CheckState = Literal["not run", "running", "passed", "failed", "cancelled"]


class Output(Reply):
    """A file that a run made in its home, outside any repository."""

    path: str
    """The path from the home."""
    size: int


class CheckView(Reply):
    command: str
    state: CheckState
    passed: bool | None = None
    exit_code: int | None = None
    output: str | None = None
    run: int | None = None
    commit: str | None = None
    """The commit that the check ran on."""
    in_place: bool = False
    """Whether the check ran in the task's own box, and not in a clean machine."""
    base_fails: bool | None = None
    """Whether the check fails without the work too. That is tried only if it has failed."""
    changed_files: list[str] = []
    """The tests, and the files that define the check, that the work has changed."""
    notices: list[str] = []


class StepView(Reply):
    """The latest run of one of the steps around the task and its check, such as the set-up or the push."""

    step: str
    run: int
    outcome: Status | None
    output: str | None


class AttemptView(Reply):
    number: int
    kind: AttemptKind
    parent: int | None
    """The attempt whose work and conversation this one went on from."""
    prompt: str
    model: str | None
    timeout: float | None
    status: Status
    reason: str
    run: int | None
    """The number of the attempt's run, for `log --run`."""
    result: str | None
    conversation: str | None
    cost_usd: float | None
    tokens: dict[str, int]
    check: CheckView | None
    review: Review | None
    saved: bool
    base_commit: str | None
    head_commit: str | None
    ref: str | None
    """The ref at which `git fetch` has the attempt's result."""
    snapshot: str | None
    """The name of the snapshot of the disk that the attempt left, if that may hold more than its save."""
    created_at: Moment
    ended_at: Moment | None


class RunView(Reply):
    number: int
    attempt: int | None
    reason: str
    last_message: str
    """What the box had said that it needed its owner for, when the run ended."""
    started_at: Moment
    ended_at: Moment | None
    earlier_seconds: float
    """How long the runs of the task's earlier attempts took. A task's time is this and the present run's."""
    resets_at: Moment | None
    cwd: str | None
    open_command: str | None
    """The command that opens the agent's own terminal interface on the conversation, in a box that has its disk."""
    tokens: dict[str, int]
    unpriced_models: list[str]
    files: list[dict[str, str]] | None
    """The first 1,000 files that the run changed."""
    file_count: int
    """How many files its `diff` has in all."""
    left_out: list[str]
    """The files that were there uncommitted before the run, and are kept out of the branch although it touched them."""
    other_repositories: list[str]
    """The other repositories that have work, which is neither checked nor pushed."""
    question: str | None
    """The question with which the agent's last message ends."""
    outputs: list[Output]
    """The files that the run made in the home, outside any repository."""
    hosts: list[str]
    """Every host that the box has contacted, before the run too."""
    asks: list[dict[str, str | None]]
    check: CheckView | None
    review: Review | None
    """A second agent's review. It is null if none was asked for."""
    denials: list[dict[str, str]]
    notices: list[str]
    repository: str | None
    """The repository's path, as `git fetch BOX@HOST:` takes it."""
    branch: str | None
    base_commit: str | None
    head_commit: str | None
    pushed: bool
    pushed_branch: str | None
    """The branch of origin that the task has pushed to. It is `branch`, unless that name was taken there."""
    pull_request: PullRequestView | None
    commits: list[dict[str, str]]
    retries: int
    steps: list[StepView]

    def seconds_in_all(self, now: float) -> float:
        return self.earlier_seconds + (self.ended_at or now) - self.started_at


class BoxDetail(BoxView):
    egress: str
    always_on: bool
    suspend_at: Moment | None
    delete_at: Moment | None
    max_cost: float | None
    spawn: int
    children_cost_usd: float
    """What the box's own boxes have spent, removed ones too. It counts against `max_cost`."""
    ports: dict[int, str]
    """The URL of each exposed port."""
    run: RunView | None
    attempts: list[AttemptView] = []
    merged: list[MergedBranch] = []
    """For a task that `merge` made: each task that it was given, and what became of its branch."""
    waiting_messages: list[str] = []
    """What was said to the agent, and it has not yet taken. An attachment with no text stands as its name."""
    busy: bool
    """Whether the box has a run under way, an unfinished task, or a turn that is due."""
    batch: str | None
    """An id that all the boxes of one command share."""
    failed: bool
    """Whether the latest work ended badly. `status` says so too, unless a question is open."""
    changed_nothing: bool = False
    """Whether the task is done, and has no work to show for that."""
    removed: bool = False
    """Whether the box is gone. Only `wait` reports such a box."""
