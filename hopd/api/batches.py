"""A night's work: task files, their schedules, the digest of what came of them, and what it all cost."""

from typing import Annotated, Literal

from pydantic import ConfigDict, Field

from hopd.api.boxes import BoxView
from hopd.api.fields import (
    MIB,
    Amount,
    Argument,
    Content,
    Door,
    FromStdin,
    Labels,
    Names,
    Only,
    Reply,
    Request,
    TimeZone,
)
from hopd.api.forges import ForgeView
from hopd.api.reviews import Review
from hopd.api.vocabulary import Moment, Status

MAX_FILE = MIB

TaskFileContent = Annotated[Content, FromStdin("the task file", MAX_FILE), Field(description="The TOML itself.")]
ScheduleName = Annotated[str, Argument(), Field(description="The schedule's name.")]


class Apply(Request):
    """Delegate the tasks of a TOML file"""

    file: TaskFileContent
    dry_run: bool = False
    """Check the file, and start nothing."""


class AppliedView(BoxView):
    key: str | None
    created: bool
    """False if the key had been applied before, or a schedule skipped the task."""
    differs: bool
    """Whether the key had been applied to a different task, which is the one that this box has."""
    still_at_work: bool = False
    """Whether a schedule skipped the task, because this box is still at work on an earlier run of it."""


class SetSchedule(Request):
    """Apply a task file at set times"""

    name: ScheduleName
    file: TaskFileContent
    every: Amount = None
    """Apply the file this often, counting from when this period was first set."""
    at: str | None = None
    """Or at this time of day, as HH:MM."""
    days: str | None = None
    """Only on these days, as mon-fri or sat,sun."""
    tz: TimeZone = None
    overlap: bool = False
    """Start a task even while its last run is still at work."""


class ListSchedules(Request):
    """List your schedules"""


class ShowSchedule(Request):
    """Show a schedule's file, and its last batches"""

    name: ScheduleName


class PauseSchedule(Request):
    """Keep a schedule from starting anything"""

    name: ScheduleName


class ResumeSchedule(Request):
    """Let a paused schedule go on, at its next time"""

    name: ScheduleName


class RunSchedule(Request):
    """Apply a schedule's file now"""

    name: ScheduleName


class RemoveSchedule(Request):
    """Remove a schedule. Its boxes stay"""

    name: ScheduleName


class SkippedTask(Reply):
    """A task that a schedule left out, because an earlier run of it was still at work."""

    schedule: str
    key: str
    box: str
    """The box that was still at work."""
    skipped_at: Moment


class ScheduleView(Reply):
    name: str
    when: str
    every: float | None
    at: str | None
    tz: str | None
    tasks: int
    next_at: Moment
    last_at: Moment | None
    failure: str
    """Why the schedule started nothing, the last time."""
    overlap: bool
    skipped: list[SkippedTask]
    """The tasks that the schedule left out, the last time."""
    is_paused: bool
    """Whether the schedule starts nothing at its times, not even at `next_at`."""


class ScheduledBox(Reply):
    id: str
    name: str
    status: Status


class ScheduledBatch(Reply):
    """The boxes that a schedule started at one of its times, without those that have been removed."""

    batch: str | None
    """The batch's id. A task that was started alone has none."""
    started_at: Moment
    boxes: list[ScheduledBox]


class ScheduleDetail(ScheduleView):
    file: str
    """The task file, with secrets masked."""
    batches: list[ScheduledBatch]
    """The last ten batches, the latest first."""


class ReadDigest(Request):
    """Show what needs you, failed and is ready"""

    since: Amount = None
    """How far to look back. By default, 24h."""
    labels: Labels = []
    """Take only the boxes with this KEY=VALUE."""


class Assumption(Reply):
    """A question that its owner did not answer in time, and the answer that was assumed."""

    question: str
    assumed: str


class DigestEntry(BoxView):
    ask: str | None
    """The id of the box's oldest open question."""
    asks_for_approval: bool
    """Whether that question is the agent's plan."""
    files: int | None
    outputs: list[str]
    """The paths of the first few outputs."""
    check_output: str | None
    """The end of the check's output, if it failed."""
    failure_lines: list[str]
    """The lines that say what failed, in the output of the command, check, push or other step that did."""
    seconds: float | None
    """How long the task has run, in all its attempts."""
    base_fails: bool
    """Whether that check fails without the work too."""
    check: Literal["passed", "passed in place", "not checked"] | None
    """How the work was checked. Only a task that is done has this."""
    review: Review | None
    check_files: list[str]
    """The first few tests, and files that define the check, that the work has changed."""
    commit: str | None
    """The commit that a fetch gives, and that the check ran on."""
    question: str | None
    """The question with which the agent's last message ends."""
    assumed: list[Assumption]
    notices: list[str]
    """What the owner should know of the check, or of the branch."""
    branch: str | None
    repository: str | None
    pushed: bool
    pushed_branch: str | None
    batch: str | None


class Digest(Reply):
    since: Moment
    needs_you: list[DigestEntry] = []
    failed: list[DigestEntry] = []
    stopped: list[DigestEntry] = []
    """The tasks that were cancelled."""
    changes_requested: list[DigestEntry] = []
    """The tasks that are done, but whose reviewer asks for changes."""
    ready: list[DigestEntry] = []
    unchanged: list[DigestEntry] = []
    working: list[DigestEntry] = []
    failed_schedules: list[ScheduleView] = []
    failing_forges: list[ForgeView] = []
    """The forges whose last call failed. Their pull requests and issues wait meanwhile."""
    skipped_tasks: list[SkippedTask] = []
    """The latest skip of each scheduled task that was skipped in this period."""
    cost_usd: float = 0
    """What the listed boxes cost, without the share of `unpriced_models`."""
    unpriced_models: list[str] = []


class ReadUsage(Request):
    """Show the tokens and dollars spent"""

    since: Amount = None
    """How far to look back. By default, 30d."""
    month: str | None = None
    """Or one month, as YYYY-MM, in UTC."""
    by: Names = []
    """Any of day, model, box, project, label:KEY and user, with commas. By default, model."""
    csv: Annotated[bool, Only(Door.CLI)] = False
    """Print CSV, for a spreadsheet."""


class Spent(Reply):
    """Tokens and their cost. As a row, it also has a field for each key of `by`."""

    model_config = ConfigDict(extra="allow")
    tokens: dict[str, int]
    cost_usd: float
    """The cost, without the share of `unpriced_models`."""
    unpriced_models: list[str]


class Spending(Spent):
    """What was spent in a period. Its own figures are the totals of its rows."""

    since: Moment
    until: Moment
    by: list[str]
    rows: list[Spent]
