"""E2B's own SDKs, unchanged. They run as programs of their own, so that all their threads are in the namespace."""

import os
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.support.daemon import daemon_at_work, running
from tests.support.internet import PUBLIC, Site, own_network, serving, with_hosts
from tests.support.programs import program_from_conda, project_from_npm

CASES = Path(__file__).parents[1] / "e2b"
IN_A_VM = "sync and not async and (pause or forks or watching or metrics or user_home or terminal)"


@contextmanager
def pointed_here(folder, driver, templates):
    (folder / "hosts").write_text(f"127.0.0.1 localhost\n{PUBLIC} site.test other.test\n")
    flags, command = ("--driver", driver, "--egress", "open"), with_hosts(folder / "hosts")
    with ExitStack() as stack:
        stack.enter_context(own_network())
        stack.enter_context(serving(Site(80, folder)))
        daemon = stack.enter_context(daemon_at_work("http://127.0.0.1:1", *flags, command=command, templates=templates))
        me = daemon.start().person("alice")
        me.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
        env = {"PATH": os.environ["PATH"], "DRIVER": driver, "SSH": shlex.join(me.argv("")[:-1])}
        yield SimpleNamespace(daemon=daemon, me=me, env=env | me.json("e2b"))


@pytest.fixture
def world(tmp_path, templates):
    with pointed_here(tmp_path, "container", templates) as it:
        yield it


def passes(*argv, env):
    done = subprocess.run(argv, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, cwd=CASES.parents[1])
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]


def python_cases(world, *options):
    command = (sys.executable, "-B", "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider")
    passes(*command, CASES / "python_cases.py", *options, env=world.env)


def test_the_python_sdk(world):
    python_cases(world)
    assert world.me.json("ps") == []


@pytest.mark.extended
def test_the_python_sdk_on_vms(tmp_path, templates):
    with pointed_here(tmp_path, "vm", templates) as world:
        python_cases(world, "-k", IN_A_VM)


def test_the_javascript_sdk(tmp_path, templates):
    node, project = program_from_conda("nodejs", "24").with_name("node"), project_from_npm("e2b", "2.52.0")
    with pointed_here(tmp_path, "container", templates) as world:
        passes(node, CASES / "javascript_cases.mjs", env=world.env | {"PROJECT": str(project)})


ACROSS_A_RESTART = """
from e2b import Sandbox
box = Sandbox.create(timeout=600)
(first := box.commands.run("cat", background=True, stdin=True, timeout=0)).disconnect()
print(flush=True), input()
rejoined = box.commands.connect(first.pid)
rejoined.send_stdin("still here"), rejoined.close_stdin()
print(rejoined.wait().stdout)
"""


def test_the_printed_lines_serve_a_shell_and_a_process_outlives_the_daemon(world):
    script = f'{world.me.cli("e2b").ok()}exec "$@"'
    with running("sh", "-c", script, "sh", sys.executable, "-c", ACROSS_A_RESTART, env={}) as program:
        assert program.stdout.readline(), program.stderr.read()
        world.daemon.restart_in_place()
        assert program.communicate(b"\n") == (b"still here\n", b"")
