"""How long a run holds on: through an outage of the API, for its background tasks, and when memory runs out."""

import httpx2
import pytest

from tests.support.receipts import delegated, settled


def overloaded(_):
    return httpx2.Response(529, json={"type": "error"})


def unreachable(_):
    raise httpx2.ConnectError("refused")


@pytest.mark.parametrize(("failure", "words"), [(overloaded, "overloaded (529)"), (unreachable, "out of reach")])
def test_an_outage_is_ridden_out_and_shown(me, daemon, failure, words):
    daemon.model_reply = failure
    me.cli("delegate --agent --name job box-guest status working testing; model; model && sleep 90").ok()
    daemon.sleep(200)
    assert me.box("job")["status"] == "working" and words in me.box("job")["message"]
    daemon.model_reply = lambda _: None
    me.await_box("job", message="testing")
    (box,) = settled(me, "job")
    assert box["status"] == "done" and box["run"]["tokens"]["output"] == 20


def test_after_an_hour_the_failure_reaches_the_agent(me, daemon):
    daemon.model_reply = overloaded
    me.cli("delegate --agent --name job model; model").ok()
    daemon.sleep(3500)
    assert me.box("job")["status"] == "working" and len(daemon.model_requests) < 200
    assert settled(me, "job")[0]["status"] == "failed"


def test_a_new_daemon_takes_back_the_old_ones_word_of_an_outage(me, daemon):
    daemon.model_reply = overloaded
    me.cli("delegate --agent --name job model; model; sleep 200").ok()
    me.eventually(lambda: len(daemon.model_requests) > 2, "retries")
    daemon.kill()
    daemon.model_reply = lambda _: None
    daemon.start()
    me.await_box("job", status="working", message="")


def test_outside_a_run_and_where_the_api_says_not_to_retry_a_failure_is_passed_on(me, daemon):
    daemon.model_reply = overloaded
    assert me.ssh("box:claude", "model; model").status == 1
    daemon.model_reply = lambda _: httpx2.Response(500, json={}, headers={"x-should-retry": "false"})
    assert me.ssh("box", "box-guest agent 'model; model'").status == 1 and len(daemon.model_requests) == 4


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("waiting", ["pause local_agent; sleep 100", "pause local_bash; spin & sleep 100"])
def test_a_subagent_or_a_busy_command_is_waited_for(me, daemon, waiting, restart):
    me.cli(f"delegate --agent --name job {waiting}; resume; sleep 40; say finished").ok()
    if restart:
        me.await_box("job", result="waiting")
        daemon.kill()
        daemon.start()
    (box,) = settled(me, "job")
    result = "finished" if "local_agent" in waiting else "waiting\n\nfinished"
    assert (box["status"], box["result"], box["run"]["notices"]) == ("done", result, [])


def test_a_question_in_the_background_is_waited_for(me, daemon):
    me.cli("delegate --agent --name job pause local_bash; box-guest ask Ready; resume; say finished").ok()
    daemon.sleep(200)
    me.cli("answer", me.await_ask("Ready")["id"], "yes").ok()
    assert settled(me, "job")[0]["result"].endswith("finished")


def test_a_server_that_is_left_running_does_not_hold_the_run(me, daemon):
    began = daemon.loop.time()
    box = delegated(me, "--agent pause local_bash; sleep 9999")
    assert (box["status"], box["result"]) == ("done", "waiting") and 30 < daemon.loop.time() - began < 60
    assert "did not wait" in box["run"]["notices"][0]


@pytest.mark.parametrize(
    ("words", "status", "advice"),
    [
        ("--size small hog", "failed", "small box; try --size medium"),
        ("--agent hog; say fine", "done", "medium box; try --size large"),
        ("--size large --agent hog", "failed", "no larger size"),
        ("--check hog -- true", "failed", "try --size large"),
    ],
)
def test_a_shortage_of_memory_is_named_with_the_size_to_try(me, words, status, advice):
    box = delegated(me, words)
    shown = me.cli("show", box["name"]).ok()
    assert box["status"] == status and "out of memory" in shown and advice in " ".join(shown.split())


def test_denials_are_bounded_masked_and_shown_as_text(me):
    me.set_secret("PASSWORD", "hunter22")
    box = delegated(me, "--agent -", stdin="deny hunter22\x1b;" + "".join(f"deny c{number};" for number in range(60)))
    assert (
        len(box["run"]["denials"]) == 50
        and "Bash([secret:PASSWORD]\\x1b), Bash(c0)" in me.cli("show", box["name"]).ok()
    )
