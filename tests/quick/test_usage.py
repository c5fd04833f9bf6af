"""The ledger of what has been spent."""

import csv
import io
from datetime import UTC, datetime

import pytest

from tests.support.receipts import COST, delegated

DAY = 86400


def costs(person, *options):
    spending = person.json("usage", *options)
    return {tuple(row[key] for key in spending["by"]): round(row["cost_usd"] / COST) for row in spending["rows"]}


def test_spending_outlives_its_box_and_is_summed_by_any_keys(me):
    delegated(me, "--name a --label project=app --label night=1 model; model")
    delegated(me, "--name b --label night=1 model")
    me.cli("rm --purge a b").ok()
    assert costs(me) == {("claude-sonnet-5-6",): 3}
    assert costs(me, "--by project,label:night --by box") == {("app", "1", "a"): 2, (None, "1", "b"): 1}
    total = me.json("usage")
    assert (total["cost_usd"], total["tokens"]["input"]) == (pytest.approx(3 * COST), 300)
    assert me.cli("usage --by box").ok().splitlines()[-1].split() == ["total", "300", "60", "0", "0", "$0.0012"]


def test_a_period_is_exact_at_both_ends(me, daemon):
    start_of_march = datetime(2027, 3, 1, tzinfo=UTC).timestamp()
    for moment, requests in ((-60, "model"), (60, "model; model"), (DAY + 7200, "model; model; model; model")):
        daemon.loop.skipped += start_of_march + moment - daemon.loop.time_of_day()
        me.ssh("box", requests).ok()
    assert costs(me, "--month 2027-02 --by day") == {("2027-02-28",): 1}
    assert costs(me, "--month 2027-03 --by day") == {("2027-03-01",): 2, ("2027-03-02",): 4}
    assert [sum(costs(me, "--since", it).values()) for it in ("1h", "25h", "26h", "27h", "never")] == [4, 4, 6, 7, 7]


def test_a_model_with_no_price_is_never_shown_as_free(me):
    me.ssh("box", "model mystery").ok()
    assert me.json("usage")["unpriced_models"] == ["mystery"] and "unknown" in me.cli("usage").ok()
    assert me.cli("usage --csv").ok().splitlines()[1] == "mystery,100,20,0,0,,mystery"


@pytest.mark.parametrize("label", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", '"=1', "a;=1", "a,\n=1"])
def test_no_cell_of_the_csv_is_a_formula(me, label):
    me.cli(f"new box --label 'note={label}'").ok()
    me.ssh("box", "model").ok()
    printed = me.cli("usage --csv --by label:note").ok()
    for delimiter in ",;":
        rows = list(csv.reader(io.StringIO(printed), delimiter=delimiter))
        assert len(rows) == 2 and not any(cell.lstrip(' \t"')[:1] in tuple("=+-@") for cell in rows[1])


def test_each_caller_sees_only_the_spending_that_they_reach(me, daemon):
    admin = daemon.person("admin", "--admin")
    for name, team in (("a", "red"), ("b", "blue")):
        delegated(me, f"--name {name} --label team={team} model")
    assert costs(me.as_token("--label team=red"), "--by box") == {("a",): 1}
    assert costs(admin) == {} and costs(admin, "--by user") == {("alice",): 2}
    me.cli("usage --by user").refused(4, "only an admin")


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ("--by modle", "did you mean model?"),
        ("--by label:", "label:KEY"),
        ("--month 2027-13", "YYYY-MM"),
        ("--month november", "YYYY-MM"),
        ("--month 2027-01 --since 1d", "give one of them"),
    ],
)
def test_bad_options_are_refused(alice, options, phrase):
    alice.cli("usage", options).refused(2, phrase)
