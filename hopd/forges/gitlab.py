"""The client for GitLab, which calls a pull request a merge request, and a comment a note."""

from datetime import datetime

from pydantic import BaseModel

from hopd.forges.common import CommonForge, Line, has_label, is_far_enough_back, segment, shown
from hopd.forges.errors import ForgeNotFoundError, ForgeRefusedError
from hopd.forges.http import Dialect
from hopd.forges.logs import end_of_gitlab_script
from hopd.forges.protocol import (
    NOBODY,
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
    PullState,
    Repository,
    Review,
    Verdict,
)
from hopd.forges.text import as_shown, shortened

DIALECT = Dialect(
    headers={"Accept": "application/json"},
    page_size_parameter="per_page",
    page_size=100,
    links_pages=True,
    uncharged_statuses=range(0),
)
_DEVELOPER = 30
"""The lowest access level that may push."""
_STATES = {"merged": PullState.MERGED, "closed": PullState.CLOSED}
_VERDICTS = {"requested changes": Verdict.CHANGES_REQUESTED, "approved this merge request": Verdict.APPROVED}
"""The REST API has no reviews. It shows a verdict only as a note that GitLab itself has written, in these words."""
_SUMMARY_WITHIN = 60
"""A plain note that comes this few seconds before its author's verdict is taken to be part of that review."""
_JOB_STATES = {
    "success": JobState.PASSED,
    "failed": JobState.FAILED,
    **dict.fromkeys(("canceled", "canceling", "skipped", "manual"), JobState.IGNORED),
}
_OLDEST_FIRST = {"order_by": "created_at", "sort": "asc"}


class _User(BaseModel):
    id: int
    username: Line


class _Project(BaseModel):
    default_branch: Line


class _Commit(BaseModel):
    id: Line


class _Branch(BaseModel):
    commit: _Commit


class _Member(BaseModel):
    access_level: int
    state: str = "active"


class _Update(BaseModel):
    iid: int
    updated_at: datetime


class _MergeRequest(_Update):
    web_url: Line
    state: str
    title: Line
    description: str | None
    draft: bool
    source_branch: Line
    target_branch: Line
    source_project_id: int | None
    target_project_id: int
    sha: Line | None
    has_conflicts: bool = False
    detailed_merge_status: str = "unchecked"
    reviewers: list[_User] | None = None

    def as_pull_request(self) -> PullRequest:
        state = _STATES.get(self.state, PullState.OPEN)
        is_checked = self.detailed_merge_status not in ("unchecked", "checking", "preparing")
        return PullRequest(
            number=self.iid,
            url=self.web_url,
            state=state,
            title=self.title,
            body=self.description or "",
            is_draft=self.draft,
            branch=self.source_branch,
            head_commit=self.sha or "",
            base=self.target_branch,
            is_from_fork=self.source_project_id != self.target_project_id,
            has_conflict=self.has_conflicts if is_checked and state is PullState.OPEN else None,
            updated_at=self.updated_at.timestamp(),
        )


class _Position(BaseModel):
    new_path: Line | None = None
    old_path: Line | None = None
    new_line: int | None = None
    old_line: int | None = None


class _Note(BaseModel):
    id: int
    author: _User | None
    body: str
    system: bool
    internal: bool = False
    created_at: datetime
    updated_at: datetime
    position: _Position | None = None

    def as_comment(self) -> Comment:
        position = self.position or _Position()
        return Comment(
            id=f"note-{self.id}",
            author=_account_of(self.author),
            body=self.body,
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
            path=position.new_path or position.old_path,
            line=position.new_line or position.old_line,
        )


class _Status(BaseModel):
    id: int
    name: Line
    status: str
    allow_failure: bool = False
    description: Line | None = None
    target_url: Line | None = None


class _ListedIssue(_Update):
    state: str
    labels: list[str]

    def is_open_with(self, label: str) -> bool:
        return self.state == "opened" and has_label(self.labels, label)


class _Issue(_ListedIssue):
    web_url: Line
    title: str
    description: str | None


class _Label(BaseModel):
    name: str


class _LabelEvent(BaseModel):
    action: str
    user: _User | None
    label: _Label | None
    created_at: datetime


def _account_of(user: _User | None) -> Account:
    return Account(user.id, user.username) if user else NOBODY


def _path_of(repository: Repository) -> str:
    return f"/projects/{segment(repository)}"


class GitLab(CommonForge):
    async def account(self) -> Account:
        return _account_of(await self._http.get("/user", _User))

    async def default_branch(self, repository: Repository) -> str:
        return (await self._http.get(_path_of(repository), _Project)).default_branch

    async def branch_head(self, repository: Repository, branch: str) -> str:
        path = f"{_path_of(repository)}/repository/branches/{segment(branch)}"
        return (await self._http.get(path, _Branch)).commit.id

    async def can_write(self, repository: Repository, account: Account) -> bool:
        if account == NOBODY:
            return False
        try:
            member = await self._http.get(f"{_path_of(repository)}/members/all/{account.id}", _Member)
        except ForgeNotFoundError:
            await self.default_branch(repository)  # This raises if it is the repository that is missing.
            return False
        return member.access_level >= _DEVELOPER and member.state == "active"

    async def _pull_requests_from(self, repository: Repository, branch: str) -> list[PullRequest]:
        path = f"{_path_of(repository)}/merge_requests"
        found = await self._http.get_all(path, _MergeRequest, {"source_branch": branch, "state": "all"})
        return [request.as_pull_request() for request in found]

    async def _pull_request(self, repository: Repository, number: int) -> PullRequest:
        path = f"{_path_of(repository)}/merge_requests/{number}"
        return (await self._http.get(path, _MergeRequest)).as_pull_request()

    async def _create_pull_request(self, repository: Repository, proposal: Proposal) -> PullRequest:
        fields = {
            "source_branch": proposal.branch,
            "target_branch": proposal.base,
            "title": f"Draft: {proposal.title}" if proposal.is_draft else proposal.title,
            "description": proposal.body,
        }
        created = await self._http.write("POST", f"{_path_of(repository)}/merge_requests", fields, _MergeRequest)
        return created.as_pull_request()

    async def request_review(self, repository: Repository, number: int, login: str) -> None:
        users = await self._http.get("/users", list[_User], {"username": login})
        reviewer = next((user for user in users if user.username.casefold() == login.casefold()), None)
        if reviewer is None:
            raise ForgeNotFoundError(f"GitLab has no user {login!r}", "check the reviewer's name")
        path = f"{_path_of(repository)}/merge_requests/{number}"
        present = (await self._http.get(path, _MergeRequest)).reviewers or []
        if reviewer in present:
            return
        ids = [user.id for user in [*present, reviewer]]
        updated = await self._http.write("PUT", path, {"reviewer_ids": ids}, _MergeRequest)
        if reviewer not in (updated.reviewers or []):
            raise ForgeRefusedError(
                f"GitLab did not add {login} as a reviewer", "check that they can see it, and that it may have several"
            )

    async def update_pull_request(
        self, repository: Repository, number: int, *, body: str | None = None, base: str | None = None
    ) -> None:
        fields = {}
        if body is not None:
            fields["description"] = shortened(body)
        if base is not None:
            fields["target_branch"] = base
        await self._http.write("PUT", f"{_path_of(repository)}/merge_requests/{number}", fields, _Update)

    async def updated_pull_requests(self, repository: Repository, since: float | None) -> dict[int, float]:
        updates: list[_Update] = await self._http.get_pages(
            f"{_path_of(repository)}/merge_requests",
            list[_Update],
            list,
            {"state": "all", "order_by": "updated_at", "sort": "desc", "view": "simple"},
            is_enough=lambda found: is_far_enough_back([update.updated_at for update in found], since),
        )
        return {update.iid: update.updated_at.timestamp() for update in updates}

    async def _notes(self, repository: Repository, number: int) -> list[_Note]:
        return await self._http.get_all(f"{_path_of(repository)}/merge_requests/{number}/notes", _Note, _OLDEST_FIRST)

    async def _comments(self, repository: Repository, number: int) -> list[Comment]:
        return [note.as_comment() for note in await self._notes(repository, number) if not note.system]

    async def _create_comment(self, repository: Repository, number: int, body: str) -> Comment:
        path = f"{_path_of(repository)}/merge_requests/{number}/notes"
        return (await self._http.write("POST", path, {"body": body}, _Note)).as_comment()

    async def conversation(self, repository: Repository, number: int) -> Conversation:
        reviews = []
        loose: list[Comment] = []
        for note in await self._notes(repository, number):
            comment = shown(note.as_comment())
            if not note.system and not note.internal:
                loose.append(comment)
            elif note.system and note.body in _VERDICTS:
                own = [earlier for earlier in loose if _belongs_to(earlier, comment)]
                loose = [earlier for earlier in loose if not _belongs_to(earlier, comment)]
                reviews.append(_review(comment, _VERDICTS[note.body], own))
        reviews += [_review(comment, Verdict.COMMENTED, [comment]) for comment in loose if comment.path]
        reviews.sort(key=lambda review: review.submitted_at)
        return Conversation(tuple(reviews), tuple(comment for comment in loose if not comment.path))

    async def jobs(self, repository: Repository, commit: str) -> list[Job]:
        # A commit's statuses are the jobs of all its pipelines, and what outside services have reported.
        path = f"{_path_of(repository)}/repository/commits/{segment(commit)}/statuses"
        statuses = sorted(await self._http.get_all(path, _Status), key=lambda status: status.id)
        latest = {status.name: status for status in statuses}
        return [
            Job(
                id=str(status.id),
                name=status.name,
                commit=commit,
                state=JobState.IGNORED if status.allow_failure else _JOB_STATES.get(status.status, JobState.PENDING),
                url=status.target_url or "",
                summary=status.description or "",
            )
            for status in latest.values()
        ]

    async def failed_step(self, repository: Repository, job: Job) -> FailedStep:
        log = await self._http.get_log(f"{_path_of(repository)}/jobs/{segment(job.id)}/trace")
        return FailedStep("", end_of_gitlab_script(log))

    async def labelled_issues(self, repository: Repository, label: str) -> dict[int, float]:
        query = {"labels": label, "state": "opened"}
        issues = await self._http.get_all(f"{_path_of(repository)}/issues", _ListedIssue, query)
        return {issue.iid: issue.updated_at.timestamp() for issue in issues if issue.is_open_with(label)}

    async def labelled_issue(self, repository: Repository, number: int, label: str) -> LabelledIssue | None:
        # The text is read before its history, so that an edit between the two requests cannot go unseen.
        path = f"{_path_of(repository)}/issues/{number}"
        issue = await self._http.get(path, _Issue)
        if not issue.is_open_with(label):
            return None
        labellings = [
            event
            for event in await self._http.get_all(f"{path}/resource_label_events", _LabelEvent)
            if event.action == "add" and event.label and has_label([event.label.name], label)
        ]
        if not labellings:
            return None
        labelling = max(labellings, key=lambda event: event.created_at)
        labelled_at = labelling.created_at.timestamp()
        notes = await self._http.get_all(f"{path}/notes", _Note, _OLDEST_FIRST)
        text = None
        if not await self._has_a_stranger_changed(repository, notes, labelled_at):
            comments = [note.as_comment() for note in notes if not note.system and not note.internal]
            vouched_for = await self._vouched_for(repository, comments, labelled_at)
            text = IssueText(issue.title, as_shown(issue.description), vouched_for)
        labeller = _account_of(labelling.user)
        return LabelledIssue(number=number, url=issue.web_url, labeller=labeller, labelled_at=labelled_at, text=text)

    async def _has_a_stranger_changed(self, repository: Repository, notes: list[_Note], since: float) -> bool:
        """GitLab writes a note for each change to an issue. Any but a mention from elsewhere is taken for an edit."""
        editors = {
            _account_of(note.author)
            for note in notes
            if note.system and note.created_at.timestamp() > since and not note.body.startswith("mentioned in ")
        }
        for editor in editors:
            if not await self.can_write(repository, editor):
                return True
        return False


def _belongs_to(comment: Comment, verdict: Comment) -> bool:
    is_summary = verdict.created_at - comment.created_at <= _SUMMARY_WITHIN
    return comment.author == verdict.author and (comment.path is not None or is_summary)


def _review(note: Comment, verdict: Verdict, comments: list[Comment]) -> Review:
    return Review(
        id=f"review-{note.id}",
        author=note.author,
        verdict=verdict,
        body="",
        submitted_at=note.created_at,
        comments=tuple(comments),
    )
