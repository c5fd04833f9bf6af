"""Reads a task's history: which attempts the next one would go on from, and what they left for it."""

from dataclasses import dataclass

from hopd.api.vocabulary import AttemptKind
from hopd.core.errors import NotFoundError
from hopd.store.queries import Store
from hopd.store.records import Box, Run
from hopd.store.task_records import Attempt, Save


@dataclass(frozen=True)
class History:
    """A task's attempts, saves and runs. Each list is oldest first."""

    attempts: list[Attempt]
    saves: list[Save]
    runs: list[Run]

    @classmethod
    async def read(cls, store: Store, box: Box) -> "History":
        async with store.transaction(write=False):
            attempts = await store.delegations.attempts(box.id)
            saves = await store.delegations.saves(box.id)
            runs = await store.runs.of_task(box.id)
            return cls(attempts, saves, runs)

    @property
    def latest(self) -> Attempt:
        return self.attempts[-1]

    @property
    def last_that_began(self) -> Attempt:
        """The latest attempt, not counting retries that never reached their run, which would hide all earlier work."""
        return next((attempt for attempt in reversed(self.attempts) if self._work_behind(attempt.number)), self.latest)

    def lineage(self, number: int) -> list[int]:
        """Returns the numbers of that attempt, its parent and so on, back to one that began from nothing."""
        parents = {attempt.number: attempt.parent for attempt in self.attempts}
        numbers = [number]
        while parent := parents[numbers[-1]]:
            numbers.append(parent)
        return numbers

    def saves_behind(self, number: int) -> list[Save]:
        """Returns the saves of that attempt's lineage, the nearest first."""
        lineage = set(self.lineage(number))
        return [save for save in reversed(self.saves) if save.attempt in lineage]

    def _work_behind(self, number: int) -> list[Run]:
        """Returns the runs of the task itself in that attempt's lineage, the latest first."""
        lineage = set(self.lineage(number))
        return [run for run in reversed(self.runs) if run.role == "delegated" and run.attempt in lineage]

    def conversation_at(self, number: int) -> Run | None:
        """Returns the latest run of that attempt's lineage that said which conversation it was in."""
        return next((run for run in self._work_behind(number) if run.conversation), None)

    def work_of(self, attempt: Attempt) -> Run | None:
        """Returns the attempt's run of the task itself, if it has had one.

        For an attempt that was made by hand, that is the run whose work was changed.
        """
        runs = self._work_behind(attempt.number)
        if runs and (runs[0].attempt == attempt.number or attempt.kind is AttemptKind.BY_HAND):
            return runs[0]
        return None

    def steps_of(self, attempt: Attempt) -> list[Run]:
        """Returns all the attempt's runs, oldest first, including the one that `work_of` gives."""
        work = self.work_of(attempt)
        return [run for run in self.runs if run is work or run.attempt == attempt.number]

    def save_of(self, attempt: Attempt) -> Save | None:
        return next((save for save in self.saves if save.attempt == attempt.number), None)

    def next_attempt(self, kind: AttemptKind, parent: int | None, now: float, **fields: object) -> Attempt:
        """Returns a new attempt, without storing it. It has the latest one's options, unless `fields` replaces them."""
        inherited = self.latest.model_dump(
            include={"box_id", "options", "timeout", "check_command", "sealed_check", "notice", "is_planning"}
        )
        own = {"number": self.latest.number + 1, "kind": kind, "parent": parent, "created_at": now}
        return Attempt.model_validate(inherited | own | fields)


async def find_attempt(store: Store, box: Box, number: int) -> Attempt:
    """Returns the attempt with that number. Raises NotFoundError if the box has none."""
    attempts = await store.delegations.attempts(box.id)
    if not attempts:
        raise NotFoundError(f"{box.name} has no delegated task, and so no attempts", "leave out --attempt")
    if not 1 <= number <= len(attempts):
        hint = f"it has attempts 1 to {len(attempts)}" if len(attempts) > 1 else "it has only attempt 1"
        raise NotFoundError(f"{box.name} has no attempt {number}", hint)
    return attempts[number - 1]
