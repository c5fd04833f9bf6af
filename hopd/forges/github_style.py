"""The calls and replies that Gitea has copied from GitHub."""

from datetime import datetime

from pydantic import BaseModel

from hopd.forges.common import CommonForge, IssueComment, Line, User, account_of, segment, segments
from hopd.forges.errors import ForgeNotFoundError
from hopd.forges.logs import end_of_actions_step
from hopd.forges.protocol import NOBODY, Account, Comment, FailedStep, PullRequest, PullState, Repository
from hopd.forges.text import shortened


class Identified(BaseModel):
    id: int


class _Repository(BaseModel):
    default_branch: Line


class _Permission(BaseModel):
    permission: str


class _Branch(BaseModel):
    label: Line | None
    ref: Line
    sha: Line
    repo: Identified | None


class Update(BaseModel):
    number: int
    updated_at: datetime


class Pull(Update):
    html_url: Line
    state: str
    title: Line
    body: str | None
    draft: bool = False
    head: _Branch
    base: _Branch
    merged_at: datetime | None
    mergeable: bool | None = None

    def as_pull_request(self) -> PullRequest:
        ended_as = PullState.MERGED if self.merged_at else PullState.CLOSED
        is_open = self.state == "open"
        return PullRequest(
            number=self.number,
            url=self.html_url,
            state=PullState.OPEN if is_open else ended_as,
            title=self.title,
            body=self.body or "",
            is_draft=self.draft,
            branch=self.head.ref,
            head_commit=self.head.sha,
            base=self.base.ref,
            is_from_fork=self.head.repo is None or self.head.repo != self.base.repo,
            has_conflict=not self.mergeable if is_open and self.mergeable is not None else None,
            updated_at=self.updated_at.timestamp(),
        )


class Label(BaseModel):
    name: str


class _Present(BaseModel):
    """An object that matters only by being there."""


class ListedIssue(Update):
    state: str
    labels: list[Label]
    pull_request: _Present | None = None

    def is_open_issue_with(self, label: str) -> bool:
        names = [own.name.casefold() for own in self.labels]
        return self.state == "open" and self.pull_request is None and label.casefold() in names


class Issue(ListedIssue):
    html_url: Line
    title: str
    body: str | None = None
    user: User | None


class _Step(BaseModel):
    name: Line
    conclusion: str | None = None
    started_at: datetime | None = None
    completed_at: datetime | None = None


class ActionsJob(BaseModel):
    id: int
    name: Line
    html_url: Line | None
    status: str
    conclusion: str | None = None
    steps: list[_Step] | None = None


class _ActionsJobs(BaseModel):
    jobs: list[ActionsJob] | None


class _ActionsRuns(BaseModel):
    workflow_runs: list[Identified] | None


def path_of(repository: Repository) -> str:
    return f"/repos/{segments(repository)}"


class GitHubStyleForge(CommonForge):
    async def account(self) -> Account:
        return account_of(await self._http.get("/user", User))

    async def default_branch(self, repository: Repository) -> str:
        return (await self._http.get(path_of(repository), _Repository)).default_branch

    async def can_write(self, repository: Repository, account: Account) -> bool:
        if account == NOBODY:
            return False
        path = f"{path_of(repository)}/collaborators/{segment(account.login)}/permission"
        try:
            reply = await self._http.get(path, _Permission)
        except ForgeNotFoundError:
            await self.default_branch(repository)  # This raises if it is the repository that is missing.
            return False
        return reply.permission in ("write", "admin", "owner")

    async def request_review(self, repository: Repository, number: int, login: str) -> None:
        path = f"{path_of(repository)}/pulls/{number}/requested_reviewers"
        await self._http.write("POST", path, {"reviewers": [login]}, object)

    async def update_pull_request(
        self, repository: Repository, number: int, *, body: str | None = None, base: str | None = None
    ) -> None:
        fields = {}
        if body is not None:
            fields["body"] = shortened(body)
        if base is not None:
            fields["base"] = base
        await self._http.write("PATCH", f"{path_of(repository)}/pulls/{number}", fields, Update)

    async def _create_comment(self, repository: Repository, number: int, body: str) -> Comment:
        path = f"{path_of(repository)}/issues/{number}/comments"
        return (await self._http.write("POST", path, {"body": body}, IssueComment)).as_comment()

    async def _actions_jobs(self, repository: Repository, commit: str) -> list[ActionsJob]:
        path = f"{path_of(repository)}/actions/runs"
        runs = await self._http.get_pages(
            path, _ActionsRuns, lambda page: page.workflow_runs or [], {"head_sha": commit}
        )
        jobs = []
        for run in runs:
            jobs += await self._http.get_pages(f"{path}/{run.id}/jobs", _ActionsJobs, lambda page: page.jobs or [])
        return jobs

    async def _failed_step_of(self, repository: Repository, job: ActionsJob) -> FailedStep:
        log = await self._http.get_log(f"{path_of(repository)}/actions/jobs/{job.id}/logs")
        step = next((step for step in job.steps or [] if step.conclusion == "failure"), _Step(name=""))
        started_at = step.started_at.timestamp() if step.started_at else None
        completed_at = step.completed_at.timestamp() if step.completed_at else None
        return FailedStep(step.name, end_of_actions_step(log, started_at, completed_at))
