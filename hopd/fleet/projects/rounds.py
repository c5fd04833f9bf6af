"""Has the tasks of a project that are due together share one fetch, and one run of the set-up.

The first of them leads a round: it brings the prepared machine up to date in its own box. The others wait in the queue,
where they take no room, and then start from what it made. Rounds are kept only in memory. After a restart the leader
goes on from its errand, and at worst the tasks that waited fetch once more.
"""

from dataclasses import dataclass, field

from hopd.fleet.base.clock import Clock
from hopd.fleet.base.events import Events, Topic
from hopd.fleet.projects.prepared_machines import Recipe

_FRESH_FOR = 10
"""The seconds for which a round that has ended still serves. A task that had to wait longer for room fetches again."""
_FAILURE_KEPT_FOR = 86400


@dataclass
class Round:
    leader_id: str
    leader_name: str
    waiting: set[str] = field(default_factory=set)
    """The ids of the boxes that are waiting for this round."""
    fetched_at: float = 0
    """When the leader began to fetch. The round's commit is the newest only for tasks that were queued by then."""
    ended_at: float | None = None
    snapshot_id: str | None = None
    """The prepared machine that the round ended with. It is None after a failure, or if none can be shared."""
    failure: str = ""
    fails_the_whole_queue: bool = False
    """Whether the failure is one that every queued task would meet, unlike a fetch that failed once."""


@dataclass
class Rounds:
    _events: Events
    _clock: Clock

    def __post_init__(self) -> None:
        self._rounds: dict[Recipe, Round] = {}

    def under_way(self, recipe: Recipe) -> Round | None:
        latest = self._rounds.get(recipe)
        return latest if latest and latest.ended_at is None else None

    def serving(self, recipe: Recipe, box_id: str, queued_at: float) -> Round | None:
        """Returns the round that has ended, if its result holds for a task that was queued at that time."""
        latest = self._rounds.get(recipe)
        if latest is None or latest.ended_at is None:
            return None
        was_queued_before = queued_at <= latest.fetched_at
        if latest.failure:
            has_waited = box_id in latest.waiting and queued_at <= latest.ended_at
            return latest if has_waited or (was_queued_before and latest.fails_the_whole_queue) else None
        return latest if was_queued_before and self._clock() - latest.ended_at <= _FRESH_FOR else None

    def begin(self, recipe: Recipe, box_id: str, box_name: str) -> Round:
        """Returns the round that the box leads, and begins one if it has none."""
        long_ago = self._clock() - _FAILURE_KEPT_FOR
        self._rounds = {
            key: old for key, old in self._rounds.items() if old.ended_at is None or old.ended_at > long_ago
        }
        current = self.under_way(recipe)
        if current is None or current.leader_id != box_id:
            current = Round(box_id, box_name, waiting=current.waiting if current else set())
            self._rounds[recipe] = current
        return current

    def end(self, ending: Round) -> None:
        ending.ended_at = self._clock()
        self._events.publish(Topic.rows("errands"))

    def give_up(self, box_id: str) -> None:
        """Forgets a round that its leader has left unfinished, so that the next task leads another."""
        for recipe, current in list(self._rounds.items()):
            if current.leader_id == box_id and current.ended_at is None:
                del self._rounds[recipe]

    def forget_results(self, user_id: int, project: str, *, even_failures: bool) -> None:
        """Keeps the project's ended rounds from serving any more tasks."""
        for recipe, ended in list(self._rounds.items()):
            is_the_projects = (recipe.user_id, recipe.project) == (user_id, project)
            if is_the_projects and ended.ended_at is not None and (even_failures or not ended.failure):
                del self._rounds[recipe]

    def waiting_ids(self) -> set[str]:
        return {box_id for current in self._rounds.values() if current.ended_at is None for box_id in current.waiting}
