"""The rows that hold a delegated task and its history.

A `Task` never changes, except that the steps which it left to a project follow that project, and that `push --pr` adds
its options. `Attempt`s and `Save`s are only added, and stay until the box is purged. The task's `Errand` says what the
daemon is doing with it now, and is the only row that is written again and again.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import BaseModel

from box_guest.agents import SHELL
from hopd.api.pull_requests import USUAL_ROUNDS
from hopd.api.receipts import Output
from hopd.api.reviews import Review, ReviewVerdict
from hopd.api.tasks import PlanOptions
from hopd.api.vocabulary import AttemptKind, Status
from hopd.store.combinations import Combination
from hopd.store.records import AS_STORED, FROM_JSON, Options, Record


class Plan(PlanOptions):
    """The steps and settings around a task's run, such as its clone, its set-up and its push."""

    model_config = AS_STORED
    # These drop the limits that they have in a request. Masking a secret can make a command longer.
    setup: str | None = None
    then: str | None = None
    retries: int = 0
    on_pr: int | None = None
    pr_reviewer: list[str] = []
    pr_rounds: int = USUAL_ROUNDS
    answer_within: float | None = None
    stall: float | None = None
    from_project: list[str] = []
    """Those of the options for the machine and the check that the task left to its project."""
    own_variables: list[str] = []
    """The names in the task's own --env. Its other variables are its project's."""
    plans_first: bool = False
    """Whether the agent's plan has to be approved before it may do the work."""
    only_prepares: bool = False
    """Whether the task is there only to prepare its project's machine, for a caller who is watching."""
    issue: int | None = None
    """The number of the issue that the task was made of, which its pull request closes."""

    @property
    def has_a_pull_request(self) -> bool:
        return self.pr or self.on_pr is not None

    @property
    def has_steps(self) -> bool:
        """Whether a new machine needs a clone, a fetch or a set-up before the work can begin."""
        return bool(self.repo or self.ref or self.setup)


class Task(Record):
    table = "tasks"
    box_id: str
    user_id: int
    key: str | None
    schedule: str | None = None
    """The name of the schedule that started the task. It stays when that schedule is set anew or removed."""
    key_in_schedule: str | None = None
    """The task's key in that schedule's file, without the time stamp. Unlike `key`, every copy has it."""
    batch_id: str | None
    after_box: str | None = None
    """The id of the box whose task has to succeed first."""
    agent: str
    keep: bool
    branch: str
    """The name of the task's branch, which stays the same if the box is restored under another name."""
    text: str
    sealed_text: bytes | None = None
    plan: Annotated[Plan, FROM_JSON] = Plan()
    sealed_plan: bytes | None = None
    idempotency_key: str | None = None
    """The key of the HTTP request that made the task. All the tasks of that request have it."""
    request_digest: str | None = None


class Seed(BaseModel):
    """What an attempt begins with in place of a parent's save. `fleet/saves/seeds.py` stores its files."""

    conversation: str | None = None
    step: int | None = None
    """For a rewind, the step after which the work is brought back. Any other seed has only a conversation."""
    base_commit: str | None = None
    notice: str = ""
    """What the agent is told of the change."""


class Comment(BaseModel):
    """What an owner has written under one line of a diff. A remark about the whole change has no path."""

    path: str = ""
    kind: Literal["added", "removed", "same"] = "same"
    number: int = 0
    quote: str = ""
    text: str


class Attempt(Record):
    table = "attempts"
    box_id: str
    number: int
    kind: AttemptKind
    parent: int | None
    """The number of the attempt whose work and conversation this one goes on from."""
    prompt: str
    sealed_prompt: bytes | None = None
    options: Annotated[Options, FROM_JSON]
    timeout: float | None
    check_command: str | None
    sealed_check: bytes | None = None
    retries_used: int = 0
    notice: str = ""
    """The box's remark about the working folder, such as that the home has several repositories."""
    created_at: float
    outcome: Status | None = None
    reason: str = ""
    ended_at: float | None = None
    base_fails: bool | None = None
    """Whether a check that failed also fails without the work. None if that was not tried."""
    base_key: str | None = None
    """A key for the starting point and the check. Attempts with the same key share their `base_fails`."""
    review: Annotated[Review | None, FROM_JSON] = None
    """The latest review of the attempt's work."""
    comments: Annotated[list[Comment], FROM_JSON] = []
    """The comments that the owner has sent about the attempt's work, with secrets masked."""
    is_planning: bool = False
    """Whether the agent is only to plan. Nothing that such an attempt writes is part of the work."""
    seed: Annotated[Seed | None, FROM_JSON] = None

    @property
    def is_a_rewind(self) -> bool:
        return self.seed is not None and self.seed.step is not None

    @property
    def needs_changes(self) -> bool:
        return self.review is not None and self.review.verdict is ReviewVerdict.CHANGES_REQUESTED


class LeftoverKind(StrEnum):
    LFS = "lfs"
    """The work has large files, which a push carries and a save cannot."""
    EVERYTHING = "everything"
    """The save failed, so all of the work is left over."""
    UNFINISHED = "unfinished"
    """A merge, a rebase or a conflict is unfinished. The branch may have conflict markers."""
    WORKTREE = "worktree"
    ASIDE = "aside"
    """The work is in a stash, on another branch or on no branch."""
    OTHER = "other"


class Leftover(BaseModel):
    """Work that only a box's disk holds."""

    text: str
    kind: LeftoverKind = LeftoverKind.OTHER


class Save(Record):
    """A summary of an attempt's saved work, with secrets masked. `fleet/saves/save_files.py` stores the work itself."""

    table = "saves"
    box_id: str
    attempt: int
    saved_at: float | None
    files: Annotated[list[dict[str, str]] | None, FROM_JSON] = None
    """The path and the kind of change of each changed file, up to a limit. It is None if the save failed."""
    outputs: Annotated[list[Output], FROM_JSON] = []
    commits: Annotated[list[dict[str, str]], FROM_JSON] = []
    repository: str | None = None
    base_commit: str | None = None
    head_commit: str | None = None
    has_origin: bool | None = None
    stragglers: bool = False
    """Whether a process that the run had started was still running at the time of the save."""
    leftovers: Annotated[list[Leftover], FROM_JSON] = []
    file_count: int = 0
    """The number of files that the patch changes. `files` lists only the first of them."""
    check_files: Annotated[list[str], FROM_JSON] = []
    """The changed files that are tests, or that define the check."""
    left_out: Annotated[list[str], FROM_JSON] = []
    """The files that were uncommitted before the run, and are kept out of the branch although the run touched them."""
    other_repositories: Annotated[list[str], FROM_JSON] = []
    """The folders of the repositories, other than the main one, that also have work."""
    may_have_a_hook: bool = True
    pushed_by_the_run: Annotated[list[str], FROM_JSON] = []
    """The commits that the run itself pushed to the task's branch, and that a later push may therefore replace."""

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
    """Takes the place of QUEUED and PREPARING when the box is still there."""
    RUNNING = "running"
    SAVING = "saving"
    PARKED = "parked"
    """The task is waiting for its usage limit to be reset."""
    CHECKING = "checking"
    IN_REVIEW = "in review"
    PUBLISHING = "publishing"
    INSPECTING = "reviewing"
    """The runner is looking for what has changed since the save, or outside the working folder."""
    CLOSING = "closing"
    FINISHED = "finished"


Visit = Literal["", "before", "during", "after"]


class Errand(Record):
    """One trip of a task through the phases: to make an attempt, or to push or review an earlier one's work."""

    table = "errands"
    box_id: str
    user_id: int
    number: int = 1
    """A number that goes up with each new errand, so that nothing begun for an earlier errand can change this one."""
    attempt: int = 1
    only_pushes: bool = False
    reviewer: Annotated[Options | None, FROM_JSON] = None
    """How to start the reviewer, if the errand is only a review. It then keeps the outcome of the one before it."""
    no_verify: bool = False
    """Whether the push is made whatever a hook says, and whatever secrets the work holds."""
    phase: Phase = Phase.QUEUED
    cancelled: bool = False
    failure: str = ""
    """The reason why a step could not be done, or empty if none has failed."""
    resume_at: float | None = None
    makes_a_machine: bool = True
    rebuilding: bool = False
    """Whether the new machine for a later attempt is not ready yet.

    Nobody may enter such a machine, and it is never kept.
    """
    restores: int | None = None
    """The number of the attempt whose save the new machine is given."""
    notice: str = ""
    """A message saying that the new machine is not made from what the first one was, or else empty."""
    start_id: str | None = None
    """The id of the task's start: the snapshot that its machines are copies of.

    The snapshot is kept for some days after the task has ended.
    """
    prepared_id: str | None = None
    """The id of a snapshot of the present machine after its clone and set-up. Clean machines are copies of it."""
    setup_runs_once: bool = False
    """Whether the set-up cannot be repeated: it failed when it was run a second time, with and without the work."""
    leads: bool = False
    """Whether the task is bringing its project's prepared machine up to date, while the project's others wait."""
    from_scratch: bool = False
    """Whether the machine is to be cloned and set up from nothing, although the project has a prepared one."""
    starts_over: bool = False
    """Whether the present machine is being thrown away, because its set-up no longer fits the commit."""
    shares_a_failure: bool = False
    """Whether `failure` is another task's, of which the owner has been told already."""
    source_box: str | None = None
    """The box that the start was taken from, if any. It is used when the start is gone."""
    source_snapshot: str | None = None
    """The snapshot that the start was taken from, if any. It is used when the start is gone."""
    visited: Visit = ""
    """When someone was in the box, relative to the task's work, or empty if nobody was.

    What they wrote `during` the work is saved, if it is in the working folder.
    """
    unsaved: Annotated[list[Leftover], FROM_JSON] = []
    """The work that only the box's disk holds at present."""
    pushed_commit: str | None = None
    fetched_commit: str | None = None
    remote_branch: str | None = None
    """The branch of origin that the task pushes to. If None, that has the name of the task's own branch."""
    their_commit: str | None = None
    """The last commit that someone else is known to have pushed there. No push may drop it."""
    is_behind: bool = False
    """Whether this errand's push found commits there that the work lacks."""
    pull_id: str | None = None
    is_proposed: bool = False
    """Whether this errand's work is in the task's pull request."""
    combination: Annotated[Combination | None, FROM_JSON] = None
    """How far the task has come, if `merge` made it."""
    outcome: Status | None = None
    changed_nothing: bool = False
    """Whether the task is done, but has no work to show."""
    needs_changes: bool = False
    """Whether the task is done, but its reviewer asks for changes."""
    reason: str = ""
    ended_at: float | None = None

    @property
    def is_abandoned(self) -> bool:
        """Whether the errand was cancelled or a step failed. No run is then started, but what was done is saved."""
        return self.cancelled or bool(self.failure)

    @property
    def why_unsaved(self) -> str:
        return "; ".join(leftover.text for leftover in self.unsaved)

    def followed_by(self, **changes: object) -> "Errand":
        """Returns the next errand.

        The new errand keeps what is known of the box and the branch, and by default has the same machine.
        """
        lasting = {
            "box_id",
            "user_id",
            "attempt",
            "start_id",
            "source_box",
            "source_snapshot",
            "visited",
            "unsaved",
            "pushed_commit",
            "fetched_commit",
            "remote_branch",
            "their_commit",
            "pull_id",
            "combination",
            "prepared_id",
            "setup_runs_once",
        }
        fresh = {"number": self.number + 1, "phase": Phase.REOPENING, "makes_a_machine": False}
        return Errand.model_validate(self.model_dump(include=lasting) | fresh | changes)


@dataclass(frozen=True)
class Delegation:
    """A task, together with the records that say how it stands."""

    task: Task
    errand: Errand
    attempt: Attempt
    """The attempt that the errand is for."""
    save: Save | None
    """The task's latest save, which may be an earlier attempt's."""

    @property
    def agents_options(self) -> Options | None:
        """The options with which the task's agent was last started, or None if the task is a command."""
        return (
            None if self.task.agent == SHELL else self.attempt.options.model_copy(update={"agent_cli": self.task.agent})
        )

    def as_a_review_ends(self, now: float) -> dict[str, object]:
        """Returns the changes that finish an errand which was only a review."""
        outcome = self.errand.outcome
        return {
            "phase": Phase.FINISHED,
            "cancelled": outcome is Status.CANCELLED,
            "needs_changes": outcome is Status.DONE and self.attempt.needs_changes,
            "ended_at": now,
        }

    @property
    def branch_on_origin(self) -> str:
        return self.errand.remote_branch or self.task.branch
