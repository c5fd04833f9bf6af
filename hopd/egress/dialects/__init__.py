"""The model APIs that the gateway forwards to. All that is particular to one of them is in its record."""

from hopd.egress.dialects.anthropic import ANTHROPIC
from hopd.egress.dialects.chat import CHAT
from hopd.egress.dialects.dialect import Dialect
from hopd.egress.dialects.openai import OPENAI, OPENAI_SEARCH

MAKERS = (ANTHROPIC, OPENAI)
"""The dialect of each maker's own API."""
DIALECTS = (*MAKERS, OPENAI_SEARCH, CHAT)

AGENT_CREDENTIALS = tuple(name for dialect in MAKERS for name in dialect.credentials)
WITHHELD = tuple(name for dialect in MAKERS for name in dialect.withheld)
MODEL_CREDENTIALS = (*AGENT_CREDENTIALS, *WITHHELD)
"""The names of all the model credentials that stay out of boxes, whether or not they can pay for a run."""
BOX_ENV = {name: value for dialect in DIALECTS for name, value in dialect.box_env.items()}


def alternatives_to(name: str) -> tuple[str, ...]:
    """Returns the names of all the credentials of the maker that takes this one, or () for any other secret."""
    return next((dialect.credentials for dialect in DIALECTS if name in dialect.credentials), ())


def dialect_for(request: str) -> Dialect | None:
    """Returns the dialect whose API has this request, which is given as a method, a space and a path."""
    for dialect in DIALECTS:
        if dialect.billed_requests.fullmatch(request):
            return dialect
        if dialect.free_requests and dialect.free_requests.fullmatch(request):
            return dialect
    return None
