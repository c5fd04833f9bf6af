"""The `Forge` protocol, straight on a `World`. The quick tests' daemon has these for its forges."""

import time
from contextlib import asynccontextmanager
from functools import wraps
from urllib.parse import urlsplit

import anyio.lowlevel

from hopd.forges import protocol
from hopd.forges.errors import ForgeDownError, ForgeNotFoundError, ForgeRefusedError, TokenRefusedError
from hopd.forges.logs import end_of_actions_step
from hopd.forges.protocol import JobState, PullState
from hopd.forges.text import LONGEST_TITLE, as_shown, marked, marker, shortened, unmarked
from tests.support.forges.world import PEOPLE, WRITERS, World

_JOB_STATES = {"pending": JobState.PENDING, "success": JobState.PASSED, "failure": JobState.FAILED}


@asynccontextmanager
async def _no_effect(name):
    await anyio.lowlevel.checkpoint()
    yield


class MemoryForges:
    """Makes clients, as `Connector` does. Every host leads to the same `world`.

    `effect` is entered around each call, so that a test can kill the daemon before the call or just after it.
    """

    def __init__(self, clock=time.time, effect=_no_effect):
        self.world = World(clock)
        self.effect = effect
        self.calls = []
        """The API's URL, the token and the method's name, for each call."""
        self.failure = None
        """The error that every call raises, if any."""
        self.replies_to_lose = set()
        """The names of methods whose next call takes effect and then fails."""

    def __call__(self, kind, api, token):
        return MemoryForge(self, api, token)


def _call(method):
    @wraps(method)
    async def call(self, *arguments, **options):
        forges = self.forges
        name = method.__name__
        async with forges.effect(f"forge {name}"):
            forges.calls.append((self.api, self.token, name))
            if forges.failure:
                raise forges.failure.with_traceback(None)
            if self.token not in forges.world.tokens:
                raise TokenRefusedError("the forge answered 401", "store a valid token with forge set")
            result = method(self, *arguments, **options)
        if name in forges.replies_to_lose:
            forges.replies_to_lose.remove(name)
            raise ForgeDownError("the forge did not answer")
        self.traffic.succeeded += 1
        return result

    return call


def _found(things, key):
    if key not in things:
        raise ForgeNotFoundError(f"the forge has no {key}")
    return things[key]


def _comment(remark):
    return protocol.Comment(
        id=f"comment-{remark.id}",
        author=PEOPLE[remark.author],
        body=as_shown(remark.body),
        created_at=remark.created_at,
        updated_at=remark.updated_at,
        path=remark.path,
        line=remark.line,
    )


class MemoryForge:
    def __init__(self, forges, api, token):
        self.forges = forges
        self.api = api
        self.token = token
        self.traffic = protocol.Traffic()

    @property
    def _login(self):
        return self.forges.world.tokens[self.token]

    def _stage(self, repository):
        return _found(self.forges.world.repositories, repository)

    def _pull(self, repository, number):
        return _found({pull.number: pull for pull in self._stage(repository).pulls}, number)

    def _url(self, repository, page):
        return f"https://{urlsplit(self.api).netloc.removeprefix('api.')}/{repository}/{page}"

    def _describe(self, repository, pull):
        stage = self._stage(repository)
        return protocol.PullRequest(
            number=pull.number,
            url=self._url(repository, f"pull/{pull.number}"),
            state=pull.state,
            title=pull.title,
            body=unmarked(pull.body),
            is_draft=pull.is_draft,
            branch=pull.branch,
            head_commit=stage.head_of(pull),
            base=pull.base,
            is_from_fork=pull.is_from_fork,
            has_conflict=pull.branch in stage.conflicting if pull.state is PullState.OPEN else None,
            updated_at=pull.updated_at,
        )

    def _find(self, repository, branch, key=None):
        own = [pull for pull in self._stage(repository).pulls if pull.branch == branch and not pull.is_from_fork]
        found = [pull for pull in own if pull.state is PullState.OPEN]
        found += [pull for pull in own if key is not None and pull.body.startswith(marker(key))]
        return self._describe(repository, found[0]) if found else None

    @_call
    def account(self):
        return PEOPLE[self._login]

    @_call
    def default_branch(self, repository):
        return next(iter(self._stage(repository).branches))

    @_call
    def branch_head(self, repository, branch):
        return _found(self._stage(repository).branches, branch)

    @_call
    def can_write(self, repository, account):
        self._stage(repository)
        return account.login in WRITERS

    @_call
    def find_pull_request(self, repository, branch):
        return self._find(repository, branch)

    @_call
    def open_pull_request(self, repository, proposal, key):
        if existing := self._find(repository, proposal.branch, key):
            return existing
        stage = self._stage(repository)
        if reason := stage.why_not_open(proposal.branch, proposal.base):
            raise ForgeRefusedError(reason, status=422)
        title = shortened(" ".join(proposal.title.split()), LONGEST_TITLE)
        fields = {"branch": proposal.branch, "base": proposal.base, "is_draft": proposal.is_draft}
        return self._describe(repository, stage.add(self._login, title, marked(proposal.body, key), **fields))

    @_call
    def request_review(self, repository, number, login):
        _found(PEOPLE, login)
        if login not in self._pull(repository, number).reviewers:
            self._stage(repository).touch(number).reviewers.append(login)

    @_call
    def update_pull_request(self, repository, number, *, body=None, base=None):
        pull = self._pull(repository, number)
        if base is not None:
            _found(self._stage(repository).branches, base)
            pull.base = base
        if body is not None:
            pull.body = shortened(body)
        self._stage(repository).touch(number)

    @_call
    def pull_request(self, repository, number):
        return self._describe(repository, self._pull(repository, number))

    @_call
    def updated_pull_requests(self, repository, since):
        return {pull.number: pull.updated_at for pull in self._stage(repository).pulls}

    @_call
    def conversation(self, repository, number):
        pull = self._pull(repository, number)
        reviews = [
            protocol.Review(
                id=f"review-{review.id}",
                author=PEOPLE[review.author],
                verdict=review.verdict,
                body=as_shown(review.body),
                submitted_at=review.at,
                comments=tuple(map(_comment, review.comments)),
            )
            for review in pull.reviews
            if review.verdict
        ]
        return protocol.Conversation(tuple(reviews), tuple(map(_comment, pull.comments)))

    @_call
    def post_comment(self, repository, number, body, key):
        comments = self._pull(repository, number).comments
        for remark in comments:
            if remark.author == self._login and remark.body.startswith(marker(key)):
                return _comment(remark)
        self._stage(repository).comment(self._login, number, marked(body, key))
        return _comment(comments[-1])

    @_call
    def jobs(self, repository, commit):
        return [
            protocol.Job(
                id=str(job.id),
                name=job.name,
                commit=commit,
                state=_JOB_STATES[job.state],
                url=self._url(repository, f"jobs/{job.id}"),
                summary="",
            )
            for job in self._stage(repository).jobs.get(commit, {}).values()
        ]

    @_call
    def failed_step(self, repository, job):
        output = self._stage(repository).job(job.id).output
        if output is None:
            return protocol.FailedStep("", "")
        return protocol.FailedStep("Test", end_of_actions_step("\n".join(output), None, None))

    def _labelled(self, repository, label):
        issues = [item for item in self._stage(repository).items.values() if not item.branch]
        return {issue.number: issue for issue in issues if issue.state is PullState.OPEN and label in issue.labels}

    @_call
    def labelled_issues(self, repository, label):
        return {number: issue.updated_at for number, issue in self._labelled(repository, label).items()}

    @_call
    def labelled_issue(self, repository, number, label):
        _found(self._stage(repository).items, number)
        issue = self._labelled(repository, label).get(number)
        if issue is None:
            return None
        labelling = [change for change in issue.changes if (change.kind, change.value) == ("label", label)][-1]
        comments = [
            _comment(remark)
            for remark in issue.comments
            if remark.created_at <= labelling.at and (remark.updated_at <= labelling.at or remark.author in WRITERS)
        ]
        # As on Gitea and GitLab, the text from before a stranger's edit is lost.
        is_lost = any(change.id > labelling.id and change.author not in WRITERS for change in issue.changes)
        return protocol.LabelledIssue(
            number=number,
            url=self._url(repository, f"issues/{number}"),
            labeller=PEOPLE[labelling.author],
            labelled_at=labelling.at,
            text=None if is_lost else protocol.IssueText(issue.title, as_shown(issue.body), tuple(comments)),
        )
