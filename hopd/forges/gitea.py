"""The client for Gitea and Forgejo."""

import re
from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel, RootModel

from hopd.forges.common import (
    IssueComment,
    Line,
    User,
    account_of,
    has_label,
    is_far_enough_back,
    segment,
    segments,
    shown,
)
from hopd.forges.errors import ForgeNotFoundError, ForgeRefusedError
from hopd.forges.github_style import GitHubStyleForge, Issue, Label, ListedIssue, Pull, Update, path_of
from hopd.forges.http import Dialect
from hopd.forges.protocol import (
    Account,
    Comment,
    Conversation,
    FailedStep,
    IssueText,
    Job,
    JobState,
    LabelledIssue,
    Proposal,
    PullRequest,
    Repository,
    Review,
    Verdict,
)
from hopd.forges.text import as_shown

# Gitea has no limit on requests. Its operator may have set a smaller size of page than is asked for.
DIALECT = Dialect(
    headers={"Accept": "application/json"},
    page_size_parameter="limit",
    page_size=50,
    links_pages=False,
    uncharged_statuses=range(1000),
)
_VERDICTS = {"APPROVED": Verdict.APPROVED, "REQUEST_CHANGES": Verdict.CHANGES_REQUESTED, "COMMENT": Verdict.COMMENTED}
_STATUSES = {
    "pending": JobState.PENDING,
    "success": JobState.PASSED,
    "failure": JobState.FAILED,
    "error": JobState.FAILED,
}
_JOB_PAGE = re.compile(r"/actions/runs/\d+/jobs/\d+\Z")
_MOST_CLOSED = 100
_LABELLING_TAKES = 1
"""Adding a label also updates the issue, and the clock may have moved to the next second between the two."""


class _Commit(BaseModel):
    id: Line


class _Branch(BaseModel):
    commit: _Commit


class _Review(BaseModel):
    id: int
    user: User | None
    body: str
    state: str
    dismissed: bool
    comments_count: int
    submitted_at: datetime


class _LineComment(IssueComment):
    path: Line
    position: int
    """The line in the new file, or 0 if the comment is on a line that was removed."""
    original_position: int


class _Status(BaseModel):
    id: int
    context: Line
    status: str
    description: Line
    target_url: Line


class _Statuses(BaseModel):
    statuses: list[_Status] | None


class _Event(BaseModel):
    type: str
    user: User | None
    body: str
    """For a label's event, this is "1" if the label was added."""
    created_at: datetime
    label: Label | None = None
    old_title: str = ""


class _Timeline(RootModel[list[_Event] | None]):
    """An empty page of a timeline is null."""


class Gitea(GitHubStyleForge):
    async def branch_head(self, repository: Repository, branch: str) -> str:
        return (await self._http.get(f"{path_of(repository)}/branches/{segments(branch)}", _Branch)).commit.id

    async def can_write(self, repository: Repository, account: Account) -> bool:
        try:
            return await super().can_write(repository, account)
        except ForgeRefusedError as error:
            if error.status != 403:
                raise
        # Only an admin of the repository may ask about someone else. Those who can be assigned to an issue are just
        # the writers, except in an organisation, where they include teams that can only read.
        if await self._has_teams(repository):
            raise ForgeRefusedError(
                f"the token may not ask who can write to {repository}", "make its account an admin of that repository"
            )
        assignees = await self._http.get(f"{path_of(repository)}/assignees", list[User])
        return any(user.id == account.id for user in assignees)

    async def _has_teams(self, repository: Repository) -> bool:
        try:
            await self._http.get(f"{path_of(repository)}/teams", object)
        except ForgeRefusedError as error:
            return error.status != 405  # This is Gitea's answer for a repository that a person owns.
        return True

    async def _pull_requests_from(self, repository: Repository, branch: str) -> list[PullRequest]:
        # Gitea cannot search by branch. The open ones are read first, so that one which closes meanwhile is seen.
        path = f"{path_of(repository)}/pulls"
        pulls = await self._http.get_all(path, Pull, {"state": "open", "sort": "oldest"})
        pulls += await self._http.get_pages(
            path,
            list[Pull],
            list,
            {"state": "closed", "sort": "recentupdate"},
            is_enough=lambda found: len(found) >= _MOST_CLOSED,
        )
        return [_as_pull_request(pull) for pull in pulls]

    async def _pull_request(self, repository: Repository, number: int) -> PullRequest:
        return _as_pull_request(await self._http.get(f"{path_of(repository)}/pulls/{number}", Pull))

    async def _create_pull_request(self, repository: Repository, proposal: Proposal) -> PullRequest:
        title = f"WIP: {proposal.title}" if proposal.is_draft else proposal.title
        fields = {"head": proposal.branch, "base": proposal.base, "title": title, "body": proposal.body}
        pull = await self._http.write("POST", f"{path_of(repository)}/pulls", fields, Pull)
        return _as_pull_request(pull)

    async def updated_pull_requests(self, repository: Repository, since: float | None) -> dict[int, float]:
        updates: list[Update] = await self._http.get_pages(
            f"{path_of(repository)}/pulls",
            list[Update],
            list,
            {"state": "all", "sort": "recentupdate"},
            is_enough=lambda found: is_far_enough_back([update.updated_at for update in found], since),
        )
        return {update.number: update.updated_at.timestamp() for update in updates}

    async def _comments(self, repository: Repository, number: int) -> list[Comment]:
        # This list and that of a review's comments have no pages.
        comments = await self._http.get(f"{path_of(repository)}/issues/{number}/comments", list[IssueComment])
        return [comment.as_comment() for comment in comments]

    async def conversation(self, repository: Repository, number: int) -> Conversation:
        path = f"{path_of(repository)}/pulls/{number}/reviews"
        reviews = []
        for listed in await self._http.get_all(path, _Review):
            if listed.state not in _VERDICTS:
                continue
            review = Review(
                id=f"review-{listed.id}",
                author=account_of(listed.user),
                verdict=Verdict.DISMISSED if listed.dismissed else _VERDICTS[listed.state],
                body=as_shown(listed.body),
                submitted_at=listed.submitted_at.timestamp(),
                comments=await self._line_comments(f"{path}/{listed.id}/comments") if listed.comments_count else (),
            )
            reviews.append(review)
        return Conversation(tuple(reviews), tuple(map(shown, await self._comments(repository, number))))

    async def _line_comments(self, path: str) -> tuple[Comment, ...]:
        comments = []
        for remark in sorted(await self._http.get(path, list[_LineComment]), key=lambda remark: remark.id):
            line = remark.position or remark.original_position or None
            comments.append(shown(replace(remark.as_comment(), path=remark.path, line=line)))
        return tuple(comments)

    async def jobs(self, repository: Repository, commit: str) -> list[Job]:
        # Gitea's Actions report each job as a status, whose id counts only within its commit.
        path = f"{path_of(repository)}/commits/{segment(commit)}/status"
        return [
            Job(
                id=f"status-{commit}-{status.id}",
                name=_job_name(status),
                commit=commit,
                state=_job_state(status),
                url=status.target_url,
                summary=status.description,
            )
            for status in await self._http.get_pages(path, _Statuses, lambda page: page.statuses or [])
        ]

    async def failed_step(self, repository: Repository, job: Job) -> FailedStep:
        page = _JOB_PAGE.search(job.url)
        if page is None:
            return FailedStep("", "")
        try:
            candidates = await self._actions_jobs(repository, job.commit)
        except ForgeNotFoundError:
            candidates = []  # Forgejo and older versions of Gitea lack these calls.
        for candidate in candidates:
            if (candidate.html_url or "").endswith(page[0]):
                return await self._failed_step_of(repository, candidate)
        return FailedStep("", "")

    async def labelled_issues(self, repository: Repository, label: str) -> dict[int, float]:
        query = {"type": "issues", "state": "open", "labels": label}
        # Gitea ignores a label that does not exist, and lists every issue. One without the label ends the search.
        issues: list[ListedIssue] = await self._http.get_pages(
            f"{path_of(repository)}/issues",
            list[ListedIssue],
            list,
            query,
            is_enough=lambda found: not found[-1].is_open_issue_with(label),
        )
        return {issue.number: issue.updated_at.timestamp() for issue in issues if issue.is_open_issue_with(label)}

    async def labelled_issue(self, repository: Repository, number: int, label: str) -> LabelledIssue | None:
        path = f"{path_of(repository)}/issues/{number}"
        issue = await self._http.get(path, Issue)
        if not issue.is_open_issue_with(label):
            return None
        events = await self._http.get_pages(f"{path}/timeline", _Timeline, lambda page: page.root or [])
        labellings = [
            position
            for position, event in enumerate(events)
            if event.type == "label" and event.body == "1" and event.label and has_label([event.label.name], label)
        ]
        if not labellings:
            return None
        labelling, *later = events[labellings[-1] :]
        labelled_at = labelling.created_at.timestamp()
        # The API does not tell an edit of the body from any other update. Only the author and writers can edit it.
        is_untouched = issue.updated_at.timestamp() <= labelled_at + _LABELLING_TAKES
        text = None
        if is_untouched or await self.can_write(repository, account_of(issue.user)):
            title = next((event.old_title for event in later if event.type == "change_title"), issue.title)
            comments = await self._vouched_for(repository, await self._comments(repository, number), labelled_at)
            text = IssueText(title, as_shown(issue.body), comments)
        labeller = account_of(labelling.user)
        return LabelledIssue(number=number, url=issue.html_url, labeller=labeller, labelled_at=labelled_at, text=text)


def _as_pull_request(pull: Pull) -> PullRequest:
    converted = pull.as_pull_request()
    if pull.head.label:
        # Once the branch is deleted, `ref` is refs/pull/N/head. The label is still the branch's name.
        converted = replace(converted, branch=pull.head.label)
    # Gitea says of every draft that it cannot be merged.
    return replace(converted, has_conflict=None) if pull.draft else converted


def _job_name(status: _Status) -> str:
    """Returns a job's name without the event that Actions add to it, so that it is the same on the base branch."""
    if _JOB_PAGE.search(status.target_url):
        return re.sub(r" \((push|pull_request)\)\Z", "", status.context)
    return status.context


def _job_state(status: _Status) -> JobState:
    # Actions report a cancelled job as a failure, and only this description tells the two apart.
    if _JOB_PAGE.search(status.target_url) and status.description == "Has been cancelled":
        return JobState.IGNORED
    return _STATUSES.get(status.status, JobState.IGNORED)
