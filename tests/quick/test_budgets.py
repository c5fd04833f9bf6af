"""What boxes spend, and what happens at a budget."""

import pytest

from tests.support.receipts import COST, delegated, settled


def test_a_tasks_bill_has_every_request_of_its_box(me):
    box = delegated(me, "--agent --check model -- model; model")
    assert box["cost_usd"] == pytest.approx(3 * COST) and box["run"]["tokens"]["output"] == 60


def test_each_own_run_has_its_own_bill(me):
    me.ssh("box:claude", "box-guest agent 'model; model'; box-guest agent model").ok()
    assert me.box("box")["cost_usd"] == pytest.approx(COST) and "$0.0008" in me.cli("log box --run 1").ok()


def test_the_credential_is_added_outside_the_box(me, daemon):
    assert me.ssh("box", "echo $ANTHROPIC_API_KEY; model").ok() == "hopd-placeholder\n"
    assert daemon.model_requests[0].headers["x-api-key"] == "sk-ant-made-up"


def test_within_its_budget_a_run_is_not_asked(me):
    assert delegated(me, f"--agent --max-cost {2.5 * COST:f} model; model; model")["run"]["asks"] == []


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
def test_at_its_budget_a_run_waits_and_a_raise_doubles_it(me, daemon, restart):
    me.cli(f"delegate --name job --agent --max-cost {0.9 * COST:f} model; model").ok()
    ask = me.await_ask("budget")
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    daemon.sleep(60)
    assert me.json("asks") == [ask] and len(daemon.model_requests) == 1 and me.box("job")["status"] == "needs-you"
    me.cli("answer", ask["id"], "1").ok()
    (box,) = settled(me, "job")
    assert (box["status"], box["max_cost"], len(daemon.model_requests)) == ("done", 2 * COST, 2)


def test_stop_at_the_budget_ends_the_run_and_a_continue_asks_afresh(me, daemon):
    me.cli(
        f"delegate --name job --agent --keep --max-cost {0.9 * COST:f} echo half > work; model; model; sleep 600"
    ).ok()
    me.cli("answer", me.await_ask("budget")["id"], "stop").ok()
    assert settled(me, "job")[0]["status"] == "cancelled" and "+half" in me.cli("diff job").ok()
    me.cli("continue job model").ok()
    me.await_ask("budget")
    assert len(daemon.model_requests) == 1


def test_requests_at_once_share_one_question_and_one_raise(me):
    me.cli(f"delegate --name job --max-cost {0.9 * COST:f} model; model & model & sleep 30").ok()
    ask = me.await_ask("budget")
    assert me.json("asks") == [ask]
    me.cli("answer", ask["id"], "1").ok()
    assert settled(me, "job")[0]["max_cost"] == 2 * COST


def test_a_box_cannot_answer_its_own_budget_question(me, daemon):
    me.cli(f"delegate --name job --max-cost {0.9 * COST:f} model; model").ok()
    ask = me.await_ask("budget")
    with me.start("job", f"box-guest ask '{ask['question']}' --options '{','.join(ask['options'])}'"):
        forged = me.eventually(lambda: me.json("asks")[1:], "a second question")[0]
        me.cli("answer", forged["id"], "1").ok()
    daemon.sleep(5)
    assert me.json("asks") == [ask] and len(daemon.model_requests) == 1


def test_the_budgets_question_ends_with_the_run(me):
    me.cli(f"delegate --name job --max-cost {0.9 * COST:f} model; model").ok()
    me.await_ask("budget")
    me.cli("stop job").ok()
    assert me.json("asks") == []


def test_a_model_with_no_price_is_not_free(me):
    (name,) = me.cli("delegate --agent --max-cost 5 model homemade").ok().split()
    me.cli("answer", me.await_ask("no known price")["id"], "1").ok()
    (box,) = settled(me, name)
    assert (box["status"], box["cost_usd"], box["run"]["unpriced_models"]) == ("done", None, ["homemade"])
    assert "no price for homemade" in me.cli("show", name).ok()


def test_a_budget_is_refused_while_the_credential_is_in_the_box(me):
    me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up", "--in-box")
    me.cli("delegate --agent --max-cost 5 true").refused(4, "without --in-box")
