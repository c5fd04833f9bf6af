"""Every query that hopd makes, by name. No SQL is written outside `hopd.store`."""

from hopd.store.database import Database
from hopd.store.queries.accounts import (
    AuditQueries,
    KeyQueries,
    LoginQueries,
    SecretQueries,
    TokenQueries,
    UserQueries,
)
from hopd.store.queries.asks import AskQueries
from hopd.store.queries.batches import BatchQueries, ScheduleQueries
from hopd.store.queries.boxes import BoxQueries, SnapshotQueries
from hopd.store.queries.caps import CapQueries, HoldQueries
from hopd.store.queries.delegations import DelegationQueries
from hopd.store.queries.endpoints import EndpointQueries
from hopd.store.queries.forges import ForgeQueries
from hopd.store.queries.homes import HomeQueries
from hopd.store.queries.images import ImageQueries
from hopd.store.queries.ledger import LedgerQueries
from hopd.store.queries.messages import MessageQueries
from hopd.store.queries.network import ContactQueries, PortQueries
from hopd.store.queries.notices import NoticeQueries
from hopd.store.queries.projects import ProjectQueries
from hopd.store.queries.pulls import PullQueries
from hopd.store.queries.reports import ReportQueries
from hopd.store.queries.runs import RunQueries, UsageQueries
from hopd.store.queries.sandboxes import SandboxQueries
from hopd.store.queries.sessions import SessionQueries
from hopd.store.queries.surfaces import SurfaceQueries
from hopd.store.queries.trash import TrashQueries
from hopd.store.queries.upgrades import UpgradeQueries
from hopd.store.queries.work import WorkQueries


class Store:
    """All the groups of queries, over one database."""

    def __init__(self, database: Database) -> None:
        self.transaction = database.transaction
        self.users = UserQueries(database)
        self.keys = KeyQueries(database)
        self.tokens = TokenQueries(database)
        self.logins = LoginQueries(database)
        self.secrets = SecretQueries(database)
        self.endpoints = EndpointQueries(database)
        self.forges = ForgeQueries(database)
        self.pulls = PullQueries(database)
        self.homes = HomeQueries(database)
        self.audit = AuditQueries(database)
        self.boxes = BoxQueries(database)
        self.trash = TrashQueries(database)
        self.snapshots = SnapshotQueries(database)
        self.sandboxes = SandboxQueries(database)
        self.images = ImageQueries(database)
        self.contacts = ContactQueries(database)
        self.ports = PortQueries(database)
        self.asks = AskQueries(database)
        self.notices = NoticeQueries(database)
        self.runs = RunQueries(database)
        self.messages = MessageQueries(database)
        self.usage = UsageQueries(database)
        self.ledger = LedgerQueries(database)
        self.caps = CapQueries(database)
        self.holds = HoldQueries(database)
        self.delegations = DelegationQueries(database)
        self.batches = BatchQueries(database)
        self.projects = ProjectQueries(database)
        self.schedules = ScheduleQueries(database)
        self.sessions = SessionQueries(database)
        self.work = WorkQueries(database)
        self.surfaces = SurfaceQueries(database)
        self.upgrades = UpgradeQueries(database)
        self.reports = ReportQueries(database)
