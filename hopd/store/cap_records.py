"""The rows of spending caps, of the boxes that wait at them, and of the questions about them."""

from hopd.api.caps import CapKind, Per
from hopd.store.records import Record


class Cap(Record):
    table = "caps"
    id: str
    user_id: int
    kind: CapKind
    name: str
    """The project's or the token's name, or empty for a cap on the user."""
    per: Per
    set_by_admin: bool
    """Whether an admin has put the cap on its user, who may have one of their own beside it."""
    dollars: float
    raised_to: float | None = None
    raised_on: int | None = None
    """The first day of the one period in which `raised_to` applies. Days are counted from 1970, in UTC."""
    unpriced_allowed_on: int | None = None
    """The first day of the one period in which models with no price may be used."""


class Hold(Record):
    """A stretch of time in which a box waits at a cap, either in the queue or with a request to a model."""

    table = "holds"
    id: str
    box_id: str
    cap_id: str
    unpriced_model: str | None
    """The model that the request is for, with secrets masked, if that has no known price."""
    is_about_price: bool
    """Whether the box waits only because its model has no price, at a cap that has not been reached."""
    reason: str
    began_at: float
    ended_at: float | None = None
    stopped: bool = False
    """Whether the hold ended because the owner chose to stop the work."""


class CapQuestion(Record):
    """Records that the owner has been asked about a cap.

    An ask belongs to a box, and ends with that box's work. This row outlasts it, so that the owner is asked only once.
    """

    table = "cap_questions"
    cap_id: str
    is_about_price: bool
    first_day: int
    """The first day of the period that the question is about."""
    limit_usd: float
    ask_id: str
    text: str
    offer: float | None
    """The amount that the owner may raise the cap to, if the question offers that."""
    asked_at: float
    is_answered: bool = False
