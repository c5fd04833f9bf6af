"""What the three clients do alike: the writes that can be repeated, and deciding what a label vouches for."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from typing import Annotated
from urllib.parse import quote

import anyio
from pydantic import AfterValidator, BaseModel

from box_guest.protocol.text import line
from hopd.forges.errors import ForgeRefusedError
from hopd.forges.http import ForgeHttp
from hopd.forges.protocol import (
    NOBODY,
    Account,
    Comment,
    Proposal,
    PullRequest,
    PullState,
    Repository,
    Traffic,
)
from hopd.forges.text import LONGEST_TITLE, as_shown, marked, marker, shortened, unmarked

MOST_UPDATES = 500
Line = Annotated[str, AfterValidator(lambda text: line(text, 2000))]
"""A name or an address from a forge, made into one line of bounded length."""


class User(BaseModel):
    """An account, as GitHub and Gitea describe one."""

    id: int
    login: Line


class IssueComment(BaseModel):
    """A comment on an issue or a pull request, as GitHub and Gitea describe one."""

    id: int
    user: User | None
    body: str = ""
    created_at: datetime
    updated_at: datetime

    def as_comment(self, kind: str = "comment") -> Comment:
        return Comment(
            id=f"{kind}-{self.id}",
            author=account_of(self.user),
            body=self.body,
            created_at=self.created_at.timestamp(),
            updated_at=self.updated_at.timestamp(),
        )


def account_of(user: User | None) -> Account:
    # Gitea gives negative ids to deleted accounts and to its own Actions.
    return Account(user.id, user.login) if user and user.id > 0 else NOBODY


def segment(name: str) -> str:
    """Returns a name as one segment of a URL's path."""
    if not name.strip("."):
        raise ForgeRefusedError(f"{name!r} is not a name that a forge can have")
    return quote(name, safe="")


def segments(path: str) -> str:
    return "/".join(segment(name) for name in path.split("/"))


def shown(comment: Comment) -> Comment:
    return replace(comment, body=as_shown(comment.body))


def has_label(labels: Iterable[str], wanted: str) -> bool:
    return wanted.casefold() in (label.casefold() for label in labels)


def is_far_enough_back(times: list[datetime], since: float | None) -> bool:
    """Returns whether a list of pull requests, latest update first, has reached back to `since`."""
    return since is None or times[-1].timestamp() < since or len(times) >= MOST_UPDATES


class CommonForge(ABC):
    """The abstract methods return bodies as they are stored, with hopd's marker and any other hidden text."""

    def __init__(self, http: ForgeHttp) -> None:
        self._http = http
        self._writing = anyio.Lock()
        """Held from the search for an earlier write to the write itself, so that two callers cannot both miss it."""

    @property
    def traffic(self) -> Traffic:
        return self._http.traffic

    @abstractmethod
    async def account(self) -> Account: ...

    @abstractmethod
    async def can_write(self, repository: Repository, account: Account) -> bool: ...

    @abstractmethod
    async def _pull_requests_from(self, repository: Repository, branch: str) -> list[PullRequest]:
        """Returns the open pull requests from branches of that name, and at least those that have closed lately."""

    @abstractmethod
    async def _pull_request(self, repository: Repository, number: int) -> PullRequest: ...

    @abstractmethod
    async def _create_pull_request(self, repository: Repository, proposal: Proposal) -> PullRequest: ...

    @abstractmethod
    async def _comments(self, repository: Repository, number: int) -> list[Comment]:
        """Returns a pull request's comments, oldest first. It need not return those on lines."""

    @abstractmethod
    async def _create_comment(self, repository: Repository, number: int, body: str) -> Comment: ...

    async def pull_request(self, repository: Repository, number: int) -> PullRequest:
        return _without_marker(await self._pull_request(repository, number))

    async def find_pull_request(self, repository: Repository, branch: str) -> PullRequest | None:
        return await self._find(repository, branch, None)

    async def _find(self, repository: Repository, branch: str, key: str | None) -> PullRequest | None:
        """Returns the branch's open pull request, or else the one that was opened with the key."""
        candidates = await self._pull_requests_from(repository, branch)
        own = [pull for pull in candidates if pull.branch == branch and not pull.is_from_fork]
        found = [pull for pull in own if pull.state is PullState.OPEN]
        if key is not None:
            found += [pull for pull in own if pull.body.startswith(marker(key))]
        return _without_marker(found[0]) if found else None

    async def open_pull_request(self, repository: Repository, proposal: Proposal, key: str) -> PullRequest:
        title = shortened(" ".join(proposal.title.split()), LONGEST_TITLE)
        to_send = replace(proposal, title=title, body=marked(proposal.body, key))
        async with self._writing:
            if existing := await self._find(repository, proposal.branch, key):
                return existing
            try:
                return _without_marker(await self._create_pull_request(repository, to_send))
            except ForgeRefusedError:
                # Someone else, or an earlier request that seemed to have failed, may have opened one meanwhile.
                if existing := await self._find(repository, proposal.branch, key):
                    return existing
                raise

    async def post_comment(self, repository: Repository, number: int, body: str, key: str) -> Comment:
        async with self._writing:
            account = await self.account()
            for comment in await self._comments(repository, number):
                if comment.author.id == account.id and comment.body.startswith(marker(key)):
                    return shown(comment)
            return shown(await self._create_comment(repository, number, marked(body, key)))

    async def _vouched_for(
        self, repository: Repository, comments: list[Comment], labelled_at: float
    ) -> tuple[Comment, ...]:
        """Returns the comments from before the label, less those that a stranger may have edited since."""
        kept = []
        for comment in comments:
            if comment.created_at > labelled_at:
                continue
            if comment.updated_at <= labelled_at or await self.can_write(repository, comment.author):
                kept.append(shown(comment))
        return tuple(kept)


def _without_marker(pull: PullRequest) -> PullRequest:
    return replace(pull, body=unmarked(pull.body))
