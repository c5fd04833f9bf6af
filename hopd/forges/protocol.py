"""What hopd asks of a forge. GitHub, GitLab and Gitea each implement `Forge`, and pass one conformance suite.

Any call may raise a `ForgeError`. Every write can be repeated, after a failure or a crash, without doubling its effect.
Times are seconds since 1970, by the forge's clock. Comments, reviews and issues come without the text that the forge
hides from its readers. Text is sent as it is given, so an agent's words must first be masked, and then `defused`.
"""

from dataclasses import dataclass
from enum import StrEnum
from typing import NewType, Protocol

Repository = NewType("Repository", str)
"""A repository's path on its forge, such as "me/app". On GitLab it may have more than two parts."""


@dataclass(frozen=True)
class Account:
    id: int
    login: str


NOBODY = Account(0, "ghost")
"""Stands for an account that has been deleted. It can write to nothing."""


class PullState(StrEnum):
    OPEN = "open"
    MERGED = "merged"
    CLOSED = "closed"


@dataclass(frozen=True, kw_only=True)
class Proposal:
    """A pull request that is to be opened, from one branch of a repository to another."""

    branch: str
    base: str
    title: str
    body: str
    is_draft: bool = False


@dataclass(frozen=True, kw_only=True)
class PullRequest:
    number: int
    url: str
    state: PullState
    title: str
    body: str
    is_draft: bool
    branch: str
    head_commit: str
    base: str
    is_from_fork: bool
    has_conflict: bool | None
    """Whether it conflicts with its base, or None if the forge does not say. Only `pull_request` is sure to ask.

    Gitea also reports a conflict for the moment in which it is checking for one, so `Watcher` looks twice.
    """
    updated_at: float


@dataclass(frozen=True, kw_only=True)
class Comment:
    id: str
    """No other comment or review in the repository has this id."""
    author: Account
    body: str
    created_at: float
    updated_at: float
    path: str | None = None
    """The file that the comment is on, if any."""
    line: int | None = None


class Verdict(StrEnum):
    APPROVED = "approved"
    CHANGES_REQUESTED = "changes_requested"
    COMMENTED = "commented"
    DISMISSED = "dismissed"


@dataclass(frozen=True, kw_only=True)
class Review:
    """A review that has been submitted. One that its author is still writing is never returned."""

    id: str
    author: Account
    verdict: Verdict
    body: str
    submitted_at: float
    comments: tuple[Comment, ...]


@dataclass(frozen=True)
class Conversation:
    """All that has been said on a pull request, by anyone, oldest first. Each comment is in one place only.

    On GitLab a comment moves into a review when its author gives a verdict. It keeps its id.
    """

    reviews: tuple[Review, ...]
    comments: tuple[Comment, ...]


class JobState(StrEnum):
    PENDING = "pending"
    PASSED = "passed"
    FAILED = "failed"
    IGNORED = "ignored"
    """The job was skipped or cancelled, waits for a person, or is allowed to fail."""


@dataclass(frozen=True, kw_only=True)
class Job:
    """The latest run of one CI job on a commit, or a status that an outside service has reported."""

    id: str
    """A job that is run again gets a new id."""
    name: str
    """The same job has the same name on another commit."""
    commit: str
    state: JobState
    url: str
    summary: str


@dataclass(frozen=True)
class FailedStep:
    name: str
    """The step's name, or "" if the forge does not say which step failed."""
    log: str
    """The end of the step's output, as plain text. It is empty if the forge does not have it."""


@dataclass(frozen=True)
class IssueText:
    title: str
    body: str
    comments: tuple[Comment, ...]
    """The comments that were there when the label was added, less any that a stranger has edited since."""


@dataclass(frozen=True, kw_only=True)
class LabelledIssue:
    number: int
    url: str
    labeller: Account
    """Who last added the label. The caller must check that they can write to the repository."""
    labelled_at: float
    text: IssueText | None
    """What the labeller saw. Of later changes, it can hold only those by someone who can write to the repository.

    It is None if a stranger may have changed the issue since, and the forge does not give the earlier text. Adding
    the label again mends that.
    """


@dataclass
class Traffic:
    """Counts of one client's requests."""

    succeeded: int = 0
    charged: int = 0
    """Those that count against the forge's hourly limit."""


class Forge(Protocol):
    """One forge, as one token sees it. Keep a client for as long as its token, since it caches replies."""

    @property
    def traffic(self) -> Traffic: ...

    async def account(self) -> Account:
        """Returns the account that the token belongs to."""

    async def default_branch(self, repository: Repository) -> str: ...

    async def branch_head(self, repository: Repository, branch: str) -> str:
        """Returns the commit that the branch is at."""

    async def can_write(self, repository: Repository, account: Account) -> bool:
        """Returns whether the account may push to the repository. Raises if the token may not find that out."""

    async def find_pull_request(self, repository: Repository, branch: str) -> PullRequest | None:
        """Returns the open pull request from that branch of the repository itself, and never one from a fork."""

    async def open_pull_request(self, repository: Repository, proposal: Proposal, key: str) -> PullRequest:
        """Opens a pull request, unless the branch has an open one, or one was opened with this key and has closed."""

    async def request_review(self, repository: Repository, number: int, login: str) -> None:
        """Adds a reviewer. This is a call of its own, so that a mistyped name cannot cost the pull request."""

    async def update_pull_request(
        self, repository: Repository, number: int, *, body: str | None = None, base: str | None = None
    ) -> None: ...

    async def pull_request(self, repository: Repository, number: int) -> PullRequest: ...

    async def updated_pull_requests(self, repository: Repository, since: float | None) -> dict[int, float]:
        """Returns when pull requests were last updated, by number: the latest few, and up to 500 back to `since`.

        A comment, a review, a push and a change of state are updates. A CI result or a new conflict is not.
        """

    async def conversation(self, repository: Repository, number: int) -> Conversation: ...

    async def post_comment(self, repository: Repository, number: int, body: str, key: str) -> Comment:
        """Comments on a pull request. If the token's account has already done so with this key, returns that one."""

    async def jobs(self, repository: Repository, commit: str) -> list[Job]: ...

    async def failed_step(self, repository: Repository, job: Job) -> FailedStep: ...

    async def labelled_issues(self, repository: Repository, label: str) -> dict[int, float]:
        """Returns when each open issue with the label was last updated, by number. Pull requests are left out."""

    async def labelled_issue(self, repository: Repository, number: int, label: str) -> LabelledIssue | None:
        """Returns the issue as it was labelled, or None if it is closed, or nobody is known to have labelled it."""
