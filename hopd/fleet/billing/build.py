"""Builds the parts that price, limit and record what boxes spend."""

from dataclasses import dataclass

from hopd.fleet.accounts.build import AccountParts
from hopd.fleet.base.build import BaseParts
from hopd.fleet.billing.budgets import Budgets
from hopd.fleet.billing.cap_questions import CapQuestions
from hopd.fleet.billing.caps import Caps
from hopd.fleet.billing.holds import Holds
from hopd.fleet.billing.ledger import Ledger
from hopd.fleet.inbox.build import InboxParts
from hopd.fleet.runs.build import RunParts
from hopd.fleet.tasks.build import TaskParts


@dataclass(frozen=True, kw_only=True)
class BillingParts:
    budgets: Budgets
    ledger: Ledger
    caps: Caps
    holds: Holds
    cap_questions: CapQuestions


def build_billing(
    *, base: BaseParts, accounts: AccountParts, inbox: InboxParts, runs: RunParts, tasks: TaskParts
) -> BillingParts:
    cap_questions = CapQuestions(
        _store=base.store,
        _notifier=inbox.notifier,
        _stopper=tasks.stopper,
        _background=base.background,
        _clock=base.clock,
    )
    holds = Holds(
        _store=base.store, _questions=cap_questions, _secrets=accounts.secrets, _events=base.events, _clock=base.clock
    )
    budgets = Budgets(
        _store=base.store,
        _holds=holds,
        _asks=inbox.asks,
        _runs=runs.service,
        _stopper=tasks.stopper,
        _secrets=accounts.secrets,
        _locks=base.locks,
        _background=base.background,
        _clock=base.clock,
    )
    return BillingParts(
        budgets=budgets,
        ledger=Ledger(_store=base.store, _clock=base.clock),
        caps=Caps(_store=base.store, _secrets=accounts.secrets, _clock=base.clock),
        holds=holds,
        cap_questions=cap_questions,
    )
