"""The real Claude Code, kept waiting for longer than its own timers. Nothing can speed those up."""

import time

from tests.support.model_api import bash, say

LONGER_THAN_ITS_TIMERS = 11 * 60


def test_a_question_a_budget_and_an_outage_are_waited_for(newcomer, api):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    over_at = time.monotonic() + LONGER_THAN_ITS_TIMERS
    scripts = {
        "question": api.script(bash("box-guest ask Ready"), lambda request: say(request.tool_results[-1])),
        "budget": api.script(bash("true"), say("paid")),
        "outage": api.script(lambda _: 529 if time.monotonic() < over_at else say("recovered")),
    }
    for name, script in scripts.items():
        newcomer.cli("delegate --agent --name", name, "--max-cost 0.0005" * (name == "budget"), script).ok()
    question, budget = newcomer.await_ask("Ready"), newcomer.await_ask("budget")
    time.sleep(LONGER_THAN_ITS_TIMERS)
    newcomer.cli("answer", question["id"], "yes").ok()
    newcomer.cli("answer", budget["id"], "1").ok()
    assert [box["result"] for box in newcomer.json("wait", *scripts)] == ["yes", "paid", "recovered"]
    retries = [sum(it.get("subtype") == "api_retry" for it in newcomer.events(name)) for name in scripts]
    assert retries == [0, 0, 1]
