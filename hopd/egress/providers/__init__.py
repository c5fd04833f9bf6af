"""The model APIs that the gateway forwards to. All that is particular to one of them is in its record."""

from hopd.egress.providers.anthropic import ANTHROPIC
from hopd.egress.providers.openai import OPENAI
from hopd.egress.providers.provider import Provider

PROVIDERS = (ANTHROPIC, OPENAI)

AGENT_CREDENTIALS = tuple(name for provider in PROVIDERS for name in provider.credentials)
WITHHELD = tuple(name for provider in PROVIDERS for name in provider.withheld)
MODEL_CREDENTIALS = (*AGENT_CREDENTIALS, *WITHHELD)
"""The names of all the model credentials that stay out of boxes, whether or not they can pay for a run."""
BOX_ENV = {name: value for provider in PROVIDERS for name, value in provider.box_env.items()}


def alternatives_to(name: str) -> tuple[str, ...]:
    """Returns the names of all the credentials of the provider that takes this one, or () for any other secret."""
    return next((provider.credentials for provider in PROVIDERS if name in provider.credentials), ())


def provider_for(request: str) -> Provider | None:
    """Returns the provider whose API has this request, which is given as a method, a space and a path."""
    for provider in PROVIDERS:
        if provider.billed_requests.fullmatch(request):
            return provider
        if provider.free_requests and provider.free_requests.fullmatch(request):
            return provider
    return None
