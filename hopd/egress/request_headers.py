"""Which headers of a box's request go on to the model's API.

Only listed ones do. Others would let a box choose who pays, as `openai-organization` and `openai-project` do.
"""

import fnmatch
import re

from box_guest.agents.manifests import AGENTS
from hopd.egress.http import HOP_BY_HOP, Headers

_OF_ANY_CLIENT = ("accept", "content-type", "user-agent", "anthropic-*", "x-stainless-*")
_PATTERNS = (*_OF_ANY_CLIENT, *(pattern for agent in AGENTS.values() for pattern in agent.passed_headers))
_PASSED = re.compile("|".join(map(fnmatch.translate, _PATTERNS)).encode())
REPLACED = HOP_BY_HOP | {b"host", b"content-length", b"accept-encoding", b"authorization", b"x-api-key"}
"""The headers that the gateway writes anew."""


def passed_on(headers: Headers) -> Headers:
    return [(name, value) for name, value in headers if _PASSED.fullmatch(name)]
