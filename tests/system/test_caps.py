"""A spending cap, with the real Claude Code, the SDK and the HTTP API."""

import pytest

from hopd.client import Hopd
from tests.support.http_api import client_for
from tests.support.model_api import bash, say
from tests.support.receipts import COST, settled
from tests.support.sdk import address


def test_a_tokens_work_waits_at_its_cap_until_the_owner_removes_that(newcomer, daemon, api):
    newcomer.set_secret("CLAUDE_CODE_OAUTH_TOKEN", "sk-ant-oat01-made-up")
    token = newcomer.json("token new ci")["token"]
    script = api.script(bash("true"), say("paid for"))
    with Hopd(**address(daemon, newcomer)) as hopd, client_for(daemon, token) as program:
        hopd.caps.set(COST, per="month", token="ci")
        assert program.post("/tasks", json={"name": "job", "agent": True, "task": script.tag}).is_success
        newcomer.await_ask("on the token ci has been reached")
        (cap,) = hopd.caps.list()
        assert cap.reached and cap.spent_usd == pytest.approx(COST) and len(script.requests) == 1
        assert program.delete("/caps", params={"token": "ci"}).json()["error"]["cause"] == "not_permitted"
        hopd.caps.delete(token="ci")
        assert settled(newcomer, "job")[0]["result"] == "paid for" and program.get("/caps").json() == []
