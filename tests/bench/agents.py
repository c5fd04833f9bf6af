"""An agent's run beside the bare Claude Code, how soon an answer arrives, and the daemon at rest."""

import time
from functools import partial
from pathlib import Path

import psutil

from box_guest.agents import load_adapter
from box_guest.agents.adapter import Assignment
from hopd.catalog.builds import Catalog
from hopd.drivers.container.rootfs import unpacked
from tests.bench.figures import Fact, Ratio, alternately, timed
from tests.support.daemon import IMAGE_DIR, run
from tests.support.model_api import bash, say

DRIVER, FLAGS = "container", ()
AT_REST, REST = 20, 60
OF_A_BOX = ("CLAUDE_CODE_SHELL_PREFIX", "CLAUDE_ENV_FILE")


def bare_run(daemon, script):
    """As hopd would start it, but on the host: in an empty environment, with its own home, in the bench's namespace."""
    catalog, home = Catalog(IMAGE_DIR), daemon.folder / "bare"
    claude = unpacked(catalog.require(catalog.recipe("claude-code"))) / "opt/claude-code-linux-x64/claude"
    assignment = Assignment(str(script), "/home/dev", gateway=daemon.api.url, credential="ANTHROPIC_API_KEY")
    launch = load_adapter("claude-code").launch(assignment, str(home))
    home.mkdir(exist_ok=True)
    Path(home, "settings.json").write_text("{}")
    own = {name: value for name, value in launch.env.items() if name not in OF_A_BOX}
    # As root it checks permissions all the same, unless it is told that it is in a sandbox.
    env = own | {"HOME": str(home), "PATH": "/usr/bin:/bin", "SHELL": "/bin/bash", "IS_SANDBOX": "1"}
    started = time.perf_counter()
    assert "finished" in run(claude, *launch.argv[1:], stdin=launch.stdin, env=env, cwd=home).ok()
    return time.perf_counter() - started


def answered(person):
    """From starting `ssh cli answer` until the asker's output is back at its own client."""
    with person.start("box", "box-guest ask Ready") as asker:
        ask, started = person.await_ask("Ready"), time.perf_counter()
        with person.start("cli", "answer", ask["id"], "yes") as answering:
            asker.stdout.readline()
            took = time.perf_counter() - started
            assert answering.wait() == asker.wait() == 0
    return took


def cut_off(daemon, name):
    with daemon.person(name).start("cli", "asks --follow --json") as client:
        client.stdout.readline()
        daemon.hopd("user", "rm", name).ok()
        started = time.perf_counter()
        client.wait()
        return time.perf_counter() - started


def measure(daemon, person):
    person.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    person.ssh("box:claude", "true").ok()
    script = daemon.api.script(bash("echo hello"), say("finished"))
    ours, theirs = alternately(
        15, partial(timed, person.argv("box", "box-guest agent", script)), partial(bare_run, daemon, script)
    )
    yield Ratio("agent run", ours, "bare Claude Code", theirs, at_most=1.3)
    ours, theirs = alternately(40, partial(answered, person), partial(timed, person.argv("box", "true")))
    yield Ratio("answer to the asker", ours, "ssh box true", theirs, at_most=1.2)
    longest = max(cut_off(daemon, f"leaver{number}") for number in range(5))
    yield Fact("a removed user is cut off", f"within {longest:.1f} s", "5 s", longest <= 5)

    for number in range(AT_REST - 1):
        person.ssh(f"box{number}", "true").ok()
    process = psutil.Process(daemon.process.pid)
    before = sum(process.cpu_times()[:4])
    time.sleep(REST)
    load, memory = (sum(process.cpu_times()[:4]) - before) / REST, process.memory_info().rss / 1e6
    assert sum(box["state"] == "running" for box in person.json("ps")) == AT_REST
    yield Fact(
        f"at rest with {AT_REST} boxes",
        f"{memory:.0f} MB, {load:.2%} of a core",
        "150 MB, 1%",
        memory <= 150 and load < 0.01,
    )
