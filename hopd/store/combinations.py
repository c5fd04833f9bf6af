"""How far a `merge` has come: which branches are in, and what the checks so far have shown.

Each attempt of the task tries the first few branches that are still in. While all of them fail together, the attempts
halve the range between a number that passes and one that fails. The branch at which the check begins to fail is then
left out, and the next attempt tries all the others.
"""

from pydantic import BaseModel


class Part(BaseModel):
    """One task whose branch is to be combined."""

    box_id: str
    name: str
    attempt: int | None = None
    commit: str | None = None
    check: str | None = None
    """The task's own check, with secrets masked."""
    setup: str | None = None
    ref: str | None = None
    """The ref that the task started from. It is empty for the default branch, and None for someone's pull request."""
    builds_on: str | None = None
    """The id of the box whose branch the task started from."""
    merged_as: str | None = None
    """The commit that has this branch and all those before it."""
    left_out: str = ""
    """Why the branch is left out, as words to follow its name. It is empty if the branch is still in."""


class Combination(BaseModel):
    parts: list[Part]
    has_own_check: bool = False
    """Whether `merge` was given a check, which then stands for those of the tasks."""
    place: str | None = None
    """The repository's folder in the machine of the first task that was merged."""
    begun_in: int | None = None
    """The number of the first attempt, or of the retry, in whose machine the commits were made."""
    tried: int = 0
    """How many of the branches that are in the present attempt has."""
    passing: int = 0
    """How many are known to pass together."""
    failing: int | None = None
    """The fewest that are known to fail together."""
    conflicts: list[str] = []
    """The files in which the next branch conflicts, while the present attempt is an agent's try at resolving that."""
    conflicts_on: str | None = None
    """The commit that the conflicting branch is being merged into."""
    arranged_for: int | None = None
    """The number of the attempt that the machine's files have been readied for."""

    @property
    def kept(self) -> list[Part]:
        return [part for part in self.parts if not part.left_out]

    @property
    def is_whole(self) -> bool:
        """Whether the present attempt has every branch that is not left out."""
        return not self.conflicts and 0 < self.tried == len(self.kept)

    @property
    def next_to_try(self) -> int:
        return len(self.kept) if self.failing is None else (self.passing + self.failing) // 2

    def leave_out(self, part: Part, reason: str) -> None:
        """Leaves out a branch, and those that have its commits. The branches after it have to be merged again."""
        for later in self.parts[self.parts.index(part) :]:
            later.merged_as = None
        part.left_out = reason
        for later in self.kept:
            if later.builds_on == part.box_id:
                self.leave_out(later, f"builds on {part.name}")
        self.failing = None

    def learn(self, *, has_passed: bool, setup: str | None = None) -> None:
        """Takes in the present attempt's verdict, and leaves out the branch that is to blame once that is known."""
        if has_passed:
            self.passing = self.tried
        else:
            # A check that has passed may fail the next time, so what was known may no longer hold.
            self.passing = self.passing if self.passing < self.tried else 0
            self.failing = self.tried
        if self.failing == self.passing + 1:
            is_first = self.passing == 0
            reason = "fails the check on the newest commit" if is_first else "fails the check with those before it"
            part = self.kept[self.passing]
            if part.setup not in (None, setup):
                reason = "fails the check in a machine that has had another task's set-up"
            self.leave_out(part, reason)
