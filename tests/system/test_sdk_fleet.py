"""The SDK's connection, its control commands and its examples."""

import asyncio
import hashlib
import inspect
import json
import shutil
import signal
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio
import asyncssh
import psutil
import pytest

from hopd import client
from hopd.client import (
    AsyncHopd,
    AuthenticationError,
    Hopd,
    HopdError,
    HostKeyError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    SandboxUnavailableError,
)
from tests.support.archives import tar_of
from tests.support.daemon import finished, run, running
from tests.support.model_api import say
from tests.support.sdk import address, environment
from tests.support.waiting import eventually

CHECKOUT = Path(__file__).parents[2]
AWKWARD = ("it's", "\"a\" 'b' \\", "--json", "-- x=y", "$(id) é☃\n\t ", '["a"]', "", "-")
# pip waits for ever to read its settings from a FIFO.
STUCK = {"env": {"PIP_CONFIG_FILE": "/home/dev/fifo"}, "pip": ["tiny"]}


@pytest.fixture
def hopd(daemon, alice):
    with Hopd(**address(daemon, alice)) as it:
        yield it
        for box in it.boxes.list():
            box.delete()


def connections_to(daemon):
    return [it for it in psutil.Process().net_connections() if it.raddr and it.raddr.port == daemon.port]


def ending_of(daemon, person, request):
    """What the daemon makes of a request that the SDK itself would not send."""

    async def send():
        where = address(daemon, person)
        login = {"client_keys": [where["key_file"]], "known_hosts": str(where["known_hosts"]), "agent_path": None}
        async with asyncssh.connect("localhost", daemon.port, username="cli", config=None, **login) as connection:
            return json.loads((await connection.run("sdk-exec", input=f"{request}\n")).exit_signal[2])

    return asyncio.run(send())


def test_importing_it_loads_neither_the_daemon_nor_ssh():
    loaded = run(sys.executable, "-c", "import sys, hopd.client; print(*sys.modules)").ok().split()
    assert [name for name in loaded if name.startswith("hopd.") and not name.startswith("hopd.client")] == []
    assert not {"asyncssh", "pydantic", "box_guest"} & set(loaded)


def test_the_sync_classes_have_all_that_the_async_ones_have():
    def public(it):
        return {name for name in dir(it) if not name.startswith("_")}

    sync, asynchronous = Hopd("localhost"), AsyncHopd("localhost")
    pairs = [(getattr(client, name), getattr(client, f"Async{name}")) for name in ("Box", "Process", "Session")]
    pairs += [(sync, asynchronous), *((getattr(sync, it), getattr(asynchronous, it)) for it in public(sync))]
    for one, other in pairs:
        assert public(one) == public(other)
    assert inspect.signature(Hopd) == inspect.signature(AsyncHopd)


def test_both_ends_are_verified(daemon, alice, tmp_path):
    def connect(**changes):
        with Hopd(**address(daemon, alice) | changes) as hopd:
            return hopd.boxes.list()

    stranger, known = daemon.stranger("stranger"), tmp_path / "known"
    for key in (stranger.key, tmp_path / "missing", f"{alice.key}.pub"):
        with pytest.raises(AuthenticationError, match=str(key)):
            connect(key_file=key)
    with pytest.raises(HostKeyError, match="fingerprint"):
        connect(known_hosts=known)
    known.write_text(f"[localhost]:{daemon.port} {Path(f'{stranger.key}.pub').read_text()}")
    with pytest.raises(HostKeyError):
        connect(known_hosts=known)
    for host in ("a:b", "ssh://localhost", "box@localhost", "localhost:99999"):
        with pytest.raises(InvalidRequestError, match="HOST:PORT"):
            connect(host=host)


def test_the_usual_key_and_hashed_known_hosts_are_found(daemon, alice, tmp_path):
    (tmp_path / ".ssh").mkdir()
    shutil.copy(alice.key, tmp_path / ".ssh/id_ed25519")
    known = shutil.copy(daemon.state / "known_hosts", tmp_path / ".ssh")
    run("ssh-keygen", "-H", "-f", known).ok()
    Path(known).write_text(f"nonsense\n{Path(known).read_text()}")
    program = f"from hopd.client import Hopd; print(Hopd('localhost:{daemon.port}').boxes.list())"
    done = run(sys.executable, "-c", program, env={"HOME": str(tmp_path)})
    assert (done.ok(), done.err) == ("[]\n", "")


def test_a_task_is_retried_and_goes_to_the_trash_where_a_scratch_box_does_not(daemon, newcomer):
    with Hopd(**address(daemon, newcomer)) as hopd:
        with hopd.boxes.create() as scratch:
            scratch.exec("true")
        (task,) = hopd.delegate("echo try >> /wrk/tries; cp /wrk/tries report.md", name="job")
        with task:
            task.wait()
            task.retry(check="true")
            task.wait()
        assert [box.name for box in hopd.trash.list()] == ["job"]

        box = hopd.trash.restore("job", name="back")
        assert [attempt["kind"] for attempt in box.show().attempts] == ["first", "retry"]
        assert (box.output("report.md", attempt=1), box.output("report.md")) == (b"try\n", b"try\ntry\n")
        assert box.diff_stat() == [{"path": "report.md", "added": 2, "removed": 0, "is_binary": False}]
        with pytest.raises(InvalidRequestError, match="check has no command"):
            hopd.delegate("true", check="")
        box.delete()
        assert hopd.trash.empty() == ["back"] and hopd.usage(by=["box"])["rows"] == []


def test_a_box_is_its_users_alone_and_only_while_they_are_one(hopd, daemon, alice, newcomer):
    with Hopd(**address(daemon, newcomer)) as theirs:
        box = theirs.boxes.create()
        with pytest.raises(NotFoundError):
            hopd.boxes.get(box.id)
        for request, code in {json.dumps({"box": box.id, "argv": ["id"]}): "not_found", "{]": "usage"}.items():
            assert ending_of(daemon, alice, request)["error"]["code"] == code
        daemon.hopd("user", "rm", newcomer.name).ok()
        for call in (theirs.boxes.list, lambda: box.exec("true")):
            with pytest.raises(AuthenticationError):
                call()


def test_one_connection_is_reused_lets_boxes_sleep_and_is_made_again(own_daemon):
    daemon = own_daemon("--driver", "container", "--idle-suspend", "1").start()
    with Hopd(**address(daemon, daemon.person("alice")), connect_timeout=0) as hopd:
        before, box = connections_to(daemon), hopd.boxes.create()
        box.files.write("kept", "yes")
        eventually(lambda: box.show().state == "suspended", "it sleep")
        with box.stream("cat kept; sleep 705; :") as process:
            assert next(iter(process)).data == b"yes"
            assert len(before) == 1 and connections_to(daemon) == before
            daemon.stop(signal.SIGKILL)
            with pytest.raises(SandboxUnavailableError, match="was lost"):
                process.wait()
        with pytest.raises(SandboxUnavailableError, match="cannot be reached"):
            Hopd(f"localhost:{daemon.port}", key_file=daemon.folder / "alice.key").boxes.list()
        with ThreadPoolExecutor() as threads:
            meanwhile = threads.submit(box.files.read, "kept")
            daemon.start()
            assert meanwhile.result() == b"yes"
        eventually(lambda: box.exec(["pgrep", "-fx", "sleep 705"]).exit_code == 1, "the command be killed")
    assert connections_to(daemon) == []
    with pytest.raises(RuntimeError, match="closed"):
        box.exec("true")


def test_a_boxs_life(hopd):
    texts = {f"K{number}": text for number, text in enumerate(AWKWARD)}
    box = hopd.boxes.create("Web", size="small", workspace="shop", labels=texts, env=texts, delete_after=3600)
    assert (box.name, box.info.size, box.info.workspace, box.info.labels) == ("web", "small", "shop", texts)
    assert (
        json.loads(box.exec("python3 -c 'import json, os; print(json.dumps({**os.environ}))' | tee env").stdout).items()
        >= texts.items()
    )
    box.extend(delete_after=2 * 86400, ttl=86400.5)
    shown = box.show()
    assert shown.delete_at > shown.suspend_at > datetime.now(UTC) + timedelta(hours=23)

    assert box.snapshot("golden") == hopd.snapshots.list()[-1]
    with hopd.boxes.create(snapshot="golden") as restored:
        assert restored.files.read("env") == box.files.read("env")
        assert [it.id for it in hopd.boxes.list(labels=texts)] == [box.id] == [hopd.boxes.get("web").id]
    hopd.snapshots.delete("golden")
    box.suspend()
    box.wait_until_ready()
    assert [(it.name, it.info.state) for it in hopd.boxes.list()] == [("web", "running")]

    with pytest.raises(PermissionDeniedError, match="already a box"):
        hopd.boxes.create("web")


@pytest.mark.parametrize(
    ("options", "error", "phrase"),
    [
        ({"name": "a b"}, InvalidRequestError, "not a valid box name"),
        ({"name": "--help"}, InvalidRequestError, "not a valid box name"),
        ({"name": ""}, InvalidRequestError, "not a valid box name"),
        ({"labels": {"a=b": "c"}}, InvalidRequestError, "cannot have = in it"),
        ({"labels": {"a": "\ud800"}}, InvalidRequestError, "labels is wrong"),
        ({"delete_after": -1}, ValueError, "delete_after"),
        ({"delete_after": 0}, ValueError, "cannot be 0"),
        ({"image": "bse"}, NotFoundError, "did you mean base"),
        ({"sise": "small"}, TypeError, "sise"),
    ],
)
def test_a_bad_order_is_a_typed_error(hopd, options, error, phrase):
    with pytest.raises(error, match=phrase):
        hopd.boxes.create(**options)
    assert hopd.boxes.list() == []


def test_a_port_is_exposed(hopd):
    with hopd.boxes.create() as box:
        url = box.expose(8000)
        assert url.startswith("http") and box.show().ports == {8000: url}
        box.unexpose(8000)
        assert box.show().ports == {}


def test_a_box_that_is_late_or_abandoned_is_removed(hopd, daemon, alice):
    with hopd.boxes.create("source") as source:
        source.exec("mkfifo fifo")
        source.snapshot("stuck")
        for patience in (1e-9, 1):
            with pytest.raises(TimeoutError, match="not ready"):
                hopd.boxes.create(snapshot="stuck", ready_timeout=patience, **STUCK)
        with pytest.raises((TimeoutError, PermissionDeniedError)):
            hopd.boxes.create("source", ready_timeout=1e-9)
        program = f"from hopd.client import Hopd; Hopd().boxes.create('left', snapshot='stuck', **{STUCK})"
        with running(sys.executable, "-c", program, env=environment(daemon, alice)) as process:
            alice.await_box("left", state="running")
            with pytest.raises(TimeoutError, match="not ready"):
                hopd.boxes.get("left").wait_until_ready(0.2)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in finished(process).err
        assert [it.id for it in hopd.boxes.list()] == [source.id]


def test_a_conversation_keeps_one_box(hopd, tmp_path):
    with zipfile.ZipFile(tmp_path / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "print('tiny')")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    key, other = "thread/it's 1", hopd.boxes.ensure("another")
    other.box.files.upload(tmp_path, "/wrk/wheels")
    options = {"pip": ["tiny>=1"], "env": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wrk/wheels"}, "delete_after": 600}

    def use(_):
        found = hopd.boxes.ensure(key, **options)
        return found.outcome, found.notice, found.box.id, found.box.exec("python3 -m tiny").output

    with ThreadPoolExecutor() as threads:
        first, *rest = sorted(threads.map(use, range(3)))
    box = hopd.boxes.get(first[2])
    assert first == ("created", None, box.id, "tiny\n") and rest == [("reconnected", None, box.id, "tiny\n")] * 2
    assert box.id != other.box.id

    deadline = box.show().delete_at
    box.suspend()
    woken = hopd.boxes.ensure(key, **options)
    assert (woken.outcome, woken.notice, woken.box.info.state) == ("woken", None, "running")
    assert box.show().delete_at > deadline

    box.extend(delete_after=0.01)
    eventually(lambda: len(hopd.boxes.list()) == 1, "it expire")
    replaced = hopd.boxes.ensure(key)
    assert replaced.outcome == "replaced" and "gone" in replaced.notice and replaced.box.id != box.id
    assert hopd.boxes.ensure(key).outcome == "reconnected"
    with pytest.raises(HopdError, match="No matching distribution"):
        hopd.boxes.ensure("third", **options | {"pip": ["missing"]})


def test_the_default_deadline_is_never_added_or_brought_forward(hopd):
    def days_left(**options):
        deadline = hopd.boxes.ensure("key", **options).box.show().delete_at
        return deadline and round((deadline - datetime.now(UTC)) / timedelta(days=1))

    calls = [{}, {"delete_after": None}, {}, {"delete_after": 90 * 86400}, {"ttl": 600}, {"delete_after": 86400}, {}]
    assert [days_left(**options) for options in calls] == [7, None, None, 90, 90, 1, 7]


def test_a_box_whose_maker_left_is_new_to_one_caller_and_no_block_deletes_it(hopd):
    name = f"chat-{hashlib.sha256(b'orphan').hexdigest()[:24]}"
    hopd.boxes.create(name)
    with ThreadPoolExecutor() as threads:
        found = list(threads.map(hopd.boxes.ensure, ["orphan"] * 3))
    assert sorted(it.outcome for it in found) == ["created", "reconnected", "reconnected"]
    for box in (found[0].box, hopd.boxes.get(name), *hopd.boxes.list()):
        with pytest.raises(RuntimeError, match="would delete"), box:
            pytest.fail("it was entered")
    assert found[0].box.exec("rm -r /wrk/.hopd").exit_code == 0
    assert hopd.boxes.ensure("orphan").outcome == "reconnected"


@pytest.mark.anyio
async def test_neither_a_cancel_scope_nor_a_lost_connection_leaves_a_box(hopd, daemon, alice):
    async with AsyncHopd(**address(daemon, alice)) as it:
        with anyio.CancelScope() as scope:
            async with await it.boxes.create() as source:
                await source.exec("mkfifo fifo")
                await source.snapshot("jammed")
                scope.cancel()
        assert hopd.boxes.list() == []
        making = asyncio.create_task(it.boxes.create("cut", snapshot="jammed", **STUCK))
        await asyncio.to_thread(alice.await_box, "cut", state="running")
        it._control.connection._ssh.abort()
        with pytest.raises(SandboxUnavailableError, match="lost while cut"):
            await making
        assert hopd.boxes.list() == []


def test_secrets_and_questions(hopd):
    value = "it's\r\n a secret\n"
    assert hopd.secrets.set("PLAIN", value).in_box
    hopd.secrets.set("BOUND", "made-up-token", workspace="default", hosts=["site.test", "*.other.test"])
    assert {it.name: len(it.hosts) for it in hopd.secrets.list()}.items() >= {"PLAIN": 0, "BOUND": 2}.items()
    with hopd.boxes.create() as box:
        assert box.exec('printf %s "$PLAIN"').output == value
        hopd.secrets.delete("PLAIN")
        assert box.exec('printf %s "$PLAIN"').output == ""
        with box.stream("box-guest ask Why --text") as process:
            ask = next(hopd.asks.follow())
            assert (ask.box, ask.question, ask.kind) == (box.name, "Why", "text") and hopd.asks.list() == [ask]
            hopd.asks.answer(ask.id, "--json 'isn't' \"it\"")
            assert process.wait().stdout == b"--json 'isn't' \"it\"\n"


def test_delegation_and_its_log(hopd):
    task = "printf 'caf\\351\\n' > made; echo \"it's\"; box-guest ask Go >/dev/null 2>&1; echo --json"
    (box,) = hopd.delegate(task, check="test -s 'made' -a -- = --", labels={"a": "b c"}, timeout=600)
    events = box.log(follow=True)
    assert next(events).data == "it's"
    with pytest.raises(TimeoutError):
        box.wait(timeout=0.1)
    hopd.asks.answer(next(hopd.asks.follow()).id, "yes")
    assert [(it.seq, it.data) for it in events] == [(1, "--json")]
    done = box.wait()
    assert (done.status, done.task, done.labels, done.run["check"]["passed"]) == ("done", task, {"a": "b c"}, True)
    assert [it.seq for it in box.log()] == [0, 1] and [it.seq for it in box.log(start=1)] == [1]
    assert b"+caf\xe9\n" in box.diff()

    (endless,) = hopd.delegate("sleep 600")
    endless.stop_run()
    assert endless.wait().status == "cancelled"
    endless.delete()
    with pytest.raises(NotFoundError):
        endless.diff()


def test_a_session_with_the_real_agent(hopd, api):
    hopd.secrets.set("ANTHROPIC_API_KEY", "sk-ant-made-up")
    script = api.script(say("one"), say("two"), say("three"))
    with hopd.boxes.create(image="claude-code") as box:
        session = box.start_session(f"--don't {script}", model="haiku")
        hopd.sessions.get(session.id).send("'second'")
        box.wait()
        box.continue_run("third")
        events = (json.loads(event.data) for event in session.log(follow=True))
        results = (it["result"] for it in events if it["type"] == "result")
        assert [next(results) for _ in range(3)] == ["one", "two", "three"]
        assert f"--don't {script}" in script.requests[-1].text and "'second'" in script.requests[-1].text
        session.stop()
        assert list(results) == [] and hopd.sessions.list()[0].state != "active"
        with pytest.raises(NotFoundError):
            hopd.sessions.get("nothing")


def test_home_files_tools_and_the_trace(hopd, api, alice):
    hopd.secrets.set("ANTHROPIC_API_KEY", "sk-ant-made-up")
    home = hopd.home.set(tar_of({".claude/CLAUDE.md": "Answer in Dutch."}), workspace="dutch")
    assert hopd.home.list() == [home] and home.files == [".claude/CLAUDE.md"]
    script = api.script(say("hallo"))
    (box,) = hopd.delegate(str(script), agent=True, workspace="dutch", tools=["Read", "Bash(git *)"], trust_repo=True)
    with box:
        traced = "".join(event.data for event in box.trace(follow=True))
        assert "Answer in Dutch." in traced and "hallo" in traced and script.requests[0].tools == ["Bash", "Read"]
    hopd.home.delete(workspace="dutch")
    assert hopd.home.list() == [] and hopd.version() == alice.json("version")["version"]


def test_the_examples(hopd, daemon, alice):
    def example(name, *words):
        done = run(sys.executable, CHECKOUT / "docs/examples" / name, *words, env=environment(daemon, alice))
        assert done.err == ""
        return done.ok()

    assert example("quick_start.py") == "exit code: 0\nsquares: 1 4 9 16 25\n"
    *packed, plain = example("parallel_forks.py").splitlines()
    assert plain == "cat: 588895 bytes" and sorted(line.split(":")[0] for line in packed) == ["gzip", "zstd"]
    assert hopd.boxes.list() == []
    assert [example("sleeping_workspace.py", "mine") for _ in range(2)] == ["created: run 1\n", "woken: run 2\n"]
    assert [box.info.state for box in hopd.boxes.list()] == ["suspended"]


def test_a_night_is_planned_and_read(hopd):
    file, night = '[[task]]\nkey = "planned"\ntask = "echo $MODE"\nlabel = "night=1"\nenv.MODE = "fast"', {"night": "1"}
    assert [hopd.apply(file)[0].created for _ in range(2)] == [True, False]
    assert hopd.schedules.set("nightly", file, every=30 * 86400).tasks == 1 == len(hopd.schedules.list())
    hopd.schedules.run("nightly")
    hopd.schedules.delete("nightly")
    hopd.delegate(["cat tool", "false"], setup="echo 'two words' > tool", parallel=1, stall=60, labels=night)
    assert [it.result or it.status for it in hopd.boxes.wait(labels=night)] == ["fast", "fast", "two words", "failed"]
    assert len(hopd.digest(since=600, labels=night)["ready"]) == 3
    (slow,) = hopd.delegate("sleep 600", labels=night)
    assert hopd.boxes.stop_runs(labels=night) == [slow.name] and len(hopd.boxes.delete(labels=night)) == 5


def test_a_project_is_prepared_and_used(hopd):
    printed = []
    assert hopd.projects.set("app", 'setup = "echo prepared | tee ~/note"').prepared is None
    assert hopd.projects.refresh("app", on_output=printed.append).prepared and b"prepared" in b"".join(printed)
    (box,) = hopd.delegate("cat note", project="app")
    assert box.wait().result == "prepared"
    assert [project.options for project in hopd.projects.list()] == [hopd.projects.get("app").options]
    hopd.projects.delete("app")
    assert hopd.projects.list() == []
