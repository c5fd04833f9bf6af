"""/wrk, on both drivers."""

import signal
import stat

import pytest

from tests.support.daemon import run
from tests.support.drivers import BOTH_DRIVERS
from tests.support.model_api import say
from tests.support.writers import Writer


@pytest.fixture(scope="module", params=BOTH_DRIVERS)
def driver(request):
    return request.param


def test_a_workspace_shares_its_drive_live_and_keeps_it(alice):
    for size in (5, 50_000):
        alice.ssh("one", f"head -c {size} /dev/zero >> /wrk/grows; cat /wrk/later 2>/dev/null; true").ok()
    assert alice.ssh("two", "wc -c < /wrk/grows; echo new > /wrk/later").ok() == "50005\n"
    assert alice.ssh("one", "cat /wrk/later").ok() == "new\n"
    alice.cli("rm one two").ok()
    assert alice.ssh("one", "cat /wrk/later").ok() == "new\n"


def test_other_workspaces_and_users_see_none_of_it(alice, newcomer):
    alice.ssh("one", "touch /wrk/mine").ok()
    assert alice.ssh("apart.other::small", "ls -A /wrk").ok() == newcomer.ssh("one::small", "ls -A /wrk").ok() == ""
    alice.cli("rm apart").ok()
    newcomer.cli("rm one").ok()


def test_ordinary_tools_work_there(alice):
    script = """set -e; mkdir /wrk/repo; cd /wrk/repo; git init -q
        printf '#!/bin/sh\\necho ran' > tool; chmod +x tool; ln -s ../repo/tool link; mv link moved
        git add .; git commit -qm first; sudo cp -a /etc/hostname .; ./moved; stat -c '%U %a' tool; git status -s"""
    assert alice.ssh("one", script).ok() == "ran\ndev 755\n?? hostname\n"


def test_an_agents_result_can_go_there(alice, api):
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    script = api.script(say("the result"))
    alice.ssh("agent:claude:small", f"cd /wrk && box-guest agent --out /wrk/result.txt {script}").ok()
    alice.cli("rm agent").ok()
    assert alice.ssh("one", "cat /wrk/result.txt").ok() == "the result\n" and "`/wrk`" in script.requests[0].text


def test_a_setuid_file_there_is_out_of_everyones_reach(alice, daemon):
    alice.ssh("one", "cp /usr/bin/id /wrk/id; sudo chown root /wrk/id; sudo chmod 6777 /wrk/id; chmod 777 /wrk").ok()
    (planted,) = daemon.state.glob("drives/*/id")
    assert planted.stat().st_uid != 0 and stat.S_IMODE(planted.parents[1].stat().st_mode) == 0o700
    daemon.folder.chmod(0o755)
    daemon.state.chmod(0o755)
    assert "Permission denied" in run("setpriv", "--reuid=65534", "env", planted).err


def test_open_files_stay_good_when_the_daemon_is_killed(alice, daemon):
    writer = Writer(daemon, alice, "one", "busy")
    for _ in range(4):
        writer.await_progress()
        daemon.stop(signal.SIGKILL)
        daemon.start()
    writer.check()
