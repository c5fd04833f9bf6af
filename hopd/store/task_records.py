"""The rows that hold a delegated task and its history.

A `Task` never changes. `Attempt`s and `Save`s are only added, and stay until the box is purged. The task's `Errand`
says what the daemon is doing with it now, and is the only row that is written again and again.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel

from hopd.store.records import FROM_JSON, Options, Record, Status


class Plan(BaseModel):
    """What a task does around its run."""

    repo: str | None = None
    ref: str | None = None
    setup: str | None = None
    check_in_place: bool = False
    retries: int = 0
    push: bool = False
    then: str | None = None
    wait_for_limit: bool = False
    answer_within: float | None = None
    stall: float | None = None


class Task(Record):
    table = "tasks"
    box_id: str
    user_id: int
    key: str | None
    batch_id: str | None
    agent: str
    keep: bool
    branch: str
    """The name of its branch, which stays the same if the box is restored under another name."""
    text: str
    sealed_text: bytes | None = None
    plan: Annotated[Plan, FROM_JSON] = Plan()
    sealed_plan: bytes | None = None


class AttemptKind(StrEnum):
    FIRST = "first"
    RETRY = "retry"
    """The task again from its beginning, in a new machine and a new conversation."""
    FOLLOW_UP = "follow-up"
    FIX = "fix"
    """A failed check was handed back to the agent, under --retries."""
    RESUME = "resume"
    """A usage limit was waited out, under --wait-for-limit."""
    BY_HAND = "by-hand"
    """A push found that someone had changed the work in the kept box. Such an attempt has no run of the agent."""


class Attempt(Record):
    table = "attempts"
    box_id: str
    number: int
    kind: AttemptKind
    parent: int | None
    """The attempt whose work and conversation it goes on from."""
    prompt: str
    sealed_prompt: bytes | None = None
    options: Annotated[Options, FROM_JSON]
    timeout: float | None
    check_command: str | None
    sealed_check: bytes | None = None
    retries_used: int = 0
    notice: str = ""
    """What the box said of its working folder, such as that the home has several repositories."""
    created_at: float
    outcome: Status | None = None
    reason: str = ""
    ended_at: float | None = None
    base_fails: bool | None = None
    """Whether a check that failed also fails without the work. None if that was not tried."""
    base_key: str | None = None
    """Attempts with the same key share that verdict."""


class LeftoverKind(StrEnum):
    LFS = "lfs"
    """Large files, which a push carries and a save cannot."""
    EVERYTHING = "everything"
    """The save failed."""
    UNFINISHED = "unfinished"
    """A merge, a rebase or a conflict. The branch may have its markers."""
    WORKTREE = "worktree"
    ASIDE = "aside"
    """In a stash, on another branch or on none."""
    OTHER = "other"


class Leftover(BaseModel):
    """Work that only a box's disk holds."""

    text: str
    kind: LeftoverKind = LeftoverKind.OTHER


class Output(BaseModel):
    """A file that a run made in its home, outside any repository."""

    path: str
    """From the home."""
    size: int


class Save(Record):
    """What is shown of an attempt's saved work, with its secrets masked. `fleet/saves/save_files.py` has the work."""

    table = "saves"
    box_id: str
    attempt: int
    saved_at: float | None
    files: Annotated[list[dict[str, str]] | None, FROM_JSON] = None
    """None if the save failed."""
    outputs: Annotated[list[Output], FROM_JSON] = []
    commits: Annotated[list[dict[str, str]], FROM_JSON] = []
    repository: str | None = None
    base_commit: str | None = None
    head_commit: str | None = None
    has_origin: bool | None = None
    stragglers: bool = False
    """A process that the run had started was still there."""
    leftovers: Annotated[list[Leftover], FROM_JSON] = []
    file_count: int = 0
    """Of all that its patch changes, where `files` lists only the first."""
    check_files: Annotated[list[str], FROM_JSON] = []
    """Those of them that are tests, or define the check."""
    left_out: Annotated[list[str], FROM_JSON] = []
    """What was there uncommitted before the run, and is kept out of the branch although the run touched it."""
    other_repositories: Annotated[list[str], FROM_JSON] = []
    """Those that have work too."""
    may_have_a_hook: bool = True

    @property
    def has_failed(self) -> bool:
        return self.files is None

    @property
    def branch_is_empty(self) -> bool:
        return not (self.has_failed or self.file_count)

    @property
    def changed_nothing(self) -> bool:
        return self.branch_is_empty and not (self.outputs or self.other_repositories)


class Phase(StrEnum):
    QUEUED = "queued"
    PREPARING = "preparing"
    REOPENING = "reopening"
    """In place of those two, in a box that is still there."""
    RUNNING = "running"
    SAVING = "saving"
    PARKED = "parked"
    """Until its usage limit is reset."""
    CHECKING = "checking"
    PUBLISHING = "publishing"
    REVIEWING = "reviewing"
    """Looking for what has changed since the save, or outside the folder."""
    CLOSING = "closing"
    FINISHED = "finished"


Visit = Literal["", "before", "during", "after"]


class Errand(Record):
    """One trip of a task through the phases: to make an attempt, or to push the work of an earlier one."""

    table = "errands"
    box_id: str
    user_id: int
    number: int = 1
    """Goes up with each new errand, so that nothing which was begun for an earlier one can change this one."""
    attempt: int = 1
    only_pushes: bool = False
    no_verify: bool = False
    """Its push is made whatever a hook says, and whatever secrets it holds."""
    phase: Phase = Phase.QUEUED
    cancelled: bool = False
    failure: str = ""
    """Why a step could not be done."""
    resume_at: float | None = None
    makes_a_machine: bool = True
    rebuilding: bool = False
    """The new machine is not ready for a later attempt yet. Nobody may enter it, and it is never kept."""
    restores: int | None = None
    """The attempt whose save the new machine is given."""
    notice: str = ""
    """Says so if the new machine is not made of what the first one was."""
    start_id: str | None = None
    """The snapshot that the task's machines are copies of. It is kept for some days after the task has ended."""
    prepared_id: str | None = None
    """A snapshot of the present machine after its clone and set-up, of which its clean machines are copies."""
    setup_runs_once: bool = False
    """The set-up has failed when it was run a second time, with or without the work."""
    source_box: str | None = None
    source_snapshot: str | None = None
    """What the start was taken from, for when the start is gone."""
    visited: Visit = ""
    """When someone was in the box. What they wrote `during` its work is saved, if it is in the working folder."""
    unsaved: Annotated[list[Leftover], FROM_JSON] = []
    """What only the box's disk holds now."""
    pushed_commit: str | None = None
    fetched_commit: str | None = None
    outcome: Status | None = None
    changed_nothing: bool = False
    """It is done, and has no work to show for that."""
    reason: str = ""
    ended_at: float | None = None

    @property
    def is_abandoned(self) -> bool:
        """If so no run is started, but what has been done is still saved."""
        return self.cancelled or bool(self.failure)

    @property
    def why_unsaved(self) -> str:
        return "; ".join(leftover.text for leftover in self.unsaved)

    def followed_by(self, **changes: object) -> "Errand":
        """The next errand. It keeps what is known of the box and the branch, and by default has the same machine."""
        lasting = {"box_id", "user_id", "attempt", "start_id", "source_box", "source_snapshot"}
        lasting |= {"visited", "unsaved", "pushed_commit", "fetched_commit", "prepared_id", "setup_runs_once"}
        fresh = {"number": self.number + 1, "phase": Phase.REOPENING, "makes_a_machine": False}
        return Errand.model_validate(self.model_dump(include=lasting) | fresh | changes)


@dataclass(frozen=True)
class Delegation:
    """A task as it stands."""

    task: Task
    errand: Errand
    attempt: Attempt
    """The errand's."""
    save: Save | None
    """The latest, which may be an earlier attempt's."""
