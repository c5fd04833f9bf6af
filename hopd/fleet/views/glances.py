"""What a busy box is doing at one instant."""

from dataclasses import dataclass

from hopd.api.boxes import BoxView
from hopd.api.vocabulary import Status
from hopd.fleet.views.models import view_box
from hopd.store.queries.reports import BoxFacts
from hopd.store.records import Box, Run
from hopd.store.task_records import Phase


@dataclass(frozen=True)
class Glance:
    box: Box
    view: BoxView
    run: Run | None
    """The run that is under way, unless the box waits for its owner or at a cap."""
    phase: Phase | None
    seconds: float | None
    """How long the box's work has taken so far."""


def glance_at(facts: BoxFacts, now: float) -> Glance:
    view = view_box(facts)
    is_moving = view.status is Status.WORKING and not facts.hold
    under_way = [run for run in facts.runs if run.outcome is None and is_moving]
    phase = facts.errand.phase if facts.errand else None
    return Glance(facts.box, view, under_way[-1] if under_way else None, phase, facts.seconds_of_work(now))
