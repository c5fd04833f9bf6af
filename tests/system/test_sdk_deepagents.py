"""Deep Agents in real boxes: LangChain's own suite, a real agent, and the real dcode. Only the models are scripted."""

import asyncio
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from deepagents import create_deep_agent
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langsmith import tracing_context

from hopd.client import AsyncHopd, AuthenticationError, Hopd
from hopd.deepagents import HopdSandbox
from tests.support.daemon import daemon_at_work, finished, run, running
from tests.support.internet import own_network
from tests.support.model_api import ModelApi, say, use
from tests.support.sdk import address, environment
from tests.support.waiting import eventually

with warnings.catch_warnings(action="ignore"):  # Its other suites have marks of plugins that are turned off.
    from langchain_tests.integration_tests import SandboxIntegrationTests

DCODE = Path(sys.prefix, "dcode/bin")
# What dcode does for --sandbox and --sandbox-id, without the long time that it takes to start.
OPEN_SANDBOXES = """
import sys
from deepagents_code.integrations.sandbox_factory import create_sandbox
with create_sandbox("hopd", sandbox_id=sys.argv[1]) as lent, create_sandbox("hopd") as own:
    print(lent.execute("hostname").output.strip(), own.id, file=sys.stderr, flush=True)
    sys.stdin.read()
with create_sandbox("hopd", sandbox_id=own.id):
    pass
"""
CHANGE_LOOPS = """
import asyncio, sys
from hopd.client import AsyncHopd
from hopd.deepagents import HopdSandbox
sandbox = HopdSandbox(asyncio.run(AsyncHopd().boxes.get(sys.argv[1])))
print(asyncio.run(sandbox.aexecute("echo 1")).output + sandbox.execute("echo 2").output, end="")
"""
CONFIGURED = """
[sandboxes.providers.hopd]
class_path = "hopd.deepagents.dcode:HopdProvider"
params = { size = "small", delete_after = 20 }
"""
pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def hopd(daemon, alice):
    with Hopd(**address(daemon, alice)) as client:
        yield client


@pytest.fixture(scope="module")
def backend(hopd):
    with HopdSandbox.create(client=hopd) as it:
        yield it


def outdated(name, reason):
    """A test of the suite that contradicts what every backend inherits from BaseSandbox."""

    @pytest.mark.xfail(reason=reason, strict=True, raises=AssertionError)
    def test(self, sandbox_backend, sandbox_test_root):
        getattr(SandboxIntegrationTests, name)(self, sandbox_backend, sandbox_test_root)

    return test


class TestStandardSuite(SandboxIntegrationTests):
    @pytest.fixture
    def sandbox(self, backend):
        return backend

    @pytest.fixture
    def sandbox_backend(self, sandbox):
        """The suite's own has a form that pytest has deprecated."""
        return sandbox

    test_write_existing_file_fails = outdated("test_write_existing_file_fails", "write overwrites")
    test_glob_with_directories = outdated("test_glob_with_directories", "glob finds only files")
    test_glob = outdated("test_glob", "paths are absolute")
    test_glob_basic_pattern = outdated("test_glob_basic_pattern", "paths are absolute")
    test_glob_hidden_files_explicitly = outdated("test_glob_hidden_files_explicitly", "paths are absolute")
    test_glob_with_character_class = outdated("test_glob_with_character_class", "paths are absolute")
    test_glob_with_question_mark = outdated("test_glob_with_question_mark", "paths are absolute")


class ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


@pytest.mark.parametrize("way", ["invoke", "ainvoke"])
async def test_a_deep_agent_works_in_its_box(backend, way):
    path = f"/home/dev/{way}/answer.py"
    calls = [
        ("write_file", {"file_path": path, "content": "print(6 * 9)\n"}),
        ("edit_file", {"file_path": path, "old_string": "9", "new_string": "7"}),
        ("execute", {"command": f"python {path}; exit 3"}),
    ]
    turns = [AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls]
    agent = create_deep_agent(ScriptedModel(messages=iter([*turns, AIMessage("done")])), backend=backend)
    with tracing_context(enabled=False):
        state = getattr(agent, way)({"messages": [{"role": "user", "content": "go"}]})
        messages = (await state if way == "ainvoke" else state)["messages"]
    executed = [it for it in messages if isinstance(it, ToolMessage)][-1].content
    assert executed.startswith("42\n") and "exit code 3" in executed and messages[-1].content == "done"
    assert backend.download_files([path])[0].content == b"print(6 * 7)\n"


def test_a_failed_command_is_a_response(backend):
    failed = backend.execute("echo 1; echo 2 >&2; echo 3; exit 4")
    assert (failed.output, failed.exit_code) == ("1\n2\n3\n", 4)
    assert "syntax error" in backend.execute("if then").output
    late = backend.execute("printf early; sleep 600", timeout=1)
    assert (late.output, late.exit_code) == ("early\n[The command was killed after 1 seconds.]", 124)
    assert backend.execute("head -c 17M /dev/zero").truncated
    assert "no NUL" in backend.execute("echo \0").output
    with pytest.raises(ValueError, match="timeout"):
        backend.execute("true", timeout=-1)


def test_each_transfer_has_its_own_error(backend):
    errors = {"/tmp/fine": None, "/etc": "is_directory", "/etc/shadow": "permission_denied"}
    errors |= dict.fromkeys(("relative", "", "/a\0b", "/etc/passwd/below"), "invalid_path")
    assert {it.path: it.error for it in backend.upload_files([(path, b"x") for path in errors])} == errors
    errors["/tmp/missing"] = "file_not_found"
    assert {it.path: it.error for it in backend.download_files(list(errors))} == errors
    assert backend.delete("/tmp/fine").error is None and "not found" in backend.delete("/tmp/fine").error


def test_it_deletes_only_a_box_that_it_made(daemon, alice, monkeypatch):
    for name, value in environment(daemon, alice).items():
        monkeypatch.setenv(name, value)
    with Hopd() as hopd, hopd.boxes.create("lent") as lent:
        before = [box.id for box in hopd.boxes.list()]
        HopdSandbox(lent).execute("echo hello > greeting; mkfifo fifo")
        lent.snapshot("golden")
        options = {"labels": {"a": "b"}, "delete_after": 600, "workdir": "/work space", "shell": "sh", "timeout": 1}
        with pytest.raises(KeyError), HopdSandbox.create(name="own", from_snapshot="golden", **options) as own:
            assert (
                own.execute("touch x && cat ~/greeting; echo $0; pwd", timeout=0).output == "hello\nsh\n/work space\n"
            )
            assert own.execute("cd; sudo rm -r /work?space", timeout=0).exit_code == 0
            assert own.execute("touch x && pwd", timeout=0).output == "/work space\n"
            assert HopdSandbox(lent, workdir="/etc/passwd").execute("pwd").output == "/home/dev\n"
            assert own.execute("sleep 600").exit_code == 124
            shown = hopd.boxes.get(own.id).show()
            assert (shown.name, shown.labels) == ("own", {"a": "b"}) and shown.delete_at
            raise KeyError
        # pip waits for ever to read its settings from a FIFO.
        stuck = {"from_snapshot": "golden", "env": {"PIP_CONFIG_FILE": "/home/dev/fifo"}, "pip": ["tiny"]}
        with pytest.raises(TimeoutError), HopdSandbox.create(ready_timeout=0.5, **stuck):
            pytest.fail("it became ready")
        with pytest.raises(ValueError, match="workdir"), HopdSandbox.create(workdir="/etc/passwd/below"):
            pytest.fail("it has no folder to work in")

        async def cancel_while_it_is_made():
            async def make():
                async with HopdSandbox.acreate(name="cancelled", **stuck):
                    pytest.fail("it became ready")

            async with anyio.create_task_group() as group:
                group.start_soon(make)
                await asyncio.to_thread(alice.await_box, "cancelled", state="running")
                group.cancel_scope.cancel()

        asyncio.run(cancel_while_it_is_made())
        assert [box.id for box in hopd.boxes.list()] == before


def test_it_outlives_the_loop_that_found_its_box(daemon, alice, backend):
    """In another process, since a loop that closes under a client leaves its socket open."""
    assert run(sys.executable, "-c", CHANGE_LOOPS, backend.id, env=environment(daemon, alice)).ok() == "1\n2\n"


def test_a_lost_box_is_a_response_and_a_bad_key_an_exception(daemon, newcomer):
    with Hopd(**address(daemon, newcomer)) as hopd:
        with HopdSandbox.create(client=hopd) as backend:
            hopd.boxes.get(backend.id).delete()
            lost = backend.execute("true")
            assert lost.exit_code == 125 and "there is no box" in lost.output
            assert backend.write("/tmp/a", "b").error and backend.read("/tmp/a").error
            assert "there is no box" in backend.ls("/tmp").error
            assert "there is no box" in backend.download_files(["/tmp/a"])[0].error
        daemon.hopd("user", "rm", newcomer.name).ok()
        for call in (lambda: backend.execute("true"), lambda: backend.upload_files([("/tmp/a", b"")])):
            with pytest.raises(AuthenticationError):
                call()


class NoThreads(ThreadPoolExecutor):
    def submit(self, *_):
        raise AssertionError("an async method went to a thread")


def test_the_async_methods_need_no_thread(daemon, alice, backend):
    async def main():
        async with AsyncHopd(**address(daemon, alice)) as hopd:
            asyncio.get_running_loop().set_default_executor(NoThreads())
            async with HopdSandbox.acreate(client=hopd) as own:
                for it in (own, backend):
                    await it.aexecute("mkfifo /tmp/meet")
                    heard, _ = await asyncio.gather(it.aexecute("cat /tmp/meet"), it.aexecute("echo hi > /tmp/meet"))
                    await it.aupload_files([("/tmp/heard", heard.output.encode())])
                    assert (await it.adownload_files(["/tmp/heard"]))[0].content == b"hi\n"
                    assert (await it.adelete("/tmp/heard")).error is None
                with pytest.raises(RuntimeError, match="async method"):
                    own.execute("true")
            assert [box.id for box in await hopd.boxes.list()] == [backend.id]

    asyncio.run(main())


@pytest.mark.extended
def test_the_real_dcode_restores_a_snapshot_reattaches_and_leaves_no_box_for_ever(tmp_path):
    """It runs on the host, so it gets an empty environment, its own home, and only loopback."""
    with own_network(), ModelApi() as api, daemon_at_work(api.url, "--driver", "container") as daemon:
        person = daemon.start().person("alice")
        person.cli("new kept --label made-by=dcode").ok()  # As a fork has it: with no deadline.
        person.ssh("kept", "echo restored > note").ok()
        person.cli("snapshot save kept golden").ok()
        person.cli("suspend kept").ok()
        env = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "PATH": os.defpath, **environment(daemon, person)}
        env |= {"ANTHROPIC_BASE_URL": api.url, "ANTHROPIC_API_KEY": "made-up"}
        env |= {f"DEEPAGENTS_CODE_{name}": "1" for name in ("OFFLINE", "NO_UPDATE_CHECK")}

        (config := tmp_path / ".deepagents/config.toml").parent.mkdir()
        config.write_text(CONFIGURED)
        with running(DCODE / "python", "-c", OPEN_SANDBOXES, person.box("kept")["id"], env=env, cwd=tmp_path) as opener:
            lent, own = opener.stderr.readline().decode().split()
            deadline = person.json("show", own)["delete_at"]
            eventually(lambda: person.json("show", own)["delete_at"] > deadline, "the lease be renewed")
            assert (lent, person.json("show", own)["size"]) == ("kept", "small")
            assert "SandboxNotFoundError" in finished(opener).err
        assert [box["name"] for box in person.json("ps")] == ["kept"] and not person.json("show kept")["delete_at"]

        config.unlink()
        script = api.script(use("execute", command="cat note; hostname"), lambda it: say(it.tool_results[-1]))
        options = ("--sandbox=hopd", "--sandbox-snapshot-name=golden", "--shell-allow-list=all", "--no-mcp", "--quiet")
        options += ("--model=anthropic:claude-haiku-4-5", f"--non-interactive={script}")
        assert "restored\nbox-" in run(DCODE / "dcode", *options, env=env, cwd=tmp_path).ok()
        assert all(person.json("show", box["id"])["delete_at"] for box in person.json("ps")[1:])
