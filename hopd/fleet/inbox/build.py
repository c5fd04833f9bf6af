"""Builds the parts that hold questions and send notifications.

`Inbox` is built in `wiring.py`, because an answer may continue a task, and tasks are in a higher package.
"""

from dataclasses import dataclass

from hopd.egress.webhooks import WebhookSender
from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.inbox.asks import Asks
from hopd.fleet.inbox.notifications import Notifier, Webhooks


@dataclass(frozen=True, kw_only=True)
class InboxParts:
    notifier: Notifier
    asks: Asks
    webhooks: Webhooks


def build_inbox(*, base: BaseParts, accounts: AccountParts, sender: WebhookSender, public_url: str) -> InboxParts:
    notifier = Notifier(
        _store=base.store,
        _sealer=accounts.sealer,
        _sender=sender,
        _events=base.events,
        _background=base.background,
        _clock=base.clock,
        _public_url=public_url,
    )
    asks = Asks(_store=base.store, _typed=accounts.typed, _notifier=notifier, _events=base.events, _clock=base.clock)
    webhooks = Webhooks(
        _store=base.store, _sealer=accounts.sealer, _sender=sender, _notifier=notifier, _clock=base.clock
    )
    return InboxParts(notifier=notifier, asks=asks, webhooks=webhooks)
