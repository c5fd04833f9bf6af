"""What has been spent on models, summed as its owner asks. It counts boxes that have been deleted too."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from pydantic import BaseModel, ConfigDict

from hopd.core.errors import UsageError, suggest
from hopd.egress.providers.provider import Tokens
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock, Moment
from hopd.fleet.base.durations import seconds
from hopd.fleet.boxes.options import parse_labels
from hopd.store.queries import Store
from hopd.store.queries.ledger import DAY, LABEL, Sum

_KEYS = ("day", "model", "box", "project", "user")
_MOST_KEYS = 10
_USUAL_PERIOD = 30 * DAY


class Spent(BaseModel):
    """As a row, it also has a field for each key of `by`."""

    model_config = ConfigDict(extra="allow")
    tokens: dict[str, int]
    cost_usd: float
    """Without the share of `unpriced_models`."""
    unpriced_models: list[str]


class Spending(Spent):
    """Its own figures are the totals of its rows."""

    since: Moment
    until: Moment
    by: list[str]
    rows: list[Spent]


@dataclass
class Ledger(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.READ)
    async def spending(self, who: Principal, since: str | None, month: str | None, by: Iterable[str]) -> Spending:
        """An admin who sums by `user` gets everyone's. The rows are in the order of days, and then dearest first."""
        keys = _parse_keys(by)
        if "user" in keys:
            who.require(Action.ADMINISTER)
        start, end = self._period(since, month)
        end_day = int(end // DAY) if month else int(end // DAY) + 1
        stored_keys = [f"{LABEL}project" if key == "project" else key for key in keys]
        sums = await self._store.ledger.sums(None if "user" in keys else who.boxes, start, end_day, stored_keys)
        groups: dict[tuple[str | None, ...], list[Sum]] = {}
        for part in sums:
            groups.setdefault(part.group, []).append(part)
        rows = [_total(parts, **dict(zip(keys, group, strict=True))) for group, parts in groups.items()]
        rows.sort(key=lambda row: (getattr(row, "day", ""), -row.cost_usd))
        return Spending(**dict(_total(sums)), since=start, until=end, by=keys, rows=rows)

    def _period(self, since: str | None, month: str | None) -> tuple[float, float]:
        if since is not None and month is not None:
            raise UsageError("--since and --month each give the period", "give one of them")
        if month is not None:
            return _parse_month(month)
        now = self._clock()
        length = _USUAL_PERIOD if since is None else seconds(since, "--since")
        return max(0, now - (length or now)), now


def _parse_keys(given: Iterable[str]) -> list[str]:
    keys = list(dict.fromkeys(key.strip() for words in given for key in words.split(",") if key.strip()))
    if len(keys) > _MOST_KEYS:
        raise UsageError(f"--by takes at most {_MOST_KEYS} keys", "name fewer")
    for key in keys:
        if key.startswith(LABEL) and key != LABEL and "=" not in key:
            parse_labels([f"{key.removeprefix(LABEL)}="])
        elif key not in _KEYS:
            hint = suggest(key, _KEYS, "use day, model, box, project, label:KEY or user, joined by commas")
            raise UsageError(f"--by has no key {key[:60]!r}", hint)
    return keys or ["model"]


def _parse_month(month: str) -> tuple[float, float]:
    """Returns its start and the next one's, in UTC."""
    if found := re.fullmatch(r"(\d{4})-(\d\d?)", month.strip()):
        with suppress(ValueError, OverflowError):
            start = datetime(int(found[1]), int(found[2]), 1, tzinfo=UTC)
            return start.timestamp(), (start + timedelta(days=31)).replace(day=1).timestamp()
    raise UsageError(f"--month {month[:40]!r} is not a month", "write it as YYYY-MM, such as 2026-11")


def _total(parts: list[Sum], **group: str | None) -> Spent:
    tokens = {kind: sum(part.tokens[place] for part in parts) for place, kind in enumerate(Tokens._fields)}
    unpriced = sorted({part.unpriced_model for part in parts if part.unpriced_model is not None})
    return Spent(
        **group, tokens=tokens, cost_usd=round(sum(part.cost_usd for part in parts), 8), unpriced_models=unpriced
    )
