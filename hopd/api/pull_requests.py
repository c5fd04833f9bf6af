"""A task's pull request, and the branches that `merge` combines."""

from typing import Annotated, Literal

from pydantic import Field

from hopd.api.fields import Names, Reply, Request

MAX_ROUNDS = 100
USUAL_ROUNDS = 5
MAX_REVIEWERS = 15


class PullRequestOptions(Request):
    pr: bool = False
    """Push good work, open a pull request, and follow it."""
    pr_draft: bool = False
    """Open it as a draft."""
    pr_base: str | None = None
    """The branch that it is to be merged into. By default, the one that the task started from."""
    pr_reviewer: Names = []
    """Ask this account for a review."""
    pr_rounds: Annotated[int, Field(ge=0, le=MAX_ROUNDS)] = USUAL_ROUNDS
    """Let the forge start this many follow-ups before you are asked."""


class PullRequestView(Reply):
    url: str
    number: int
    state: Literal["open", "merged", "closed"]
    rounds: int
    """How many follow-ups the forge has started."""
    is_followed: bool
    """Whether news on it starts a follow-up of this task. That ends when it closes, or another task takes it over."""
    notices: list[str]
    """What is unresolved there: a conflict, failed CI jobs, and recent news that hopd has not acted on."""

    def in_words(self) -> str:
        return f"pull request {self.number} is {self.state}: {self.url}"


class MergedBranch(Reply):
    """One of the tasks that `merge` was given."""

    name: str
    commit: str | None
    state: Literal["merged", "left out", "pending"]
    reason: str
    """Why it was left out."""
