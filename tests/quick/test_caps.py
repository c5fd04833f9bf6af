"""Spending caps: who may set them, what they count, and what happens when one is reached."""

from datetime import UTC, datetime

import anyio
import pytest

from hopd.api.fields import Door
from hopd.doors.mcp.tools import TOOLS
from hopd.doors.operations import Call
from hopd.store.database import open_database
from hopd.store.schema import MIGRATIONS
from tests.support.receipts import COST, delegated, settled

DAY = 86400
ONE_REQUEST = f"{COST:f}"
SCHEDULE = '[[task]]\nkey = "nightly"\ntask = "model"'


def token_of(person, daemon, name, options=""):
    value = person.json("token new", name, options)["token"]
    return person.acting_as(lambda: daemon.fleet.auth.with_token(value))


def requests_counted(person):
    return {cap["name"]: round(cap["spent_usd"] / COST) for cap in person.json("cap ls")}


def await_hold(person, name):
    person.eventually(lambda: "cap of" in person.box(name)["message"], f"{name} wait at a cap")


def statuses(person, *names):
    return [box["status"] for box in settled(person, *names)]


def jump_to(daemon, *date):
    daemon.loop.skipped += datetime(*date, tzinfo=UTC).timestamp() - daemon.loop.time_of_day()


@pytest.fixture
def at_the_cap(me):
    """The run in `first` has reached the cap, the one in `second` waits behind it, and `third` is queued."""
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    me.cli("delegate --name second --timeout 10m --agent sleep 60; model").ok()
    me.cli("delegate --name first --timeout 10m --answer-within 1m --agent model; model").ok()
    ask = me.await_ask("has been reached")
    await_hold(me, "second")
    me.cli("delegate --name third --agent model").ok()
    await_hold(me, "third")
    return ask


def test_caps_are_set_listed_and_removed(me):
    delegated(me, "--label project=app model")
    assert "$0.0004 is spent so far" in me.cli("cap set $5 --per day").ok()
    for command in ("6 --per day", "100 --per month", "2.50 --per day --project app", "1 --per day --project web"):
        me.cli("cap set", command).ok()
    assert [(cap["name"], cap["per"], cap["dollars"], cap["spent_usd"]) for cap in me.json("cap ls")] == [
        ("alice", "month", 100, COST),
        ("alice", "day", 6, COST),
        ("app", "day", 2.5, COST),
        ("web", "day", 1, 0),
    ]
    assert "project app  $2.50 a day" in me.cli("cap ls").ok()
    assert me.cli("cap rm").ok().count("removed the cap of") == 2
    me.cli("cap rm --project app --per month").refused(3, "no such cap")
    me.cli("cap rm --project app --per day").ok()
    assert requests_counted(me) == {"web": 0}


@pytest.mark.parametrize(
    ("words", "status"),
    [
        *((f"{amount} --per day", 2) for amount in ("0", "nan", "inf", "1e-30", "much", "''", "")),
        *((f"5 {options}", 2) for options in ("", "--per week", "--per day --project ''")),
        ("5 --per day --project a --token b", 2),
        ("5 --per day --token missing", 3),
        ("5 --per day --user alice", 4),
    ],
)
def test_a_mistake_sets_no_cap(alice, words, status):
    alice.cli("cap set", words).refused(status)
    assert alice.json("cap ls") == []


@pytest.mark.parametrize("restart", [None, "kill", "stop"])
def test_at_the_cap_all_work_waits_and_the_owner_is_asked_once(me, daemon, notices, at_the_cap, restart):
    assert len(notices()) == 1
    if restart:
        getattr(daemon, restart)()
        daemon.start()
    daemon.sleep(1800)  # This is longer than --timeout and --answer-within.
    assert me.json("asks") == [at_the_cap] and len(notices()) == 1 and len(daemon.model_requests) == 1
    boxes = [me.box(name) for name in ("first", "second", "third")]
    assert [(box["state"], box["status"]) for box in boxes] == [
        ("running", "needs-you"),
        ("running", "working"),
        ("queued", "idle"),
    ]
    for command in ("ps", "digest"):
        assert me.cli(command).ok().count("waits at the cap") == 2
    me.cli("cap set 1 --per day").ok()
    assert statuses(me, "first", "second", "third") == ["done"] * 3 and me.json("asks") == []


@pytest.mark.parametrize("per", ["day", "month"])
def test_work_goes_on_when_the_period_turns_in_utc(me, daemon, per):
    jump_to(daemon, 2027, 2, 27, 23, 50)
    me.cli("cap set", ONE_REQUEST, "--per", per).ok()
    me.cli("delegate --name job --agent model; model; model").ok()
    first = me.await_ask("2027-02-28 00:00 UTC" if per == "day" else "2027-03-01 00:00 UTC")
    daemon.sleep(900)
    if per == "month":
        assert len(daemon.model_requests) == 1
        jump_to(daemon, 2027, 3, 1)
        daemon.sleep(60)
    (second,) = me.json("asks")
    assert second["id"] != first["id"] and len(daemon.model_requests) == 2
    me.cli("cap rm").ok()
    assert statuses(me, "job") == ["done"]


def test_a_raise_is_for_one_period_and_is_asked_about_when_it_is_reached(me, daemon):
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    me.cli("delegate --name job --agent model; model; model").ok()
    me.cli("answer", me.await_ask("cap of $0.0004")["id"], "1").ok()
    me.await_ask("cap of $0.0008")
    assert len(daemon.model_requests) == 2 and "raised to $0.0008" in me.cli("cap ls").ok()
    daemon.loop.skipped += DAY
    assert statuses(me, "job") == ["done"] and me.json("cap ls")[0]["limit_usd"] == COST


def test_after_wait_nobody_is_asked_again(me, daemon, at_the_cap):
    me.cli("answer", at_the_cap["id"], "wait").ok()
    daemon.kill()
    daemon.start()
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    daemon.sleep(1800)
    assert me.json("asks") == [] and "waits at the cap" in me.box("first")["message"]
    me.cli("cap rm").ok()
    assert statuses(me, "first", "second", "third") == ["done"] * 3


def test_stop_ends_only_the_work_that_waits_and_later_work_waits_unasked(me, daemon, at_the_cap):
    me.cli("delegate --name command sleep 100").ok()
    me.cli("answer", at_the_cap["id"], "stop").ok()
    assert statuses(me, "first", "second", "third", "command") == ["cancelled", "cancelled", "cancelled", "done"]
    me.cli("retry third").ok()
    await_hold(me, "third")
    daemon.sleep(60)
    assert me.json("asks") == [] and len(daemon.model_requests) == 1


@pytest.mark.parametrize("command", ["stop", "rm", "rm --purge"])
def test_the_question_outlasts_the_box_that_it_was_shown_on(me, daemon, notices, at_the_cap, command):
    def open_asks():
        daemon.sleep(5)
        return [(ask["id"], ask["box"]) for ask in me.json("asks")]

    for ended, following in (("first", "second"), ("second", "third")):
        me.cli(command, ended).ok()
        assert open_asks() == [(at_the_cap["id"], following)]
    me.cli(command, "third").ok()
    assert open_asks() == []
    me.cli("delegate --name fourth --agent model").ok()
    assert open_asks() == [(at_the_cap["id"], "fourth")]
    assert sum("has been reached" in notice for notice in notices()) == 1 and len(daemon.model_requests) == 1


def test_a_box_from_the_trash_no_longer_waits(me, daemon, at_the_cap):
    me.cli("rm second").ok()
    me.cli("trash restore second").ok()
    assert statuses(me, "second") == ["cancelled"]
    daemon.sleep(1)
    assert "cap" not in me.box("second")["message"]


def test_a_suspended_box_is_woken_when_the_cap_is_lifted(me, daemon, at_the_cap):
    me.cli("suspend second").ok()
    daemon.sleep(1800)
    assert me.box("second")["state"] == "suspended"
    me.cli("cap rm").ok()
    assert statuses(me, "second") == ["done"]


def test_the_timeout_runs_again_after_the_wait(me, daemon):
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    me.cli("delegate --name job --timeout 2m model; model; sleep 1000").ok()
    await_hold(me, "job")
    daemon.sleep(600)
    me.cli("cap rm").ok()
    daemon.sleep(60)
    assert me.box("job")["status"] == "working" and statuses(me, "job") == ["timed-out"]


def test_a_request_outside_any_run_waits_until_it_hangs_up(me, daemon):
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    with me.start("box", "model; model"):
        me.await_ask("has been reached")
        me.cli("restart box").ok()
    daemon.sleep(5)
    assert me.json("asks") == [] and "cap" not in me.box("box")["message"] and len(daemon.model_requests) == 1


def test_a_cap_holds_up_no_command_no_other_project_and_no_other_user(me, daemon, newcomer):
    newcomer.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    me.cli("cap set", ONE_REQUEST, "--per day --project app").ok()
    delegated(me, "--label project=app model")
    me.cli("delegate --name held --agent --label project=app model").ok()
    others = [(me, "--label project=app true"), (me, "--agent model"), (newcomer, "--agent --label project=app model")]
    assert [delegated(person, words)["status"] for person, words in others] == ["done"] * 3
    assert me.box("held")["state"] == "queued" and requests_counted(me) == {"app": 1}


def test_a_budget_and_a_cap_must_both_allow_a_request(me, daemon):
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    me.cli(f"delegate --name job --agent --max-cost {0.9 * COST:f} model; model").ok()
    me.cli("answer", me.await_ask("budget")["id"], "1").ok()
    ask = me.await_ask("has been reached")
    assert len(daemon.model_requests) == 1
    me.cli("answer", ask["id"], "1").ok()
    assert statuses(me, "job") == ["done"]


def test_a_batch_that_waited_keeps_to_its_parallel(me, daemon):
    delegated(me, "model")
    me.cli("cap set", ONE_REQUEST, "--per day").ok()
    me.cli("delegate --name job --copies 3 --parallel 1 --agent sleep 60; model").ok()
    await_hold(me, "job-3")
    me.cli("cap rm").ok()
    daemon.sleep(30)
    assert [me.box(f"job-{number}")["state"] for number in (1, 2, 3)] == ["running", "queued", "queued"]
    assert statuses(me, "job-1", "job-2", "job-3") == ["done"] * 3


def test_a_model_with_no_price_waits_until_it_is_allowed_for_the_period(me, daemon):
    me.cli("cap set 5 --per day").ok()
    me.cli("delegate --name job --copies 2 --agent model homemade").ok()
    ask = me.await_ask("'homemade' has no known price")
    assert delegated(me, "--agent model")["status"] == "done"
    assert me.json("asks") == [ask] and len(daemon.model_requests) == 1
    me.cli("answer", ask["id"], "1").ok()
    assert statuses(me, "job-1", "job-2") == ["done"] * 2
    daemon.loop.skipped += DAY
    me.cli("delegate --agent model homemade").ok()
    me.await_ask("no known price")


def test_a_cap_and_a_credential_in_the_box_exclude_each_other(me, daemon):
    in_box = "secret set ANTHROPIC_API_KEY --in-box"
    me.cli("cap set 5 --per day").ok()
    me.cli(in_box, stdin="sk-ant-made-up").refused(4, "cap cannot be kept")
    me.cli("cap rm").ok()
    me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up", "--in-box")
    me.cli("cap set 5 --per day").refused(4, "without --in-box")
    by_an_admin = daemon.person("admin", "--admin").cli("cap set 5 --per day --user alice")
    assert by_an_admin.status == 0 and "--in-box" in by_an_admin.err


def test_a_user_cannot_lift_an_admins_cap(me, daemon):
    admin = daemon.person("admin", "--admin")
    admin.cli("notify set https://ntfy.example/admin").ok()
    admin.cli("cap set", ONE_REQUEST, "--per day --user alice").ok()
    me.cli("delegate --name job --agent model; model").ok()
    ask = me.await_ask("only an admin can lift it")
    assert ask["options"] == ["wait", "stop"]
    me.cli("cap rm").refused(4, "an admin has put that cap on you")
    me.cli("cap rm --user alice").refused(4, "only an admin")
    assert "still applies" in me.cli("cap set 100 --per day").err
    me.cli("cap rm").ok()
    me.cli("answer", ask["id"], "1").ok()
    daemon.sleep(60)
    assert len(daemon.model_requests) == 1 and requests_counted(admin) == requests_counted(me) == {"alice": 1}
    assert sum("--user alice" in notice for notice in daemon.webhooks.posts) == 1
    admin.cli("cap set 1 --per day --user alice").ok()
    assert statuses(me, "job") == ["done"]


def test_an_admin_can_lift_their_own_cap_but_not_another_admins(daemon):
    first = daemon.person("first", "--admin")
    first.cli("cap set 5 --per day --user first").ok()
    first.cli("cap rm --user first").ok()
    daemon.person("second", "--admin").cli("cap set 5 --per day --user first").ok()
    first.cli("cap rm --user first").refused(4, "an admin has put that cap on you")


def test_no_box_no_token_with_limits_and_no_mcp_client_decides_about_a_cap(me, daemon, at_the_cap):
    me.cli("new lead --spawn 1").ok()
    token = me.as_token("--ttl 1d")
    for caller in (token, me.as_parent("lead")):
        for command in ("cap set 9 --per day", "cap rm"):
            caller.cli(command).refused(4, "may not")
    for answer in ("1", "wait", "stop"):
        token.cli("answer", at_the_cap["id"], answer).refused(4, "spending cap")
    call = Call(daemon.fleet, me.principal, Door.MCP)
    result = daemon.run(TOOLS.call(call, "ask_answer", {"id": at_the_cap["id"], "answer": "1"}))
    assert result.is_error and "spending cap" in result.content[0].text
    assert not [tool.name for tool in TOOLS.describe().tools if tool.name.startswith("cap")]
    assert me.json("asks") == [at_the_cap] and me.json("cap ls")[0]["reached"]


def test_a_token_cannot_lift_its_own_cap_even_through_another_credential(daemon):
    admin = daemon.person("admin", "--admin")
    admin.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    token = token_of(admin, daemon, "ci")
    made_by_it = token_of(token, daemon, "helper")
    admin.cli("cap set 5 --per day --token ci").ok()
    token.cli("cap set", ONE_REQUEST, "--per day --token ci").ok()
    token.cli("delegate --name job model; model").ok()
    ask = admin.await_ask("the token ci")
    for caller in (token, made_by_it):
        for command in ("cap set 9 --per day --token ci", "cap rm --token CI", f"answer {ask['id']} 1"):
            caller.cli(command).refused(4, "a cap that it is under")
        for command in ("login", "key add", "user add admin"):
            caller.cli(command, stdin=admin.public_key).refused(4, "a token with a spending cap")
    made_by_it.cli("token rm ci").ok()
    token_of(made_by_it, daemon, "another").cli("cap rm --token ci").refused(4, "a cap that it is under")
    admin.cli("answer", ask["id"], "1").ok()
    assert statuses(admin, "job") == ["done"]


def test_a_tokens_cap_counts_all_the_work_that_it_starts(me, daemon):
    token = token_of(me, daemon, "ci")
    me.cli("cap set 5 --per month --token ci").ok()
    counted = 0

    def counts_one_more():
        nonlocal counted
        daemon.sleep(30)
        counted += 1
        assert requests_counted(me) == {"ci": counted}

    for name in ("followed", "retried"):
        delegated(me, "--agent --name", name, "model")
    for name in ("talked", "entered", "source"):
        me.ssh(f"{name}:claude", "model").ok()
    for command in (
        "delegate model",
        "delegate --fork source model",
        "continue followed model",
        "retry retried",
        "session start talked model",
    ):
        token.cli(command).ok()
        counts_one_more()
    token.ssh("entered", "model").ok()
    counts_one_more()
    token.cli("fork source copy").ok()
    me.ssh("copy", "model").ok()
    counts_one_more()
    token.cli("new lead --spawn 1").ok()
    me.as_parent("lead").cli("delegate model").ok()
    counts_one_more()
    token_of(token, daemon, "helper", "--ttl 1d").cli("delegate model").ok()
    counts_one_more()
    token.cli("schedule set nightly --every 1h", stdin=SCHEDULE).ok()
    me.cli("token rm ci").ok()
    daemon.sleep(3600)
    counts_one_more()
    me.cli("continue followed model").ok()
    me.cli("session send", me.json("session ls")[0]["session"], "model").ok()
    me.ssh("source", "model").ok()
    daemon.sleep(30)
    me.cli("rm --purge", *(box["name"] for box in me.json("ps"))).ok()
    assert requests_counted(me) == {"ci": counted} and len(daemon.model_requests) == counted + 8


def test_a_request_reads_only_the_totals_of_the_ledger(me, daemon):
    me.cli("cap set 5 --per month").ok()
    me.cli("new box").ok()
    statements = []
    daemon.on_effect = statements.append
    me.ssh("box", "model").ok()
    reads = [sql for sql in statements if sql.startswith("SELECT")]
    assert sum("daily_totals" in sql for sql in reads) == 1 and not any("charges" in sql for sql in reads)


def test_an_upgrade_counts_what_was_spent_before_it(tmp_path):
    path = tmp_path / "hopd.db"

    async def upgrade():
        async with open_database(path, MIGRATIONS[:9]) as database:
            await database.rows("INSERT INTO users (id, name, admin, created_at) VALUES (7, 'alice', 0, 0)")
            for box, user, labels in (("a", 7, {"project": "app"}), ("b", 7, {}), ("c", 8, {})):
                await database.rows("INSERT INTO spenders VALUES (?, ?, '', '', '', NULL, ?)", box, user, labels)
                await database.rows("INSERT INTO charges VALUES (?, ?, 'model', 0, 0, 0, 0, 2)", box, 3 * DAY)
        async with open_database(path) as database:
            return [tuple(row) for row in await database.rows("SELECT * FROM daily_totals")]

    assert anyio.run(upgrade) == [(7, "project", "app", 3, 2), (7, "user", "", 3, 4)]
