"""Stores what a look at a pull request has found: its state, and the news that the agent is to act on."""

from contextlib import suppress
from dataclasses import dataclass

from box_guest.protocol.text import line
from hopd.fleet.accounts.secrets import SecretStore
from hopd.fleet.base.clock import Clock
from hopd.fleet.following.news import Reading
from hopd.fleet.runs.launch import SHELL
from hopd.forges.errors import ForgeNotFoundError, ForgeRefusedError
from hopd.forges.protocol import Forge, JobState, PullState, Repository
from hopd.forges.watching import Sighting
from hopd.store.pull_records import Pull
from hopd.store.queries import Store
from hopd.store.task_records import Delegation, Phase

_MOST_NOTICES = 5
_MOST_FAILED_JOBS = 5
_MOST_NEWS = 100
_WAIT_FOR_OTHER_JOBS = 1200
"""For this many seconds after a job has failed, the others are let finish, so that one follow-up has them all."""


@dataclass
class Sightings:
    _store: Store
    _secrets: SecretStore
    _clock: Clock

    def __post_init__(self) -> None:
        self._failed_at: dict[str, float] = {}
        """When a job was first seen to fail, by the id of its pull request."""

    async def add_notices(self, pull: Pull, *notices: str) -> None:
        """Adds notices that the pull request does not have yet. Only the last few are kept."""
        shown = [line(self._secrets.mask(pull.user_id, notice), 300) for notice in notices]
        async with self._store.transaction():
            current = await self._store.pulls.get(pull.id)
            if current and not set(shown) <= set(current.notices):
                await self._store.pulls.update(
                    pull, notices=list(dict.fromkeys(current.notices + shown))[-_MOST_NOTICES:]
                )

    async def set_why_news_waits(self, pull: Pull, obstacle: str) -> None:
        shown = line(self._secrets.mask(pull.user_id, obstacle), 300)
        if shown != pull.why_news_waits:
            await self._store.pulls.update(pull, why_news_waits=shown)

    async def record(self, forge: Forge, pull_id: str, sighting: Sighting) -> None:
        pull = await self._store.pulls.get(pull_id)
        delegation = await self._store.delegations.of(pull.box_id or "") if pull else None
        if pull is None or delegation is None:
            return
        if sighting.pull.state is not PullState.OPEN:
            await self._record_its_end(forge, pull, sighting)
            return
        reading = Reading(forge, pull)
        read_up_to = sighting.read_up_to
        try:
            if pull.is_followed:
                await self._read(reading, pull, delegation, sighting)
        except (ForgeNotFoundError, ForgeRefusedError) as error:
            reading.notices.append(f"some of its news could not be read: {error}")
            read_up_to = pull.read_up_to
        if reading.news and delegation.task.agent == SHELL:
            reading.notices += [f"a command cannot be followed up: {news.headline}" for news in reading.news]
            reading.news = []
        async with self._store.transaction():
            await self._store_reading(pull.id, reading, sighting, read_up_to)
            await self.add_notices(pull, *reading.notices)

    async def _read(self, reading: Reading, pull: Pull, delegation: Delegation, sighting: Sighting) -> None:
        if sighting.conversation:
            await reading.read(sighting.conversation)
        if sighting.jobs_failure:
            reading.notices.append(f"its CI could not be read: {sighting.jobs_failure}")
        errand = delegation.errand
        if errand.phase is not Phase.FINISHED:
            return  # The work that is under way is about to replace the commit.
        if errand.is_behind:
            reading.note_a_refused_push(errand.number)
        reading.read_conflict(sighting)
        if any(job.state is JobState.FAILED for job in sighting.jobs):
            waited = self._clock() - self._failed_at.setdefault(pull.id, self._clock())
            await reading.read_jobs(sighting, waits_for_others=waited < _WAIT_FOR_OTHER_JOBS)
        else:
            self._failed_at.pop(pull.id, None)

    async def _store_reading(self, pull_id: str, reading: Reading, sighting: Sighting, read_up_to: float) -> None:
        """Stores the news together with its ids, so that a crash neither loses nor repeats any."""
        pull = await self._store.pulls.get(pull_id)
        if pull is None:
            return
        news = [one for one in pull.news if one.commit in (None, sighting.pull.head_commit)]
        for one in reading.news:
            news.append(one.model_copy(update={"text": self._secrets.mask(pull.user_id, one.text)}))
        if len(news) > _MOST_NEWS:
            reading.notices.append(f"over {_MOST_NEWS} requests were waiting, so the oldest were dropped")
        changes = {
            "news": news[-_MOST_NEWS:],
            "handled": pull.handled + reading.handled,
            "read_up_to": read_up_to,
            "base": sighting.pull.base,
            "conflicting_commit": _conflicting_commit(pull, sighting),
            "failed_jobs": self._failed_jobs(pull, sighting),
        }
        if not news and pull.ask_id:
            await self._store.asks.withdraw(pull.ask_id, self._clock())
        if pull.model_copy(update=changes) != pull:
            await self._store.pulls.update(pull, **changes)

    def _failed_jobs(self, pull: Pull, sighting: Sighting) -> list[str]:
        names = [job.name for job in sighting.jobs if job.state is JobState.FAILED]
        return [line(self._secrets.mask(pull.user_id, name), 60) for name in names[:_MOST_FAILED_JOBS]]

    async def _record_its_end(self, forge: Forge, pull: Pull, sighting: Sighting) -> None:
        """Pull requests that were stacked on a merged one get its base, since its branch may now be deleted."""
        found = sighting.pull
        if found.state is PullState.MERGED:
            for stacked in await self._store.pulls.stacked_on(pull):
                with suppress(ForgeNotFoundError, ForgeRefusedError):
                    await forge.update_pull_request(Repository(pull.repository), stacked.number, base=found.base)
                    await self._store.pulls.update(stacked, base=found.base)
        self._failed_at.pop(pull.id, None)
        async with self._store.transaction():
            if pull.ask_id:
                await self._store.asks.withdraw(pull.ask_id, self._clock())
            await self._store.pulls.update(pull, state=found.state, base=found.base, news=[], ask_id=None)


def _conflicting_commit(pull: Pull, sighting: Sighting) -> str | None:
    """While the forge has no answer, what it last said of the same commit stands."""
    found = sighting.pull
    has_conflict = found.has_conflict
    if has_conflict is None:
        has_conflict = pull.conflicting_commit == found.head_commit
    return found.head_commit if has_conflict else None
