"""Following pull requests: nothing is missed, and GitHub's limit is kept."""

import pytest

from hopd.forges.errors import ForgeDownError, ForgeNotFoundError
from hopd.forges.protocol import PullState
from hopd.forges.watching import POLL_EVERY, Sighting, Watched, Watcher
from tests.support.forges.busy_day import BusyDay
from tests.support.forges.memory import MemoryForges
from tests.support.forges.world import TOKEN

pytestmark = pytest.mark.anyio


class Following:
    """Follows pull requests as the fleet does, keeping only `read_up_to` across a restart."""

    def __init__(self, count):
        self.forges = MemoryForges(clock=lambda: 1_800_000_000)
        self.stage = self.forges.world.repository()
        self.read_up_to = {}
        for number in range(1, count + 1):
            self.stage.report(self.stage.push(f"hopd/{number}"), "unit", "success")
            self.stage.add("me", "A task", "", branch=f"hopd/{number}")
            self.read_up_to[number] = 0
        self.restart()

    def restart(self):
        self._watcher = Watcher(self.forges("gitea", "https://forge.test", TOKEN), self.forges.world.now)

    async def poll(self, times=1):
        """Returns the latest outcome for each pull request that was looked at."""
        outcomes = {}
        for _ in range(times):
            self.forges.world.skip(POLL_EVERY)
            watched = [Watched("me/app", number, mark) for number, mark in self.read_up_to.items()]
            async for outcome in self._watcher.poll(watched):
                outcomes[outcome.watched.number] = outcome
                if isinstance(outcome, Sighting):
                    self.read_up_to[outcome.watched.number] = outcome.read_up_to
        return outcomes


async def test_an_update_is_read_at_the_next_poll_and_quiet_ones_wait_their_turn():
    following = Following(100)
    await following.poll(3)
    assert await following.poll() == {}
    following.stage.comment("writer", 7, "Hello")
    following.stage.merge(8)
    seen = await following.poll()
    assert seen.keys() == {7, 8} and seen[7].conversation.comments[0].body == "Hello"
    assert seen[8].pull.state is PullState.MERGED


async def test_a_comment_that_leaves_the_time_of_the_update_unchanged_is_read_even_across_a_restart():
    following = Following(100)
    await following.poll()
    pull = following.stage.items[1]
    updated_at = pull.updated_at
    following.stage.comment("writer", 1, "In the same second")
    pull.updated_at = updated_at
    following.restart()
    assert len((await following.poll(3))[1].conversation.comments) == 1
    following.restart()
    assert [sighting.conversation for sighting in (await following.poll()).values()] == [None] * 100


async def test_a_conflict_is_reported_only_when_a_second_look_finds_it():
    following = Following(1)
    following.stage.make_conflict("hopd/1")
    assert [(await following.poll())[1].pull.has_conflict for _ in range(3)] == [None, True, True]
    following.stage.push("hopd/1")
    assert (await following.poll())[1].pull.has_conflict is None


async def test_an_outage_loses_nothing_and_a_missing_pull_request_holds_up_no_other():
    following = Following(2)
    await following.poll(3)
    following.stage.comment("writer", 2, "Hello")
    del following.stage.items[1]
    following.forges.failure = ForgeDownError("the forge did not answer")
    with pytest.raises(ForgeDownError):
        await following.poll()
    following.forges.failure = None
    seen = await following.poll()
    assert isinstance(seen[1].failure, ForgeNotFoundError) and seen[2].conversation.comments


async def test_a_comment_does_not_wait_for_many_new_pull_requests_to_be_read():
    day = BusyDay(repositories=1)
    await day.run(2)
    await day.run(10, comments_an_hour=60)
    assert len(day.delays["comment"]) >= 9 and max(day.delays["comment"]) <= POLL_EVERY


@pytest.mark.parametrize(
    ("repositories", "comments_an_hour"),
    [(4, 30), pytest.param(200, 30, marks=pytest.mark.extended), pytest.param(4, 2000, marks=pytest.mark.extended)],
)
async def test_two_hundred_pull_requests_stay_under_a_fifth_of_githubs_limit(repositories, comments_an_hour):
    day = BusyDay(repositories)
    await day.run(70, comments_an_hour, failures_an_hour=10)
    for _ in range(60):
        if day.unseen:
            await day.run(5)
    assert day.most_in_an_hour() < 1000
    assert not day.unseen and day.delays["comment"] and day.delays["failure"]
