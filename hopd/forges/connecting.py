"""Makes the client for a kind of forge."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import httpx2

from hopd.api.forges import ForgeKind
from hopd.egress.dialer import Dialer
from hopd.egress.guarded_http import GuardedTransport
from hopd.egress.tls import client_context
from hopd.forges import gitea, github, gitlab
from hopd.forges.http import ForgeHttp
from hopd.forges.protocol import Forge

Connect = Callable[[ForgeKind, str, str], Forge]
"""A function that takes a forge's kind, the URL of its API and a token, and returns a client. It sends nothing."""


@dataclass(frozen=True)
class Connector:
    transport: httpx2.AsyncBaseTransport
    clock: Callable[[], float] = time.time

    @classmethod
    def guarded(cls, dialer: Dialer, extra_authorities: str = "") -> "Connector":
        """Returns a connector whose clients pass the same address guards as a webhook."""
        return cls(GuardedTransport(dialer, client_context(extra_authorities)))

    def __call__(self, kind: ForgeKind, api: str, token: str) -> Forge:
        match kind:
            case "github":
                return github.GitHub(ForgeHttp(self.transport, api, token, github.DIALECT, self.clock))
            case "gitlab":
                return gitlab.GitLab(ForgeHttp(self.transport, api, token, gitlab.DIALECT, self.clock))
            case "gitea":
                return gitea.Gitea(ForgeHttp(self.transport, api, token, gitea.DIALECT, self.clock))
