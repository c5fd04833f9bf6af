"""Builds the parts that show users their boxes and tasks."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.boxes.build import BoxParts
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.sessions.build import SessionParts
from hopd.fleet.views.daily_digest import DailyDigest
from hopd.fleet.views.digest import Digests
from hopd.fleet.views.feed import Feed
from hopd.fleet.views.logs import Logs
from hopd.fleet.views.queries import Reports
from hopd.fleet.views.surfaces import Surfaces


@dataclass(frozen=True, kw_only=True)
class ViewParts:
    reports: Reports
    feed: Feed
    logs: Logs
    surfaces: Surfaces
    digests: Digests
    daily_digest: DailyDigest


def build_views(
    *,
    base: BaseParts,
    accounts: AccountParts,
    inbox: InboxParts,
    boxes: BoxParts,
    runs: RunParts,
    sessions: SessionParts,
    public_url: str,
) -> ViewParts:
    reports = Reports(_store=base.store, _urls=boxes.urls, _events=base.events, _clock=base.clock)
    logs = Logs(
        _store=base.store,
        _launcher=runs.launcher,
        _transcripts=runs.transcripts,
        _traces=runs.traces,
        _session_log=sessions.log,
        _events=base.events,
    )
    surfaces = Surfaces(
        _store=base.store, _secrets=accounts.secrets, _events=base.events, _clock=base.clock, _public_url=public_url
    )
    digests = Digests(_store=base.store, _clock=base.clock)
    daily_digest = DailyDigest(
        _store=base.store, _digests=digests, _notifier=inbox.notifier, _events=base.events, _clock=base.clock
    )
    feed = Feed(_store=base.store, _events=base.events)
    return ViewParts(
        reports=reports, feed=feed, logs=logs, surfaces=surfaces, digests=digests, daily_digest=daily_digest
    )
