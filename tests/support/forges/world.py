"""A forge's state in memory. Tests act on it, and `memory.py`, `github.py` and `gitlab.py` each present it."""

import hashlib
import itertools
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from hopd.forges.protocol import Account, PullState, Verdict

TOKEN = "made-up-forge-token"
PEOPLE = {login: Account(number, login) for number, login in enumerate(("me", "writer", "reader", "stranger"), 1)}
WRITERS = ("me", "writer")


def iso(moment):
    return None if moment is None else datetime.fromtimestamp(moment, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass
class Remark:
    id: int
    author: str
    body: str
    created_at: int
    updated_at: int
    path: str | None = None
    line: int | None = None


@dataclass
class StoredReview:
    id: int
    author: str
    verdict: Verdict | None
    """None for a review that has not been submitted."""
    body: str
    at: int
    comments: list[Remark]


@dataclass
class Change:
    """A change to an issue. `kind` is label, unlabel, title or body, and `value` is the label or the earlier text."""

    id: int
    kind: str
    author: str
    at: int
    value: str


@dataclass
class Item:
    """An issue, or a pull request if it has a branch."""

    number: int
    author: str
    title: str
    body: str
    created_at: int
    updated_at: int
    state: PullState = PullState.OPEN
    branch: str | None = None
    base: str = "main"
    is_draft: bool = False
    is_from_fork: bool = False
    reviewers: list[str] = field(default_factory=list)
    labels: list[str] = field(default_factory=list)
    comments: list[Remark] = field(default_factory=list)
    reviews: list[StoredReview] = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)


@dataclass
class StoredJob:
    id: int
    name: str
    state: str
    """One of pending, success and failure."""
    output: list[str] | None
    """What its failed step printed, or None for the status of an outside service."""
    at: int


class World:
    def __init__(self, clock=time.time):
        self._clock = clock
        self._skipped = 0
        self.ids = itertools.count(1001)
        self.tokens = {TOKEN: "me"}
        self.repositories = {}

    def now(self):
        return int(self._clock()) + self._skipped

    def skip(self, seconds):
        self._skipped += seconds

    def repository(self, name="me/app"):
        if name not in self.repositories:
            self.repositories[name] = Stage(self, name)
        return self.repositories[name]


class Stage:
    token = TOKEN

    def __init__(self, world, name):
        self.world = world
        self.id = next(world.ids)
        self.repository = name
        self.branches = {}
        self.conflicting = set()
        self.items = {}
        self.jobs = {}
        """The latest run of each job, by commit and then by name."""
        self.pushes = 0
        self.push("main")

    @property
    def pulls(self):
        return [item for item in self.items.values() if item.branch]

    def head_of(self, pull):
        return "f" * 40 if pull.is_from_fork else self.branches[pull.branch]

    def account(self, login):
        return PEOPLE[login]

    def let_time_pass(self):
        self.world.skip(2)

    def push(self, branch, commit=None):
        self.pushes += 1
        self.branches[branch] = commit or hashlib.sha1(str(next(self.world.ids)).encode()).hexdigest()
        for pull in self.pulls:
            if pull.branch == branch and not pull.is_from_fork:
                self.touch(pull.number)
        return self.branches[branch]

    def make_conflict(self, branch):
        self.push("main")
        self.conflicting.add(branch)

    def touch(self, number):
        item = self.items[number]
        item.updated_at = self.world.now()
        return item

    def add(self, author, title, body, **fields):
        number = len(self.items) + 1
        self.items[number] = Item(number, author, title, body, self.world.now(), self.world.now(), **fields)
        return self.items[number]

    def why_not_open(self, branch, base):
        """Returns the reason for which a forge would refuse this pull request, if there is one."""
        if branch not in self.branches or base not in self.branches:
            return "no such branch"
        if any(pull.branch == branch and pull.state == "open" and not pull.is_from_fork for pull in self.pulls):
            return "a pull request already exists"
        return None

    def open_from_fork(self, branch):
        return self.add("stranger", "From a fork", "", branch=branch, is_from_fork=True).number

    def merge(self, number):
        self.touch(number).state = PullState.MERGED

    def close(self, number):
        self.touch(number).state = PullState.CLOSED

    def reviewers(self, number):
        return self.items[number].reviewers

    def _remark(self, author, body, path=None, line=None):
        return Remark(next(self.world.ids), author, body, self.world.now(), self.world.now(), path, line)

    def comment(self, author, number, body):
        remark = self._remark(author, body)
        self.touch(number).comments.append(remark)
        return remark.id

    def edit_comment(self, author, number, comment_id, body):
        remark = next(remark for remark in self.touch(number).comments if remark.id == comment_id)
        remark.body = body
        remark.updated_at = self.world.now()

    def review(self, author, number, verdict, body, on_lines=()):
        """`on_lines` has a path, a line and a text for each comment."""
        comments = [self._remark(author, text, path, line) for path, line, text in on_lines]
        review = StoredReview(next(self.world.ids), author, verdict, body, self.world.now(), comments)
        self.touch(number).reviews.append(review)

    def report(self, commit, name, state, output=None):
        self.jobs.setdefault(commit, {})[name] = StoredJob(next(self.world.ids), name, state, output, self.world.now())

    def fail_in_ci(self, branch, output):
        """Runs a job named unit, whose step Test prints the output and fails. Returns the commit."""
        commit = self.push(branch)
        self.report(commit, "unit", "failure", output)
        return commit

    def job(self, job_id):
        return {job.id: job for jobs in self.jobs.values() for job in jobs.values()}[int(job_id)]

    def open_issue(self, author, title, body):
        return self.add(author, title, body).number

    def _note_change(self, kind, author, number, value):
        item = self.touch(number)
        item.changes.append(Change(next(self.world.ids), kind, author, self.world.now(), value))
        return item

    def label(self, author, number, label):
        self._note_change("label", author, number, label).labels.append(label)

    def unlabel(self, author, number, label):
        self._note_change("unlabel", author, number, label).labels.remove(label)

    def edit_issue(self, author, number, **texts):
        for kind, text in texts.items():
            item = self._note_change(kind, author, number, getattr(self.items[number], kind))
            setattr(item, kind, text)
