"""Sums what has been spent on models, grouped as the user asks. The sums include boxes that have been deleted."""

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from hopd.api.batches import Spending, Spent
from hopd.core.errors import UsageError, suggest
from hopd.egress.dialects.dialect import Tokens
from hopd.fleet.accounts.principal import Action, Operations, Principal, operation
from hopd.fleet.base.clock import Clock
from hopd.fleet.base.durations import seconds
from hopd.fleet.boxes.options import parse_labels
from hopd.store.queries import Store
from hopd.store.queries.ledger import DAY, LABEL, Sum

_KEYS = ("day", "model", "box", "project", "user")
_MOST_KEYS = 10
_USUAL_PERIOD = 30 * DAY


@dataclass
class Ledger(Operations):
    _store: Store
    _clock: Clock

    @operation(Action.READ)
    async def spending(self, who: Principal, since: str | None, month: str | None, by: Iterable[str]) -> Spending:
        """Returns the spending of the caller's boxes in a period, with a row for each group of the keys in `by`.

        An admin who groups by `user` gets everyone's spending. The rows are sorted by day, and then dearest first.
        """
        keys = _parse_keys(by)
        if "user" in keys:
            who.require(Action.ADMINISTER)
        start, end = self._period(since, month)
        end_day = int(end // DAY) if month else int(end // DAY) + 1
        stored_keys = [f"{LABEL}project" if key == "project" else key for key in keys]
        boxes = None if "user" in keys else who.boxes
        sums = await self._store.ledger.sums(boxes, start, end_day, stored_keys)
        groups: dict[tuple[str | None, ...], list[Sum]] = {}
        for part in sums:
            groups.setdefault(part.group, []).append(part)
        rows = []
        for group, parts in groups.items():
            group_fields = dict(zip(keys, group, strict=True))
            rows.append(_total(parts, **group_fields))
        rows.sort(key=lambda row: (getattr(row, "day", ""), -row.cost_usd))
        return Spending(**dict(_total(sums)), since=start, until=end, by=keys, rows=rows)

    def _period(self, since: str | None, month: str | None) -> tuple[float, float]:
        """Returns the start and the end of the period that --since or --month gives."""
        if since is not None and month is not None:
            raise UsageError("--since and --month each give the period", "give one of them")
        if month is not None:
            return _parse_month(month)
        now = self._clock()
        length = _USUAL_PERIOD if since is None else seconds(since, "--since")
        if length is None:  # `--since never` goes back to the beginning.
            return 0, now
        return max(0, now - length), now


def _parse_keys(by: Iterable[str]) -> list[str]:
    """Returns the distinct keys in the values of --by, each of which may be a list joined by commas."""
    words = [word.strip() for value in by for word in value.split(",")]
    keys = list(dict.fromkeys(word for word in words if word))
    if len(keys) > _MOST_KEYS:
        raise UsageError(f"--by takes at most {_MOST_KEYS} keys", "name fewer")
    for key in keys:
        if key.startswith(LABEL) and key != LABEL and "=" not in key:
            parse_labels([f"{key.removeprefix(LABEL)}="])  # This raises an error if the label's key is not valid.
        elif key not in _KEYS:
            hint = suggest(key, _KEYS, "use day, model, box, project, label:KEY or user, joined by commas")
            raise UsageError(f"--by has no key {key[:60]!r}", hint)
    return keys or ["model"]


def _parse_month(month: str) -> tuple[float, float]:
    """Returns the start of the month and the start of the next, in UTC."""
    if match := re.fullmatch(r"(\d{4})-(\d\d?)", month.strip()):
        with suppress(ValueError, OverflowError):
            start = datetime(year=int(match[1]), month=int(match[2]), day=1, tzinfo=UTC)
            next_start = (start + timedelta(days=31)).replace(day=1)
            return start.timestamp(), next_start.timestamp()
    raise UsageError(f"--month {month[:40]!r} is not a month", "write it as YYYY-MM, such as 2026-11")


def _total(parts: list[Sum], **group: str | None) -> Spent:
    tokens = {kind: sum(part.tokens[index] for part in parts) for index, kind in enumerate(Tokens._fields)}
    cost = round(sum(part.cost_usd for part in parts), 8)
    unpriced = sorted({part.unpriced_model for part in parts if part.unpriced_model is not None})
    return Spent(**group, tokens=tokens, cost_usd=cost, unpriced_models=unpriced)
