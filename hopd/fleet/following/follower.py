"""Polls the open pull requests. Each of a user's forges has its own loop, so that a slow one holds up no other."""

from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import anyio

from hopd.core.concurrency import Background
from hopd.core.errors import HopdError
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.following.rounds import Rounds
from hopd.fleet.following.sightings import Sightings
from hopd.fleet.forges.clients import ForgeClients, Remote
from hopd.forges.errors import ForgeError
from hopd.forges.protocol import Repository
from hopd.forges.watching import POLL_EVERY, Unreadable, Watched, Watcher
from hopd.store.pull_records import Pull
from hopd.store.queries import Store

_PAUSE = 0.5


@dataclass
class Follower:
    _store: Store
    _clients: ForgeClients
    _sightings: Sightings
    _rounds: Rounds
    _events: Events
    _background: Background

    def __post_init__(self) -> None:
        self._served: set[tuple[int, str]] = set()
        """The user's id and the host of each forge that has a loop."""

    async def run_forever(self) -> None:
        async for _ in self._events.follow(Topic.rows("pulls"), Topic.rows("trash"), pause=_PAUSE):
            await self._store.pulls.delete_unneeded()
            for user_id, host in set(await self._store.pulls.forges_to_watch()) - self._served:
                self._served.add((user_id, host))
                self._background.start_with_retry(partial(self._serve, user_id, host))

    async def _serve(self, user_id: int, host: str) -> None:
        """Runs for as long as the forge has an open pull request of the user's."""
        topics = [Topic.rows(table, user_id) for table in ("errands", "asks", "pulls")]
        while True:
            next_poll = anyio.current_time() + POLL_EVERY
            held_up: set[str] = set()
            # The replies go first, since one that was posted just before a crash is known by its id only afterwards.
            await self._act(user_id, host, held_up)
            pulls = await self._store.pulls.watched(user_id, host)
            if not pulls:
                break
            await self._poll(pulls)
            while True:
                changed = self._events.watch(*topics)
                await self._act(user_id, host, held_up)
                with anyio.CancelScope(deadline=next_poll) as waiting:
                    await changed.wait()
                    await anyio.sleep(_PAUSE)
                if waiting.cancelled_caught:
                    break
        self._served.discard((user_id, host))
        self._events.publish(Topic.rows("pulls"))

    async def _act(self, user_id: int, host: str, held_up: set[str]) -> None:
        """Does what is due. What fails is added to `held_up`, and is not tried again before the next poll."""
        for pull_id in await self._store.pulls.ids_with_something_due(user_id, host):
            pull = await self._store.pulls.get(pull_id)
            if pull is None or pull_id in held_up or not (pull.news or pull.reply_attempt):
                continue
            obstacle = ""
            try:
                await self._rounds.act(pull)
            except HopdError as error:
                held_up.add(pull_id)
                if not isinstance(error, ForgeError):  # `forge ls` and the digest have those.
                    obstacle = str(error)
            await self._sightings.set_why_news_waits(pull, obstacle)

    async def _poll(self, pulls: list[Pull]) -> None:
        by_token: dict[Watcher, list[Pull]] = defaultdict(list)
        remotes: dict[Watcher, Remote] = {}
        for pull in pulls:
            try:
                remote = await self._clients.find(pull.user_id, pull.workspace, pull.git_url)
            except HopdError as error:
                await self._sightings.add_notices(pull, f"it cannot be read: {error}")
                continue
            by_token[remote.watcher].append(pull)
            remotes[remote.watcher] = remote
        for watcher, followed in by_token.items():
            with suppress(ForgeError):
                await self._poll_with_one_token(remotes[watcher], followed)

    async def _poll_with_one_token(self, remote: Remote, pulls: list[Pull]) -> None:
        by_watched = {Watched(Repository(pull.repository), pull.number, pull.read_up_to): pull for pull in pulls}
        async with self._clients.calling(remote) as forge:
            async for found in remote.watcher.poll(by_watched):
                pull = by_watched[found.watched]
                if isinstance(found, Unreadable):
                    await self._sightings.add_notices(pull, f"it cannot be read: {found.failure}")
                else:
                    await self._sightings.record(forge, pull.id, found)
