"""The fleet as a door sees it. `wiring.py` builds it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from hopd.core.concurrency import Background
from hopd.fleet.accounts.api_tokens import ApiTokens
from hopd.fleet.accounts.audit import Audit
from hopd.fleet.accounts.authentication import Authenticator
from hopd.fleet.accounts.sandbox_keys import SandboxKeys
from hopd.fleet.accounts.secret_service import SecretService
from hopd.fleet.accounts.users import Users
from hopd.fleet.accounts.web_logins import WebLogins
from hopd.fleet.billing.caps import Caps
from hopd.fleet.billing.ledger import Ledger
from hopd.fleet.boxes.egress_policy import EgressPolicies
from hopd.fleet.boxes.homes import Homes
from hopd.fleet.boxes.ports import AppUrls, Ports
from hopd.fleet.boxes.sandboxes import Sandboxes
from hopd.fleet.boxes.service import BoxService
from hopd.fleet.boxes.snapshots import Snapshots
from hopd.fleet.boxes.trash_service import TrashService
from hopd.fleet.endpoints.service import EndpointService
from hopd.fleet.forges.service import ForgeService
from hopd.fleet.guest_service import GuestService
from hopd.fleet.images.service import Images
from hopd.fleet.inbox.answers import Inbox
from hopd.fleet.inbox.notifications import Webhooks
from hopd.fleet.metrics import Metrics
from hopd.fleet.saves.saved_work import SavedWork
from hopd.fleet.sessions.service import SessionService
from hopd.fleet.steering.comments import Comments
from hopd.fleet.steering.messages import Steering
from hopd.fleet.steering.rewinding import Rewinding
from hopd.fleet.steering.steps import Steps
from hopd.fleet.tasks.control import Work
from hopd.fleet.tasks.delegations import Delegations
from hopd.fleet.tasks.merging import Merging
from hopd.fleet.tasks.project_service import ProjectService
from hopd.fleet.tasks.schedules import Schedules
from hopd.fleet.views.digest import Digests
from hopd.fleet.views.feed import Feed
from hopd.fleet.views.logs import Logs
from hopd.fleet.views.queries import Reports
from hopd.fleet.views.surfaces import Surfaces
from hopd.settings import Address


@dataclass(frozen=True, kw_only=True)
class DaemonInfo:
    """Facts about the daemon, which are the same for every caller."""

    version: str
    public_url: str
    ssh: Address
    app_urls: AppUrls
    keeps_memory: bool
    on_cluster: bool
    drivers: list[dict[str, Any]]
    health: Callable[[], Awaitable[str]]


@dataclass(frozen=True, kw_only=True)
class Fleet:
    info: DaemonInfo
    auth: Authenticator
    sandbox_keys: SandboxKeys
    audit: Audit
    background: Background

    # All the rest are `Operations`: each method takes a principal, and checks it.
    users: Users
    tokens: ApiTokens
    logins: WebLogins
    secrets: SecretService
    forges: ForgeService
    endpoints: EndpointService
    homes: Homes
    webhooks: Webhooks
    inbox: Inbox
    boxes: BoxService
    trash: TrashService
    snapshots: Snapshots
    sandboxes: Sandboxes
    images: Images
    egress: EgressPolicies
    ports: Ports
    delegations: Delegations
    projects: ProjectService
    schedules: Schedules
    digests: Digests
    sessions: SessionService
    work: Work
    steering: Steering
    comments: Comments
    steps: Steps
    rewinding: Rewinding
    merging: Merging
    saved: SavedWork
    reports: Reports
    feed: Feed
    logs: Logs
    surfaces: Surfaces
    ledger: Ledger
    caps: Caps
    metrics: Metrics
    guest: GuestService
