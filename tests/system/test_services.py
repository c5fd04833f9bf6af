"""`box-guest service`."""

import json
import re

import pytest

from tests.support.model_api import bash, say
from tests.support.waiting import eventually


def services(person, box):
    return {it["name"]: it for it in json.loads(person.ssh(box, "box-guest service ls --json").ok())}


def log_has(person, box, name, phrase, times=1):
    def probe():
        return log if (log := person.ssh(box, "box-guest service log", name).ok()).count(phrase) >= times else None

    return eventually(probe, f"{phrase!r} in its log")


def test_a_service_starts_at_each_boot_with_the_current_secrets(alice):
    alice.set_secret("WORD", "first")
    alice.ssh("web", "mkdir site; box-guest service add web --cwd site -- 'echo $WORD in $PWD; exec sleep 7040'").ok()
    log_has(alice, "web", "web", "first in /home/dev/site")
    alice.set_secret("WORD", "second")
    alice.cli("restart web").ok()
    log_has(alice, "web", "web", "second in")
    alice.ssh("web", "pkill -fx 'sleep 7040'").ok()
    log_has(alice, "web", "web", "second in", 2)
    assert (services(alice, "web")["web"]["restarts"], services(alice, "web")["web"]["last_exit"]) == (1, 143)
    alice.ssh("web", "box-guest service add web -- '(setsid sleep 7041 &); sleep 7042'; box-guest service rm web").ok()
    assert alice.ssh("web", "pgrep -x sleep").status == 1
    alice.cli("restart web").ok()
    assert services(alice, "web") == {}


def test_the_pause_grows_and_the_log_is_bounded(alice):
    alice.ssh("flaky", "box-guest service add flaky -- 'yes | head -c 100k; exit 3'").ok()
    assert re.findall(r"again in (\d+)s", log_has(alice, "flaky", "flaky", "exited 3", 3))[:3] == ["1", "2", "4"]
    alice.ssh("flaky", "box-guest service add flaky -- 'yes | head -c 30M; echo end; sleep 600'").ok()
    assert len(log_has(alice, "flaky", "flaky", "end")) < 3 << 20


def test_a_service_outlives_the_run_that_added_it(alice, api):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    alice.cli("new agent --image claude").ok()
    script = api.script(bash("box-guest service add db -- sleep 7043; box-guest ask Stop"), say("never"))
    alice.cli("session start agent", script).ok()
    alice.await_ask("Stop")
    alice.cli("stop agent").ok()
    assert (services(alice, "agent")["db"]["state"], services(alice, "agent")["db"]["restarts"]) == ("running", 0)


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("add ../x -- true", "cannot be a service's name"),
        ("add x --", "needs a command"),
        ("add x -- nosuch", "no program"),
        ("add x --cwd nosuch -- true", "no folder"),
        ("log nosuch", "no service"),
        ("restart x", "add NAME"),
    ],
)
def test_bad_input_adds_nothing(alice, words, phrase):
    assert phrase in alice.ssh("strict", "box-guest service", words).err and services(alice, "strict") == {}
