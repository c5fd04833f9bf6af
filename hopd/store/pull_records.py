"""The rows of the pull requests that hopd follows, and of the issues that it has looked at."""

from typing import Annotated, Literal

from pydantic import BaseModel

from hopd.store.records import FROM_JSON, Record

ABOUT_A_PULL_REQUEST = "pull request"
"""The subject of the question that the daemon asks when a pull request has used up its rounds."""


class News(BaseModel):
    """Something on a pull request that the agent is to act on."""

    headline: str
    """A sentence that says what to do. It holds no text from the forge but names."""
    text: str
    """The review, comment or log, with secrets masked."""
    commit: str | None = None
    """For a failed job or a conflict: the commit that it is about. It lapses when the branch moves on."""


class Pull(Record):
    """A pull request that a task has opened or worked on. It outlasts the task, for the next run of a schedule."""

    table = "pulls"
    id: str
    user_id: int
    workspace: str
    git_url: str
    host: str
    repository: str
    number: int
    url: str
    branch: str
    base: str
    state: Literal["open", "merged", "closed"] = "open"
    box_id: str | None = None
    """The box whose task follows the pull request."""
    schedule: str | None = None
    key_in_schedule: str | None = None
    is_followed: bool = True
    """False once the owner has said that news is to start no more follow-ups."""
    since: float = 0
    """What was said up to this time, by the forge's clock, is not news."""
    read_up_to: float = 0
    handled: Annotated[list[str], FROM_JSON] = []
    """The ids of the reviews, comments and failures that have been dealt with, and of hopd's own comments."""
    news: Annotated[list[News], FROM_JSON] = []
    """What waits for the next follow-up."""
    notices: Annotated[list[str], FROM_JSON] = []
    why_news_waits: str = ""
    rounds: int = 0
    extra_rounds: int = 0
    """The rounds that the owner has allowed beyond --pr-rounds."""
    ask_id: str | None = None
    """The question about more rounds, while that waits for its answer."""
    round_attempt: int | None = None
    """The attempt that the forge started, until that has had its reply."""
    reply_attempt: int | None = None
    """The attempt that a comment is owed for. The comment is posted once the task is no longer at work."""
    commit_before_round: str | None = None
    """The commit that the task had pushed when the forge last started a follow-up."""
    conflicting_commit: str | None = None
    """The pull request's latest commit, if that conflicts with the base."""
    failed_jobs: Annotated[list[str], FROM_JSON] = []
    """The names of the first few CI jobs that have failed on the pull request's latest commit."""

    @property
    def shown_notices(self) -> list[str]:
        """What the owner should know. A conflict or a failed job is named for as long as it lasts."""
        notices = list(self.notices)
        if self.state == "open" and self.conflicting_commit:
            notices.append(f"its pull request conflicts with {self.base}")
        if self.state == "open" and self.failed_jobs:
            notices.append(f"CI fails on its pull request, in {', '.join(self.failed_jobs)}")
        if self.news and self.why_news_waits:
            notices.append(f"news waits: {self.why_news_waits}")
        return notices


class LabelledIssueRecord(Record):
    """An issue that has a project's `issue_label`. Its row stays, so that the issue never becomes a task twice."""

    table = "labelled_issues"
    user_id: int
    host: str
    repository: str
    number: int
    project: str
    updated_at: float = 0
    """When the issue had last been updated, as of the last time that it was dealt with."""
    labelled_at: float | None = None
    """When the label was added that made a task, or None if none has."""
    box_id: str | None = None
    notice: str = ""
    """Why the issue has not become a task."""
