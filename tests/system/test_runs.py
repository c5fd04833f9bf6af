"""Runs that go wrong in ways that the real agent will not on demand. A shell script in the box takes its place."""

import json
import signal

import pytest

from tests.support.daemon import finished
from tests.support.drivers import BOTH_DRIVERS
from tests.support.stand_in import SUCCESS, install
from tests.support.waiting import eventually

CAP = 4 << 20


def run_as_agent(person, script, *options):
    install(person, script)
    return person.ssh("odd", "box-guest agent", *options, "the task")


@pytest.fixture(scope="module")
def owner(alice):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    return alice


def test_a_child_that_holds_the_pipe_does_not_hold_the_run(owner):
    run = run_as_agent(owner, f"sleep 7003 &\n{SUCCESS}")
    assert run.ok().startswith("✓ done in ")
    owner.ssh("odd", "pkill -fx 'sleep 7003'").ok()


def test_an_agent_that_hangs_after_its_result_still_finishes(owner):
    run_as_agent(owner, f"trap '' TERM\n{SUCCESS}\nexec sleep 7004").ok()
    assert owner.ssh("odd", "pgrep -x sleep").status == 1


@pytest.mark.parametrize(
    ("script", "status", "reason"),
    [
        ("exit 0", 1, "exited with status 0 and gave no result"),
        ("echo 'error: unknown option' >&2; exit 3", 3, "error: unknown option"),
        ("kill -KILL $$", 137, "killed by signal 9"),
        (f"{SUCCESS}; exit 2", 2, "exited with status 2"),
        (f"""{SUCCESS}; echo '{{"type":"result","subtype":"success","is_error":true,"result":"400"}}'""", 1, "400"),
    ],
)
def test_success_takes_a_clean_exit_and_a_clean_last_result(owner, script, status, reason):
    run = run_as_agent(owner, script)
    assert run.status == status and reason in run.err.splitlines()[-1]
    box = owner.box("odd")
    assert (box["status"], box["exit_code"]) == ("failed", status) and reason in box["message"]


def test_ctrl_c_on_a_terminal_stops_the_run(owner):
    install(owner, "trap '' TERM; (setsid sleep 7005 &); echo under way; sleep 7006")
    with owner.start("odd", "box-guest agent the task", options=["-tt"]) as client:
        assert b"continues if you disconnect" in client.stdout.readline()
        assert client.stdout.readline() == b"under way\r\n"
        client.stdin.write(b"\x03")
        run = finished(client)
    assert run.status == 130 and "cancelled" in run.out
    assert owner.ssh("odd", "pgrep -x sleep").status == 1
    owner.cli("stop odd").refused(3, "no run under way")


def test_a_flood_loses_its_head_but_not_its_task_or_result(owner, daemon):
    run_as_agent(owner, f"{SUCCESS}\nseq -f '%0999.0f' 1 9000").ok()
    page, box = owner.json("log odd"), owner.box("odd")
    assert page["truncated"] and page["next"] == 9001
    assert all(int(event["data"]) == event["seq"] for event in page["events"])
    assert CAP * 0.9 < sum(len(event["data"]) + 1 for event in page["events"]) <= CAP
    assert (box["task"], box["result"]) == ("the task", "all good")
    told = owner.cli("log odd").ok()
    assert "> the task" in told and "earlier lines are no longer kept" in told and "all good" in told
    assert owner.json("log odd --from 9001") == {"events": [], "next": 9001, "truncated": True}


def test_a_line_over_the_cap_is_clipped_and_evicts_nothing(owner):
    huge = """printf '{"type":"user","blob":"'; head -c 6000000 /dev/zero | tr '\\0' x; echo '"}'"""
    run_as_agent(owner, f"""echo '{{"type":"first"}}'\n{huge}\n{SUCCESS}""").ok()
    first, clipped, result = owner.events("odd")
    assert (first["type"], clipped["type"], result["type"]) == ("first", "user", "result")
    assert clipped["hopd_clipped"]["bytes"] > 6_000_000


def test_control_characters_are_escaped_wherever_they_are_shown(owner):
    attack = "\x1b]0;owned\x07\x9b2J\r\u202e"
    blocks = [{"type": "text", "text": attack}, {"type": "tool_use", "name": attack, "input": {"command": attack}}]
    events = [{"type": "assistant", "message": {"content": blocks}}, {"type": "result", "result": attack}]
    lines = "\n".join(map(json.dumps, events))
    run = run_as_agent(owner, f"printf '\\033[2J\\xff\\n'; cat <<'END'\n{lines}\nEND")
    for shown in (run.out + run.err, owner.cli("log odd").ok(), owner.cli("ps").ok()):
        assert "\\x1b]0;owned\\x07" in shown and not set(shown) & set("\x1b\x07\x9b\r\u202e")
    assert owner.cli("log odd --json").ok().isascii()


def test_each_run_keeps_its_own_transcript(owner):
    run_as_agent(owner, f"echo one\n{SUCCESS}").ok()
    number = int(run_as_agent(owner, f"echo two\n{SUCCESS}").err.split()[2])
    assert owner.json("log odd")["events"][0]["data"] == "two"
    assert owner.json("log odd --run", number - 1)["events"][0]["data"] == "one"
    owner.cli("log odd --run 999").refused(3, "no run 999")


def test_a_file_that_cannot_be_written_is_refused_before_the_run(owner):
    run_as_agent(owner, SUCCESS, "--out /etc/result.txt").refused(2, "/etc/result.txt")


@pytest.mark.parametrize("kind", BOTH_DRIVERS)
def test_a_run_and_its_ask_survive_the_daemon_being_killed(own_daemon, kind):
    daemon = own_daemon("--driver", kind).start()
    person = daemon.person("alice")
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    counter = "n=0; until [ -e /tmp/answered ]; do echo $((n++)); sleep 0.01; done"
    install(person, f"({counter}) &\nbox-guest ask 'Still there?' > /tmp/answer; touch /tmp/answered; wait\n{SUCCESS}")
    with person.start("odd", "box-guest agent count"):
        ask = person.await_ask("Still there?")
        for restart in (lambda: (daemon.stop(signal.SIGKILL), daemon.start()), daemon.restart_in_place):
            restart()
            so_far = person.json("log odd")["next"]
            eventually(lambda n=so_far: person.json("log odd")["next"] > n, "the transcript grow")
    assert [it["id"] for it in person.json("asks")] == [ask["id"]]
    person.cli("answer", ask["id"], "always").ok()
    person.await_box("odd", status="done")
    *numbers, _result = person.events("odd")
    assert numbers == list(range(len(numbers)))
    assert person.ssh("odd", "cat /tmp/answer").ok() == "always\n"
