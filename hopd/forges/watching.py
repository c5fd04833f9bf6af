"""Follows many pull requests with one token, within a fixed share of the forge's hourly limit.

One list for each repository shows which pull requests were updated, and those are read at once. A CI result or a
conflict updates nothing, so each pull request is also read in its turn. Two allowances bound what all that may cost.
When they run out, news comes later, and none is lost.
"""

from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from hopd.forges.errors import ForgeError, ForgeNotFoundError, ForgeRefusedError
from hopd.forges.protocol import Conversation, Forge, Job, JobState, PullRequest, PullState, Repository, Traffic

POLL_EVERY = 60
"""How often to call `poll`, in seconds. More frequent calls cost no more."""
_SECONDS_FOR_EACH = 9
"""A round of quiet pull requests takes this long for each, which is half an hour for 200."""
_LOOK_SOON = 120
_MAY_BE_EARLY = 15
"""A look begins a little after its poll does. Without this, one that is due in a minute would miss the next poll."""
_SETTLES_IN = 90
"""For this long after an update, more may be said without the time of the update changing.

Those times are whole seconds, and GitLab moves one at most once a minute.
"""
_CI_STARTS_WITHIN = 600


@dataclass(frozen=True)
class Watched:
    repository: Repository
    number: int
    read_up_to: float = 0
    """The `read_up_to` of the latest sighting that the caller has dealt with. Store it, to spare reading at a start."""


@dataclass(frozen=True, kw_only=True)
class Sighting:
    """The whole of how a pull request stands. It may repeat what an earlier one said, so tell news by its ids."""

    watched: Watched
    pull: PullRequest
    """Its `has_conflict` is true only once two looks in a row have found a conflict, at the same commit."""
    jobs: list[Job]
    """The CI jobs of its latest commit. A pull request that is not open has none."""
    jobs_failure: ForgeError | None
    """Why the jobs could not be read, as when the token may not. The rest of the sighting is still good."""
    conversation: Conversation | None
    """None if nothing has been said since the `read_up_to` that was given, or if the pull request is not open."""
    read_up_to: float


@dataclass(frozen=True)
class Unreadable:
    """A pull request that is gone, or that the token may not read. The others are still followed."""

    watched: Watched
    failure: ForgeError


@dataclass
class _Progress:
    """What is remembered of one pull request between looks."""

    due_at: float = 0
    is_urgent: bool = False
    updated_at: float | None = None
    update_seen_at: float = 0
    head_commit: str = ""
    head_seen_at: float = 0
    had_conflict: bool = False


@dataclass
class _Listing:
    due_at: float = 0
    latest_update: float | None = None


class _Allowance:
    """A number of requests that grows at a steady rate, up to `most`. A job that has begun may overdraw it."""

    def __init__(self, an_hour: int, most: int, traffic: Traffic, clock: Callable[[], float]) -> None:
        self._a_second = an_hour / 3600
        self._most = most
        self._traffic = traffic
        self._clock = clock
        self._left = float(most)
        self._counted_at = clock()

    def has_room(self) -> bool:
        now = self._clock()
        self._left = min(self._most, self._left + max(0, now - self._counted_at) * self._a_second)
        self._counted_at = now
        return self._left >= 1

    def charge(self, requests: int) -> None:
        """Takes off requests that were made for other work. A burst of those holds up the looks only for a while."""
        self._left = max(self._left - requests, min(self._left, -self._most))

    @contextmanager
    def spending(self) -> Iterator[None]:
        before = self._traffic.charged
        try:
            yield
        finally:
            self._left -= self._traffic.charged - before


class Watcher:
    def __init__(self, forge: Forge, clock: Callable[[], float]) -> None:
        self._forge = forge
        self._clock = clock
        # Together these come to 900 in any hour. A fifth of GitHub's limit is 1,000.
        self._for_lists = _Allowance(an_hour=180, most=20, traffic=forge.traffic, clock=clock)
        self._for_looks = _Allowance(an_hour=600, most=100, traffic=forge.traffic, clock=clock)
        self._progress: dict[tuple[Repository, int], _Progress] = {}
        self._listings: dict[Repository, _Listing] = {}
        self._charged_before = forge.traffic.charged

    def _count_other_work(self) -> None:
        """Charges the looks for the token's other requests since the watcher's last, such as replies and logs."""
        self._for_looks.charge(self._forge.traffic.charged - self._charged_before)
        self._charged_before = self._forge.traffic.charged

    @contextmanager
    def _spending(self, allowance: _Allowance) -> Iterator[None]:
        self._count_other_work()
        try:
            with allowance.spending():
                yield
        finally:
            self._charged_before = self._forge.traffic.charged

    async def poll(self, watched: Collection[Watched]) -> AsyncIterator[Sighting | Unreadable]:
        """Looks at those pull requests whose turn has come. Give it all that the token follows, from one task.

        Raises a ForgeError if the forge is down, slow, limiting the token or refusing it. The next poll goes on
        from there.
        """
        by_key = {(one.repository, one.number): one for one in watched}
        self._progress = {key: self._progress.get(key) or _Progress() for key in by_key}
        self._listings = {repository: self._listings.get(repository) or _Listing() for repository, _ in by_key}
        started_at = self._clock()

        for repository, listing in sorted(self._listings.items(), key=lambda item: item[1].due_at):
            if listing.due_at <= started_at and self._for_lists.has_room():
                listing.due_at = started_at + POLL_EVERY / 2
                # If the repository is gone, the looks at its pull requests say so.
                with self._spending(self._for_lists), suppress(ForgeNotFoundError, ForgeRefusedError):
                    await self._list(repository, listing, by_key)

        for key, progress in sorted(self._progress.items(), key=lambda item: (not item[1].is_urgent, item[1].due_at)):
            if (progress.is_urgent or progress.due_at <= started_at + _MAY_BE_EARLY) and self._for_looks.has_room():
                with self._spending(self._for_looks):
                    outcome = await self._look_or_give_up(by_key[key], progress)
                yield outcome

    async def _list(
        self, repository: Repository, listing: _Listing, watched: dict[tuple[Repository, int], Watched]
    ) -> None:
        updates = await self._forge.updated_pull_requests(repository, listing.latest_update)
        for number, updated_at in updates.items():
            if progress := self._progress.get((repository, number)):
                # One that has never been read waits its turn until it changes, or many new ones would hold up all news.
                known = progress.updated_at or watched[repository, number].read_up_to or listing.latest_update
                if known is not None and updated_at > known:
                    progress.is_urgent = True
        listing.latest_update = max(updates.values(), default=None)

    async def _look_or_give_up(self, watched: Watched, progress: _Progress) -> Sighting | Unreadable:
        # It goes to the back of the queue first, so that one which always fails cannot hold up the others.
        progress.is_urgent = False
        progress.due_at = self._clock()
        try:
            return await self._look(watched, progress)
        except (ForgeNotFoundError, ForgeRefusedError) as failure:
            progress.due_at = self._clock() + self._length_of_a_round()
            return Unreadable(watched, failure)

    async def _look(self, watched: Watched, progress: _Progress) -> Sighting:
        now = self._clock()
        pull = await self._forge.pull_request(watched.repository, watched.number)
        if pull.updated_at != progress.updated_at:
            progress.updated_at = pull.updated_at
            progress.update_seen_at = now
        if pull.head_commit != progress.head_commit:
            progress.head_commit = pull.head_commit
            progress.head_seen_at = now
            progress.had_conflict = False

        is_open = pull.state is PullState.OPEN
        conversation = None
        read_up_to = watched.read_up_to
        if is_open and pull.updated_at > read_up_to:
            conversation = await self._forge.conversation(watched.repository, watched.number)
            if now - progress.update_seen_at >= _SETTLES_IN:
                read_up_to = pull.updated_at
        jobs: list[Job] = []
        jobs_failure = None
        if is_open and pull.head_commit:
            try:
                jobs = await self._forge.jobs(watched.repository, pull.head_commit)
            except (ForgeNotFoundError, ForgeRefusedError) as failure:
                jobs_failure = failure

        is_new_conflict = pull.has_conflict is True and not progress.had_conflict
        if pull.has_conflict is not None:
            progress.had_conflict = pull.has_conflict
        if is_new_conflict:
            pull = replace(pull, has_conflict=None)
        may_start_ci = not jobs and now - progress.head_seen_at < _CI_STARTS_WITHIN
        is_ci_running = any(job.state is JobState.PENDING for job in jobs)
        is_unsettled = read_up_to < pull.updated_at or pull.has_conflict is None or may_start_ci or is_ci_running
        wait = self._length_of_a_round()
        progress.due_at = now + (min(wait, _LOOK_SOON) if is_open and is_unsettled else wait)
        return Sighting(
            watched=watched,
            pull=pull,
            jobs=jobs,
            jobs_failure=jobs_failure,
            conversation=conversation,
            read_up_to=read_up_to,
        )

    def _length_of_a_round(self) -> float:
        return max(POLL_EVERY, _SECONDS_FOR_EACH * len(self._progress))
