"""How a spending cap stands in its present period, and whether it holds up a request."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from hopd.store.cap_records import Cap
from hopd.store.queries import Store
from hopd.store.queries.ledger import DAY


def in_dollars(amount: float) -> str:
    """Returns an amount such as $5, $2.50 or $0.0004."""
    if amount == round(amount, 2):
        return f"${amount:,.2f}".removesuffix(".00")
    return f"${amount:,.8f}".rstrip("0")


def subject_in_words(cap: Cap) -> str:
    return "your account" if cap.kind == "user" else f"the {cap.kind} {cap.name}"


@dataclass(frozen=True)
class Standing:
    """A cap, with what has been spent against it in one period."""

    cap: Cap
    first_day: int
    """The period's first day, counted from 1970, in UTC."""
    resets_at: float
    spent: float

    @classmethod
    async def of(cls, store: Store, cap: Cap, now: float) -> "Standing":
        start = datetime.fromtimestamp(now, UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        end = start + timedelta(days=1)
        if cap.per == "month":
            start = start.replace(day=1)
            end = (start + timedelta(days=31)).replace(day=1)
        first_day = int(start.timestamp() // DAY)
        spent = await store.ledger.spent_against(cap, first_day, int(end.timestamp() // DAY))
        return cls(cap, first_day, end.timestamp(), round(spent, 8))

    @property
    def limit(self) -> float:
        if self.cap.raised_to and self.cap.raised_on == self.first_day:
            return self.cap.raised_to
        return self.cap.dollars

    @property
    def is_reached(self) -> bool:
        return self.spent >= self.limit

    @property
    def allows_unpriced(self) -> bool:
        return self.cap.unpriced_allowed_on == self.first_day

    @property
    def in_words(self) -> str:
        """Names the cap, as in "cap of $5 a day on the project app"."""
        return f"cap of {in_dollars(self.limit)} a {self.cap.per} on {subject_in_words(self.cap)}"

    @property
    def reset_in_words(self) -> str:
        return f"{datetime.fromtimestamp(self.resets_at, UTC):%Y-%m-%d %H:%M} UTC"


def obstacle_among(standings: list[Standing], unpriced_model: str | None) -> Standing | None:
    """Returns the first cap that has been reached, or else the first that cannot be kept with this model."""
    reached = [standing for standing in standings if standing.is_reached]
    cannot_be_kept = [standing for standing in standings if unpriced_model is not None and not standing.allows_unpriced]
    return next(iter(reached + cannot_be_kept), None)
