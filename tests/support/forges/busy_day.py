"""Two hundred open pull requests on the fake GitHub, followed by a `Watcher` on a clock that the caller moves."""

import random
from bisect import bisect_left
from dataclasses import replace
from unittest.mock import patch

import httpx2

from hopd.forges import github
from hopd.forges.connecting import Connector
from hopd.forges.protocol import JobState
from hopd.forges.watching import POLL_EVERY, Watched, Watcher
from tests.support.forges.github import FakeGitHub
from tests.support.forges.world import PEOPLE, TOKEN, World

PULL_REQUESTS = 200


class BusyDay:
    def __init__(self, repositories):
        self.world = World(clock=lambda: 1_800_000_000)
        self.github = FakeGitHub(self.world)
        no_pauses = replace(github.DIALECT, seconds_between_writes=0)
        with patch.object(github, "DIALECT", no_pauses):
            forge = Connector(httpx2.MockTransport(self.github), self.world.now)("github", "https://github.test", TOKEN)
        self._forge = forge
        self._watcher = Watcher(forge, self.world.now)
        self._random = random.Random(1)
        self._watched = {}
        self.unseen = {}
        """When each comment or CI failure that has not been reported yet took place, by its text or its job's name."""
        self.delays = {"comment": [], "failure": []}
        for count in range(PULL_REQUESTS):
            stage = self.world.repository(f"me/app-{count % repositories}")
            stage.report(stage.push(f"hopd/{count}"), "unit", "success", [])
            pull = stage.add("me", "A task", "", branch=f"hopd/{count}")
            self._watched[stage.repository, pull.number] = Watched(stage.repository, pull.number)

    async def run(self, minutes, comments_an_hour=0, failures_an_hour=0):
        """While there are comments, someone also pushes to each repository every minute, which defeats its ETags."""
        for _ in range(minutes):
            self.world.skip(POLL_EVERY)
            for kind, an_hour in (("comment", comments_an_hour), ("failure", failures_an_hour)):
                for _ in range(int(an_hour / 60 + self._random.random())):
                    self._make(kind)
            if comments_an_hour:
                for stage in self.world.repositories.values():
                    stage.push("main")
            async for sighting in self._watcher.poll(list(self._watched.values())):
                if self._note(sighting):
                    await self._follow_up(sighting)

    def _make(self, kind):
        repository, number = self._random.choice(list(self._watched))
        stage = self.world.repositories[repository]
        name = f"{kind} {next(self.world.ids)}"
        self.unseen[name] = self.world.now()
        if kind == "comment":
            stage.comment("writer", number, name)
        else:
            stage.report(stage.head_of(stage.items[number]), name, "failure", [])

    async def _follow_up(self, sighting):
        """Makes the calls that the daemon makes for one round: to read its news, around its push, and to reply."""
        forge, repository, pull = self._forge, sighting.watched.repository, sighting.pull
        await forge.can_write(repository, PEOPLE["writer"])
        await forge.jobs(repository, await forge.branch_head(repository, pull.base))
        for _ in ("before the push", "after it"):
            await forge.pull_request(repository, pull.number)
        await forge.post_comment(repository, pull.number, "Done.", str(next(self.world.ids)))

    def _note(self, sighting):
        """Returns whether the sighting has news."""
        key = (sighting.watched.repository, sighting.watched.number)
        self._watched[key] = Watched(*key, sighting.read_up_to)
        names = [job.name for job in sighting.jobs if job.state is JobState.FAILED]
        if sighting.conversation:
            names += [comment.body for comment in sighting.conversation.comments]
        news = self.unseen.keys() & names
        for name in news:
            self.delays[name.split()[0]].append(self.world.now() - self.unseen.pop(name))
        return bool(news)

    def most_in_an_hour(self):
        """Returns the most requests that the fake counted against its limit in any hour."""
        times = self.github.charged_at
        return max(bisect_left(times, moment + 3600) - position for position, moment in enumerate(times))
