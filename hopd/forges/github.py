"""The client for GitHub and GitHub Enterprise Server."""

from dataclasses import replace
from datetime import datetime

from pydantic import BaseModel, Field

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
from hopd.forges.errors import ForgeDownError, ForgeRefusedError
from hopd.forges.github_style import ActionsJob, GitHubStyleForge, Issue, Label, ListedIssue, Pull, Update, path_of
from hopd.forges.http import Dialect, ForgeHttp
from hopd.forges.protocol import (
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

DIALECT = Dialect(
    headers={"Accept": "application/vnd.github+json", "X-GitHub-Api-Version": "2022-11-28"},
    page_size_parameter="per_page",
    page_size=100,
    links_pages=True,
    uncharged_statuses=range(304, 305),
    seconds_between_writes=1,
)
_VERDICTS = {
    "APPROVED": Verdict.APPROVED,
    "CHANGES_REQUESTED": Verdict.CHANGES_REQUESTED,
    "COMMENTED": Verdict.COMMENTED,
    "DISMISSED": Verdict.DISMISSED,
}
_CONCLUSIONS = {
    None: JobState.PENDING,
    "success": JobState.PASSED,
    "failure": JobState.FAILED,
    "timed_out": JobState.FAILED,
}
_STATUSES = {"pending": JobState.PENDING, "success": JobState.PASSED}
_ACTIONS_JOB = "actions-"
_REVISIONS = """query($owner: String!, $name: String!, $number: Int!) {
  repository(owner: $owner, name: $name) {
    issue(number: $number) { lastEditedAt userContentEdits(first: 100) { nodes { editedAt deletedAt diff } } }
  }
}"""
"""Only the GraphQL API tells when an issue's body was edited. Each `diff` is the whole body after that edit."""


class _Commit(BaseModel):
    sha: Line


class _Branch(BaseModel):
    commit: _Commit


class _Review(BaseModel):
    id: int
    user: User | None
    body: str
    state: str
    submitted_at: datetime | None = None


class _Comment(IssueComment):
    minimized: object = None


class _LineComment(IssueComment):
    pull_request_review_id: int | None
    path: Line
    line: int | None = None
    original_line: int | None = None


class _App(BaseModel):
    slug: str = ""


class _Output(BaseModel):
    title: Line | None
    summary: Line | None


class _CheckRun(BaseModel):
    id: int
    name: Line
    conclusion: str | None
    html_url: Line | None
    app: _App | None
    output: _Output


class _CheckRuns(BaseModel):
    check_runs: list[_CheckRun]


class _Status(BaseModel):
    id: int
    context: Line
    state: str
    description: Line | None
    target_url: Line | None


class _Statuses(BaseModel):
    statuses: list[_Status]


class _Rename(BaseModel):
    before: str = Field(alias="from")


class _Event(BaseModel):
    event: str
    actor: User | None
    created_at: datetime
    label: Label | None = None
    rename: _Rename | None = None


class _Revision(BaseModel):
    editedAt: datetime
    deletedAt: datetime | None
    diff: str | None


class _Revisions(BaseModel):
    nodes: list[_Revision]


class _History(BaseModel):
    lastEditedAt: datetime | None
    userContentEdits: _Revisions


class _RepositoryWithHistory(BaseModel):
    issue: _History | None


class _HistoryData(BaseModel):
    repository: _RepositoryWithHistory | None


class _HistoryReply(BaseModel):
    data: _HistoryData | None = None


class GitHub(GitHubStyleForge):
    def __init__(self, http: ForgeHttp) -> None:
        super().__init__(http)
        self._without_check_runs: set[Repository] = set()
        """The repositories whose check runs the token may not read, as a fine-grained token may not."""

    async def branch_head(self, repository: Repository, branch: str) -> str:
        return (await self._http.get(f"{path_of(repository)}/branches/{segments(branch)}", _Branch)).commit.sha

    async def _pull_requests_from(self, repository: Repository, branch: str) -> list[PullRequest]:
        owner = repository.partition("/")[0]
        query = {"head": f"{owner}:{branch}", "state": "all"}
        pulls = await self._http.get_all(f"{path_of(repository)}/pulls", Pull, query)
        return [pull.as_pull_request() for pull in pulls]

    async def _pull_request(self, repository: Repository, number: int) -> PullRequest:
        return (await self._http.get(f"{path_of(repository)}/pulls/{number}", Pull)).as_pull_request()

    async def _create_pull_request(self, repository: Repository, proposal: Proposal) -> PullRequest:
        fields = {
            "head": proposal.branch,
            "base": proposal.base,
            "title": proposal.title,
            "body": proposal.body,
            "draft": proposal.is_draft,
        }
        return (await self._http.write("POST", f"{path_of(repository)}/pulls", fields, Pull)).as_pull_request()

    async def updated_pull_requests(self, repository: Repository, since: float | None) -> dict[int, float]:
        # The address does not depend on `since`, so that its ETag holds from one poll to the next.
        updates: list[Update] = await self._http.get_pages(
            f"{path_of(repository)}/pulls",
            list[Update],
            list,
            {"state": "all", "sort": "updated", "direction": "desc"},
            is_enough=lambda found: is_far_enough_back([update.updated_at for update in found], since),
        )
        return {update.number: update.updated_at.timestamp() for update in updates}

    async def _comments(self, repository: Repository, number: int) -> list[Comment]:
        return [comment.as_comment() for comment in await self._stored_comments(repository, number)]

    async def _stored_comments(self, repository: Repository, number: int) -> list[_Comment]:
        return await self._http.get_all(f"{path_of(repository)}/issues/{number}/comments", _Comment)

    async def conversation(self, repository: Repository, number: int) -> Conversation:
        path = f"{path_of(repository)}/pulls/{number}"
        # The reviews are read first, so that none is returned without its comments.
        listed = await self._http.get_all(f"{path}/reviews", _Review)
        on_lines: dict[int | None, list[Comment]] = {}
        for remark in await self._http.get_all(f"{path}/comments", _LineComment) if listed else []:
            comment = replace(remark.as_comment("line"), path=remark.path, line=remark.line or remark.original_line)
            on_lines.setdefault(remark.pull_request_review_id, []).append(shown(comment))
        reviews = [
            Review(
                id=f"review-{review.id}",
                author=account_of(review.user),
                verdict=_VERDICTS[review.state],
                body=as_shown(review.body),
                submitted_at=review.submitted_at.timestamp(),
                comments=tuple(on_lines.get(review.id, [])),
            )
            for review in listed
            if review.state in _VERDICTS and review.submitted_at
        ]
        return Conversation(tuple(reviews), tuple(map(shown, await self._comments(repository, number))))

    async def jobs(self, repository: Repository, commit: str) -> list[Job]:
        path = f"{path_of(repository)}/commits/{segment(commit)}/status"
        statuses = [
            Job(
                id=f"status-{status.id}",
                name=status.context,
                commit=commit,
                state=_STATUSES.get(status.state, JobState.FAILED),
                url=status.target_url or "",
                summary=status.description or "",
            )
            for status in await self._http.get_pages(path, _Statuses, lambda page: page.statuses)
        ]
        if repository not in self._without_check_runs:
            try:
                return await self._check_runs(repository, commit) + statuses
            except ForgeRefusedError as error:
                if error.status != 403:
                    raise
                self._without_check_runs.add(repository)
        return [_as_job(job, commit) for job in await self._actions_jobs(repository, commit)] + statuses

    async def _check_runs(self, repository: Repository, commit: str) -> list[Job]:
        path = f"{path_of(repository)}/commits/{segment(commit)}/check-runs"
        jobs = []
        for run in await self._http.get_pages(path, _CheckRuns, lambda page: page.check_runs):
            # A job of Actions has the same id as its check run.
            is_of_actions = run.app is not None and run.app.slug == "github-actions"
            job = Job(
                id=f"{_ACTIONS_JOB}{run.id}" if is_of_actions else f"check-{run.id}",
                name=run.name,
                commit=commit,
                state=_CONCLUSIONS.get(run.conclusion, JobState.IGNORED),
                url=run.html_url or "",
                summary=run.output.summary or run.output.title or "",
            )
            jobs.append(job)
        return jobs

    async def failed_step(self, repository: Repository, job: Job) -> FailedStep:
        if not job.id.startswith(_ACTIONS_JOB):
            return FailedStep("", "")
        path = f"{path_of(repository)}/actions/jobs/{segment(job.id.removeprefix(_ACTIONS_JOB))}"
        return await self._failed_step_of(repository, await self._http.get(path, ActionsJob))

    async def labelled_issues(self, repository: Repository, label: str) -> dict[int, float]:
        issues = await self._http.get_all(
            f"{path_of(repository)}/issues", ListedIssue, {"labels": label, "state": "open"}
        )
        return {issue.number: issue.updated_at.timestamp() for issue in issues if issue.is_open_issue_with(label)}

    async def labelled_issue(self, repository: Repository, number: int, label: str) -> LabelledIssue | None:
        # The text is read before its history, so that an edit between the two requests cannot go unseen.
        path = f"{path_of(repository)}/issues/{number}"
        issue = await self._http.get(path, Issue)
        if not issue.is_open_issue_with(label):
            return None
        events = await self._http.get_all(f"{path}/events", _Event)
        labellings = [
            position
            for position, event in enumerate(events)
            if event.event == "labeled" and event.label and has_label([event.label.name], label)
        ]
        if not labellings:
            return None
        labelling, *later = events[labellings[-1] :]
        labelled_at = labelling.created_at.timestamp()
        title = next((event.rename.before for event in later if event.rename), issue.title)
        body = await self._body_at(repository, issue, labelled_at)
        text = None
        if body is not None:
            stored = await self._stored_comments(repository, number)
            comments = [comment.as_comment() for comment in stored if not comment.minimized]
            text = IssueText(title, as_shown(body), await self._vouched_for(repository, comments, labelled_at))
        labeller = account_of(labelling.actor)
        return LabelledIssue(number=number, url=issue.html_url, labeller=labeller, labelled_at=labelled_at, text=text)

    async def _body_at(self, repository: Repository, issue: Issue, moment: float) -> str | None:
        """Returns the issue's body as it was at that moment, or None if that revision is lost."""
        if issue.updated_at.timestamp() <= moment:
            return issue.body or ""
        history = await self._history(repository, issue.number)
        if history.lastEditedAt is None or history.lastEditedAt.timestamp() <= moment:
            return issue.body or ""
        earlier = [edit for edit in history.userContentEdits.nodes if edit.editedAt.timestamp() <= moment]
        revision = max(earlier, key=lambda edit: edit.editedAt, default=None)
        return revision.diff if revision and not revision.deletedAt else None

    async def _history(self, repository: Repository, number: int) -> _History:
        owner, _, name = repository.partition("/")
        # GitHub Enterprise Server has REST at /api/v3, and GraphQL at /api/graphql.
        url = self._http.api.removesuffix("/v3") + "/graphql"
        query = {"query": _REVISIONS, "variables": {"owner": owner, "name": name, "number": number}}
        reply = await self._http.post_query(url, query, _HistoryReply)
        if not (reply.data and reply.data.repository and reply.data.repository.issue):
            raise ForgeDownError(f"GitHub did not give the history of issue {number}", "try again later")
        return reply.data.repository.issue


def _as_job(job: ActionsJob, commit: str) -> Job:
    state = _CONCLUSIONS.get(job.conclusion, JobState.IGNORED)
    return Job(
        id=f"{_ACTIONS_JOB}{job.id}", name=job.name, commit=commit, state=state, url=job.html_url or "", summary=""
    )
