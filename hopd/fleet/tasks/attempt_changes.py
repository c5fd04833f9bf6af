"""What `continue` and `retry` may change of a task, from their attempt on."""

import math
from dataclasses import dataclass

from hopd.api.endpoints import NO_ENDPOINT
from hopd.api.tasks import AttemptOptions
from hopd.core.errors import OptionError, RefusedError, UsageError
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.accounts.typed_text import TypedText
from hopd.fleet.base.durations import is_never, seconds
from hopd.fleet.runs.launch import SHELL
from hopd.fleet.tasks.task_options import budget
from hopd.store.queries import Store
from hopd.store.records import Box, Options
from hopd.store.task_records import Attempt, Task


@dataclass(frozen=True)
class Changes:
    """The parsed options of a new attempt. A field that is None leaves that option as it is."""

    model: str | None = None
    endpoint: str | None = None
    timeout: float | None = None
    """The time limit in seconds. It is infinite for `never`, which takes the limit away."""
    check: str | None = None
    max_cost: float | None = None
    batch_cost: float | None = None

    @classmethod
    def parse(cls, options: AttemptOptions) -> "Changes":
        if options.model is not None and (not options.model.strip() or "\0" in options.model):
            raise OptionError("--model", "needs a model's name", "give one, or leave the option out")
        if options.check is not None and not options.check.strip():
            raise OptionError("--check", "has no command", "give one, or leave the option out")
        return cls(
            model=options.model,
            endpoint=options.endpoint,
            timeout=math.inf if is_never(options.timeout) else seconds(options.timeout, "--timeout"),
            check=options.check,
            max_cost=budget(options.max_cost, "--max-cost"),
            batch_cost=budget(options.batch_cost, "--batch-cost"),
        )

    @property
    def sets_a_budget(self) -> bool:
        return self.max_cost is not None or self.batch_cost is not None

    def applied_to(self, options: Options) -> Options:
        """A model's name means nothing on another server, so a new endpoint brings its own model."""
        stays = self.endpoint in (None, options.endpoint or NO_ENDPOINT)
        model = self.model or (options.model if stays else None)
        endpoint = {"endpoint": self.endpoint, "endpoint_scope": None} if self.endpoint else {}
        return options.model_copy(update={"model": model, **endpoint})

    def timeout_after(self, before: float | None) -> float | None:
        return None if self.timeout == math.inf else self.timeout or before

    def fields_after(self, box: Box, task: Task, last: Attempt, typed: TypedText) -> dict[str, object]:
        """Returns the fields in which the next attempt may differ from the last."""
        if (self.model or self.endpoint) and task.agent == SHELL:
            option = "--model" if self.model else "--endpoint"
            raise UsageError(f"{option} is for an agent, and the task of {box.name} is a command", "leave it out")
        fields: dict[str, object] = {
            "options": self.applied_to(last.options),
            "timeout": self.timeout_after(last.timeout),
        }
        if self.check is not None:
            fields["check_command"], fields["sealed_check"] = typed.store(box, self.check)
        return fields

    async def check_budgets(self, store: Store, who: Principal, box: Box) -> None:
        if self.batch_cost is None:
            return
        if await store.batches.of_box(box.id) is None:
            raise UsageError(f"{box.name} is in no batch", "give --max-cost instead of --batch-cost")
        if await store.batches.shares_a_budget_beyond(who.boxes, box.id):
            raise RefusedError(f"the batch of {box.name} has boxes that are not for this credential", "ask its owner")

    async def set_budgets(self, store: Store, who: Principal, box: Box) -> None:
        """Stores the new budgets, and whose caps the work counts against.

        This also lets a batch that was stopped at its budget ask its owner again.
        """
        await store.boxes.count_new_work_against(box.id, who.tokens)
        if self.max_cost is not None:
            await store.boxes.set_budget(box.id, self.max_cost)
        if not await store.batches.shares_a_budget_beyond(who.boxes, box.id):
            await store.batches.set_stopped(box.id, False)
            batch = await store.batches.of_box(box.id)
            if batch and self.batch_cost is not None:
                await store.batches.change_budget(batch.id, self.batch_cost)
