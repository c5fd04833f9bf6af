"""Builds the loops that watch forges."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.following.follower import Follower
from hopd.fleet.following.issues import IssueWatch
from hopd.fleet.following.rounds import Rounds
from hopd.fleet.following.sightings import Sightings
from hopd.fleet.forges.build import ForgeParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.projects.build import ProjectParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.tasks.build import TaskParts


@dataclass(frozen=True, kw_only=True)
class FollowingParts:
    follower: Follower
    issues: IssueWatch


def build_following(
    *,
    base: BaseParts,
    accounts: AccountParts,
    forges: ForgeParts,
    inbox: InboxParts,
    projects: ProjectParts,
    runs: RunParts,
    tasks: TaskParts,
) -> FollowingParts:
    sightings = Sightings(_store=base.store, _secrets=accounts.secrets, _clock=base.clock)
    rounds = Rounds(
        _store=base.store,
        _clients=forges.clients,
        _sightings=sightings,
        _reopening=tasks.reopening,
        _launcher=runs.launcher,
        _asks=inbox.asks,
        _secrets=accounts.secrets,
        _background=base.background,
    )
    follower = Follower(
        _store=base.store,
        _clients=forges.clients,
        _sightings=sightings,
        _rounds=rounds,
        _events=base.events,
        _background=base.background,
    )
    issues = IssueWatch(
        _store=base.store,
        _clients=forges.clients,
        _projects=projects.definitions,
        _delegations=tasks.delegations,
        _secrets=accounts.secrets,
        _notifier=inbox.notifier,
        _locks=base.locks,
        _events=base.events,
        _background=base.background,
    )
    return FollowingParts(follower=follower, issues=issues)
