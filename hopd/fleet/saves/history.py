"""Reads a task's history: which attempts the next one would go on from, and what they left for it."""

from dataclasses import dataclass

from hopd.core.errors import NotFoundError
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.task_records import Attempt, AttemptKind, Save


@dataclass(frozen=True)
class History:
    attempts: list[Attempt]
    saves: list[Save]
    runs: list[Run]
    """Each list is oldest first."""

    @classmethod
    async def read(cls, store: Store, box: Box) -> "History":
        async with store.transaction(write=False):
            attempts = await store.delegations.attempts(box.id)
            return cls(attempts, await store.delegations.saves(box.id), await store.runs.of_task(box.id))

    @property
    def latest(self) -> Attempt:
        return self.attempts[-1]

    @property
    def last_that_began(self) -> Attempt:
        """The latest, but for retries that never reached their run, which would hide all the work before them."""
        return next((attempt for attempt in reversed(self.attempts) if self._work_behind(attempt.number)), self.latest)

    def lineage(self, number: int) -> list[int]:
        """That attempt, its parent and so on, back to one that began from nothing."""
        parents = {attempt.number: attempt.parent for attempt in self.attempts}
        found = [number]
        while parent := parents[found[-1]]:
            found.append(parent)
        return found

    def saves_behind(self, number: int) -> list[Save]:
        """Those of that attempt's lineage, the nearest first."""
        lineage = set(self.lineage(number))
        return [save for save in reversed(self.saves) if save.attempt in lineage]

    def _work_behind(self, number: int) -> list[Run]:
        lineage = set(self.lineage(number))
        return [run for run in reversed(self.runs) if run.role == "delegated" and run.attempt in lineage]

    def conversation_at(self, number: int) -> Run | None:
        """The latest run of that attempt's lineage that said which conversation it was in."""
        return next((run for run in self._work_behind(number) if run.conversation), None)

    def work_of(self, attempt: Attempt) -> Run | None:
        """The run of the task itself. Work that was changed by hand has the run that it came from."""
        run = next(iter(self._work_behind(attempt.number)), None)
        return run if run and (run.attempt == attempt.number or attempt.kind is AttemptKind.BY_HAND) else None

    def steps_of(self, attempt: Attempt) -> list[Run]:
        """Oldest first, with `work_of`."""
        work = self.work_of(attempt)
        return [run for run in self.runs if run is work or run.attempt == attempt.number]

    def save_of(self, attempt: Attempt) -> Save | None:
        return next((save for save in self.saves if save.attempt == attempt.number), None)

    def next_attempt(self, kind: AttemptKind, parent: int | None, now: float, **fields: object) -> Attempt:
        """It has the options of the latest, but for those in `fields`."""
        inherited = self.latest.model_dump(
            include={"box_id", "options", "timeout", "check_command", "sealed_check", "notice"}
        )
        own = {"number": self.latest.number + 1, "kind": kind, "parent": parent, "created_at": now}
        return Attempt.model_validate(inherited | own | fields)


async def find_attempt(store: Store, box: Box, number: int) -> Attempt:
    attempts = await store.delegations.attempts(box.id)
    if not attempts:
        raise NotFoundError(f"{box.name} has no delegated task, and so no attempts", "leave out --attempt")
    if not 1 <= number <= len(attempts):
        hint = f"it has 1 to {len(attempts)}" if len(attempts) > 1 else "it has only attempt 1"
        raise NotFoundError(f"{box.name} has no attempt {number}", hint)
    return attempts[number - 1]
