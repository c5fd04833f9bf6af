"""E2B's Python SDK, sync and async. tests/system/test_e2b.py runs these, in a namespace with no way out."""

import hashlib
import inspect
import io
import json
import os
import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import e2b
import httpx2
import pytest
from anyio.from_thread import start_blocking_portal
from e2b import FileType, PtySize, SandboxQuery, SandboxState

from tests.support.daemon import run
from tests.support.waiting import eventually
from tests.support.web import fetch

# Without its URL the SDK would dial E2B's own hosts.
assert os.environ["E2B_API_URL"].startswith("http://localhost:")
KEEPS_MEMORY = os.environ["DRIVER"] == "vm"
_PARTS = ("Sandbox", "Filesystem", "Commands", "Pty", "Handle", "Paginator", "StreamReader")


def ssh(login, command):
    return run(*shlex.split(os.environ["SSH"]), f"{login}@hopd", command)


class Blocking:
    """An object of the async SDK, used as one of the sync SDK is."""

    def __init__(self, inner, portal):
        self._inner, self._portal = inner, portal

    def _wrapped(self, value):
        if isinstance(value, list):
            return [self._wrapped(it) for it in value]
        return Blocking(value, self._portal) if type(value).__name__.endswith(_PARTS) else value

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            result = found(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        if not callable(found := getattr(self._inner, name)):
            return self._wrapped(found)
        return lambda *args, **kwargs: self._wrapped(self._portal.call(lambda: call(*args, **kwargs)))

    def __iter__(self):
        async def collect():
            return [it async for it in self._inner]

        return iter(self._portal.call(collect))


@pytest.fixture(scope="module", params=["sync", "async"])
def sdk(request):
    with start_blocking_portal() as portal:
        yield e2b.Sandbox if request.param == "sync" else Blocking(e2b.AsyncSandbox, portal)


@pytest.fixture(scope="module")
def box(sdk):
    """Shared by the cases that leave it running."""
    yield (it := sdk.create(timeout=3600, envs={"SHARED": "by all", "ANTHROPIC_API_KEY": "the programs own"}))
    assert it.kill()


@pytest.fixture
def create(sdk):
    made = []
    yield lambda *args, **options: made.append(sdk.create(*args, **options)) or made[-1]
    for it in made:
        it.kill()


@pytest.fixture
def folder(box):
    name = uuid4().hex
    assert box.files.make_dir(name)
    return name


def out(box, command, **options):
    return box.commands.run(command, **options).stdout.strip()


def test_programs_find_their_user_home_python_and_variables(box):
    assert out(box, "whoami; id -gn; echo $HOME; pwd -P; sudo whoami").split() == [
        *("user", "user", "/home/user", "/home/user", "root")
    ]
    assert out(box, "python -c 'import os; print(os.getcwd())'") == "/home/user"
    assert out(box, "echo $SHARED, $OWN, $ANTHROPIC_API_KEY, ${ANTHROPIC_BASE_URL-none}", envs={"OWN": "é"}) == (
        "by all, é, the programs own, none"
    )
    assert out(box, "whoami; pwd", user="root") == "root\n/root" and out(box, "pwd", cwd="/wrk") == "/wrk"


def test_a_sandbox_is_an_ordinary_box(create):
    it = create(metadata={"team": "red", "a note": "ü & =%20"}, envs={"MODE": "test"})
    it.files.write("file", "from e2b")
    assert ssh(it.sandbox_id, "cat file; echo , $MODE").ok() == "from e2b, test\n"
    (listed,) = json.loads(ssh("cli", "ps --json --label team=red").ok())
    assert (listed["name"], listed["state"], listed["size"]) == (it.sandbox_id, "running", "small")
    ssh("cli", f"restart {it.sandbox_id}").ok()
    assert out(it, "cat /home/user/file; echo , $MODE") == "from e2b, test"


def test_output_and_exit(box):
    heard = []
    done = box.commands.run("echo out; echo err >&2; printf '\\xe2'", on_stdout=heard.append, on_stderr=heard.append)
    assert (done.stdout, done.stderr, done.exit_code) == ("out\n\ufffd", "err\n", 0) and "err\n" in heard
    assert len(out(box, "seq 300000; seq 300000 >&2")) == 1988894
    with pytest.raises(e2b.CommandExitException) as failure:
        box.commands.run("echo why >&2; exit 7")
    assert (failure.value.exit_code, failure.value.stderr, failure.value.error) == (7, "why\n", "exit status 7")


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"cwd": "/missing"}, e2b.InvalidArgumentException),
        ({"user": "nobody-here"}, e2b.AuthenticationException),
        ({"shell": ["/no/shell"]}, e2b.InvalidArgumentException),
        ({"envs": {"A": "\0"}}, e2b.InvalidArgumentException),
    ],
)
def test_a_command_that_cannot_start(box, options, error):
    with pytest.raises(error):
        box.commands.run("true", **options)


def test_a_timeout_kills_the_command_and_all_that_it_started(box):
    with pytest.raises(e2b.TimeoutException):
        box.commands.run("sleep 4242; true", timeout=1)
    eventually(lambda: not out(box, "pgrep -fx 'sleep 4242' || true"), "it end")


def test_a_process_outlives_its_request_and_is_listed_rejoined_and_fed(sdk, box):
    (first := box.commands.run("tac", background=True, stdin=True, envs={"A": "1"}, cwd="/tmp")).disconnect()
    again = sdk.connect(box.sandbox_id)
    (listed,) = (it for it in again.commands.list() if it.pid == first.pid)
    assert (listed.args[-1], listed.envs, listed.cwd) == ("tac", {"A": "1"}, "/tmp")
    rejoined = again.commands.connect(first.pid)
    again.commands.send_stdin(first.pid, "one\n")
    pieces = ["two\n", b"x" * 300_000 + b"\n"]
    if isinstance(box, Blocking):
        feeder = again.commands.stream_input(first.pid)
        for piece in pieces:
            feeder.send(piece)
        feeder.close()
    else:
        again.commands.stream_input(first.pid, pieces)
    again.commands.close_stdin(first.pid)
    assert rejoined.wait().stdout == "x" * 300_000 + "\ntwo\none\n"
    with pytest.raises(e2b.NotFoundException):
        again.commands.connect(first.pid)


def test_a_command_has_no_input_unless_asked_and_can_be_killed(box):
    assert out(box, "cat; echo end") == "end"
    handle = box.commands.run("sleep 600", background=True)
    with pytest.raises(e2b.SandboxException, match="stdin=True"):
        box.commands.send_stdin(handle.pid, "hi")
    assert box.commands.kill(handle.pid)
    with pytest.raises(e2b.CommandExitException) as failure:
        handle.wait()
    assert failure.value.exit_code == -1 and not box.commands.kill(handle.pid)


def test_a_terminal_is_resized_and_rejoined(box):
    shown = []
    on_data = {"on_data": shown.append} if isinstance(box, Blocking) else {}
    (first := box.pty.create(PtySize(rows=24, cols=80), envs={"WORD": "hi"}, **on_data)).disconnect()
    rejoined = box.pty.connect(first.pid, **on_data)
    # At each prompt, readline writes back the size that it has just read, which can undo a resize.
    mark = f"/tmp/{uuid4().hex}"
    box.pty.send_stdin(first.pid, f"touch {mark}; read -r; stty size; echo $WORD-$TERM; exit\n".encode())
    eventually(lambda: box.files.exists(mark), "the shell leave its prompt")
    box.pty.resize(first.pid, PtySize(rows=50, cols=132))
    box.pty.send_stdin(first.pid, b"\n")
    assert rejoined.wait(**{} if on_data else {"on_pty": shown.append}).exit_code == 0
    assert b"50 132" in b"".join(shown) and b"hi-xterm-256color" in b"".join(shown)
    assert box.pty.kill(box.pty.create(PtySize(rows=1, cols=1), **on_data).pid)


@pytest.mark.parametrize("way", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
@pytest.mark.parametrize("content", [b"", b"text\r\n--", bytes(range(256)) * 12_000], ids=len)
def test_a_file_comes_back_as_it_was_written(box, folder, way, content):
    written = box.files.write(path := f'{folder}/new/a "b" ü;%41.bin', content, **way)
    assert (written.path, written.type) == (f"/home/user/{path}", FileType.FILE)
    assert box.files.read(path, format="bytes") == content == b"".join(box.files.read(path, format="stream"))
    assert out(box, f"cat {folder}/new/* | sha256sum")[:64] == hashlib.sha256(content).hexdigest()


def test_many_files_at_once_and_from_a_stream(box, folder):
    names = [f"{folder}/{it}" for it in ("a", 'sub/"ü"', "sub/deep/back\\slash")]
    written = box.files.write_files([{"path": it, "data": it} for it in names], metadata={"by": "test"})
    assert [it.path for it in written] == [f"/home/user/{it}" for it in names] and list(
        map(box.files.read, names)
    ) == names
    box.files.write(names[0], io.BytesIO(b"streamed"))
    assert box.files.read(f"~/{names[0]}") == "streamed" and box.files.get_info(names[0]).metadata is None
    assert box.files.get_info(names[1]).metadata == {"by": "test"}
    listed = [it.path.partition(f"{folder}/")[2] for it in box.files.list(folder, depth=2)]
    assert listed == ["a", "sub", 'sub/"ü"', "sub/deep"] and len(box.files.list(folder)) == 2


def test_files_are_the_users_wherever_they_are_written(box, folder):
    for place in ("/srv", "/wrk"):
        box.files.write(path := f"{place}/{folder}/file", "1")
        assert out(box, f"echo 2 >> {path}; touch {place}/{folder}/other; cat {path}") == "12"
    box.files.write(f"/srv/{folder}/roots", "1", user="root")
    assert box.files.get_info(f"/srv/{folder}/roots").owner == "root"
    assert box.files.read("/proc/self/comm").strip()


def test_info_rename_and_remove(box, folder):
    box.files.write(f"{folder}/file", "four")
    out(box, "ln -s file link; touch $'\\xff'; mkfifo pipe", cwd=folder)
    info, link = (box.files.get_info(f"{folder}/{it}") for it in ("file", "link"))
    assert (info.size, info.mode, info.permissions, info.owner, info.group) == (4, 0o644, "-rw-r--r--", "user", "user")
    assert abs(info.modified_time - datetime.now(UTC)) < timedelta(hours=1) and len(box.files.list(folder)) == 4
    assert (link.type, link.symlink_target) == (FileType.SYMLINK, info.path)
    assert box.files.rename(f"{folder}/file", f"/tmp/{folder}/moved").owner == "user"
    assert box.files.rename(f"/tmp/{folder}/moved", f"/tmp/{folder}/again").name == "again"
    for path in (folder, f"{folder}/pipe"):
        with pytest.raises(e2b.InvalidArgumentException):
            box.files.read(path)
    with pytest.raises(e2b.InvalidArgumentException):
        box.files.write(folder, "x" * 3_000_000)
    assert not box.files.make_dir(folder) and not box.files.exists(f"/tmp/{folder}/again/below")
    box.files.remove(folder)
    box.files.remove(folder)
    assert not box.files.exists(folder)


@pytest.mark.parametrize("method", ["read", "get_info", "list", "rename", "watch_dir"])
def test_a_missing_file(box, method):
    more = ["other"] if method == "rename" else [print] if method == "watch_dir" and isinstance(box, Blocking) else []
    with pytest.raises(e2b.FileNotFoundException):
        getattr(box.files, method)("missing", *more)


def test_a_full_disk(box):
    out(box, "mkdir -p /tmp/small; mount -t tmpfs -o size=64k none /tmp/small", user="root")
    with pytest.raises(e2b.NotEnoughSpaceException):
        box.files.write("/tmp/small/file", bytes(3_000_000))


def test_watching(box, folder):
    events, is_async = [], isinstance(box, Blocking)
    handle = box.files.watch_dir(folder, *[events.append] * is_async, recursive=True, include_entry=True)
    box.files.write(f"{folder}/sub/file", "text")
    eventually(lambda: events.extend([] if is_async else handle.get_new_events()) or len(events) > 2, "the write")
    out(box, "chmod +x sub/file; mv sub/file other; rm other", cwd=folder)

    def seen():
        events.extend([] if is_async else handle.get_new_events())
        return {(it.type.value, it.name) for it in events}

    eventually(lambda: ("remove", "other") in seen(), "the removal")
    assert {("create", "sub"), *((it, "sub/file") for it in ("create", "write", "chmod", "rename"))} <= seen()
    assert events[0].entry.type is FileType.DIR
    handle.stop()


def test_signed_urls(box, create, folder):
    def get(url):
        return httpx2.get(url, trust_env=False)

    create().files.write(path := f"{folder}/a b&c", "another sandbox's")
    files = [("file", (name, b"<script>")) for name in ("elsewhere", "/tmp/elsewhere")]
    assert httpx2.post(box.upload_url(path, use_signature_expiration=600), files=files, trust_env=False).is_success
    reply = get(url := box.download_url(path, "user"))
    assert (reply.text, reply.headers["content-type"]) == ("<script>", "application/octet-stream")
    assert not box.files.exists("/tmp/elsewhere")
    refused = [url.replace("a%20b", "other"), url.replace("=user", "=root"), box.upload_url(path), url.split("&sig")[0]]
    assert [get(it).status_code for it in refused] == [401] * 4
    assert httpx2.post(url, content=b"defaced", trust_env=False).status_code == 401
    expired = get(box.download_url(path, use_signature_expiration=-5))
    assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_ports_are_for_their_owner(box):
    server = box.commands.run("python -m http.server 8000", background=True, timeout=0)
    url, key = f"http://{box.get_host(8000)}/", {"E2B-Traffic-Access-Token": box.traffic_access_token}
    eventually(lambda: fetch(url, headers=key).status_code == 200, "the server")
    wrong = [{}, {"E2B-Traffic-Access-Token": box._envd_access_token}]
    assert [fetch(url, headers=it).status_code for it in wrong] == [401, 401]
    assert fetch(f"http://{box.get_host(7411)}/", headers=key).status_code == 409
    server.kill()


def test_info_and_metrics(box):
    info = box.get_info()
    assert (info.template_id, info.state, info.cpu_count, info.memory_mb) == ("base", SandboxState.RUNNING, 1, 1024)
    latest = box.get_metrics(start=info.started_at)[-1]
    assert 0 < latest.mem_used < latest.mem_total == 1 << 30 and 0 < latest.disk_used < latest.disk_total
    assert box.get_metrics(end=info.started_at - timedelta(hours=1)) == []


def test_listing_with_filters_and_pages(sdk, create):
    def ids(**query):
        pages, found = sdk.list(SandboxQuery(metadata=tag, **query), limit=2), []
        while pages.has_next:
            found.append([it.sandbox_id for it in pages.next_items()])
        return found

    tag = {"a key": f"ü&=%20+{uuid4()}"}
    first, second, third = (create(metadata=tag).sandbox_id for _ in range(3))
    assert sdk.pause(second) and ids() == [[third, second], [first]]
    assert ids(state=[SandboxState.PAUSED]) == [[second]] and ids(template="other") == [[]]
    assert ids(started_after=sdk.get_info(first).started_at + timedelta(milliseconds=2)) == [[third, second]]


def test_the_timeout_kills_and_a_connect_only_lengthens_it(sdk, create):
    it = create(timeout=1000)
    end = it.get_info().end_at
    assert sdk.connect(it.sandbox_id, timeout=10).get_info().end_at == end
    assert sdk.connect(it.sandbox_id, timeout=2000).get_info().end_at > end + timedelta(seconds=900)
    handle = it.commands.run("sleep 600", background=True, timeout=0)
    it.set_timeout(1)
    with pytest.raises(e2b.TimeoutException, match="killed or reached its end of life"):
        handle.wait()
    eventually(lambda: it.sandbox_id not in ssh("cli", "ps").ok(), "it go")
    assert not it.is_running() and not it.kill()
    for call in (it.get_info, it.connect, it.pause, it.fork, lambda: it.set_timeout(5)):
        with pytest.raises(e2b.SandboxNotFoundException):
            call()
    for call in (lambda: it.commands.run("true"), lambda: it.files.read("file"), lambda: it.files.list(".")):
        with pytest.raises(e2b.SandboxNotRunningException):
            call()


def test_pause_and_resume(sdk, create):
    it = create()
    it.files.write("file", "kept")
    (sleeper := it.commands.run("sleep 600", background=True, timeout=0)).disconnect()
    assert it.pause() and not it.pause() and not it.is_running() and it.get_info().state is SandboxState.PAUSED
    with pytest.raises(e2b.SandboxNotRunningException):
        it.commands.run("true")
    again = sdk.connect(it.sandbox_id)
    assert (
        again.files.read("file") == "kept" and [it.pid for it in again.commands.list()] == [sleeper.pid] * KEEPS_MEMORY
    )
    assert it.pause(mode="filesystem") and it.connect().commands.list() == [] and it.files.read("file") == "kept"


def test_a_sandbox_pauses_at_its_timeout_and_resumes_by_itself(create):
    it = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    it.set_timeout(0)
    eventually(lambda: it.get_info().state is SandboxState.PAUSED, "it pause")
    assert out(it, "echo up") == "up" and it.get_info().lifecycle["on_timeout"] == "pause"


def test_forks_and_snapshots(sdk, create):
    source = create(envs={"FROM": "source"})
    source.files.write("file", "one")
    copies = source.fork(count=2, timeout=100)
    assert [out(it, "cat file; echo , $FROM") for it in copies] == ["one, source"] * 2 and all(
        it.kill() for it in copies
    )
    first = source.create_snapshot(name=(name := uuid4().hex))
    source.files.write("file", "two")
    assert source.create_snapshot(name=name) == first and source.list_snapshots().next_items() == [first]
    assert (
        out(create(first.snapshot_id, envs={"MORE": "x"}), "cat /home/user/file; echo , $FROM $MORE") == "two, source x"
    )
    assert sdk.delete_snapshot(first.snapshot_id) and not sdk.delete_snapshot(first.snapshot_id)


def test_network_rules(create):
    def reached(it):
        return out(
            it, "for host in site other; do curl -sfo /dev/null http://$host.test/ && echo $host; done; true"
        ).split()

    it = create(network={"deny_out": [e2b.ALL_TRAFFIC], "allow_out": ["site.test"]})
    assert reached(it) == ["site"] and it.get_info().network["allow_out"] == ["site.test"]
    it.update_network({})
    assert reached(it) == ["site", "other"] and reached(create(allow_internet_access=False)) == []


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"template": "missing"}, "404.*image build"),
        ({"volume_mounts": {"/data": "volume"}}, "/wrk"),
        ({"network": {"deny_out": ["1.2.3.4"]}}, "allow hosts"),
        ({"network": {"allow_public_traffic": True}}, "traffic access token"),
        ({"network": {"rules": {"a.test": [{"transform": {"headers": {"A": "b"}}}]}}}, "secret set --host"),
        ({"memory_mb": 100_000}, "at most"),
    ],
)
def test_what_is_not_supported_names_hopds_own_way(sdk, options, words):
    with pytest.raises(e2b.SandboxException, match=words):
        sdk.create(**options)


def test_template_builds_volumes_and_a_bad_key():
    assert e2b.Template.exists("base") and not e2b.Template.exists("missing")
    with pytest.raises(e2b.BuildException, match="image build"):
        e2b.Template.build(e2b.Template().from_base_image(), "mine")
    with pytest.raises(e2b.VolumeException, match="/wrk"):
        e2b.Volume.create("data")
    with pytest.raises(e2b.AuthenticationException, match="cli@HOST e2b"):
        e2b.Sandbox.create(api_key="e2b_" + "0" * 40)


def test_a_key_makes_one_sandbox_however_often_it_is_sent():
    key = f"job-{time.time_ns()}"
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: e2b.Sandbox.create(idempotency_key=key), range(3)))
    assert len({it.sandbox_id for it in made}) == 1 and made[0].kill()


def test_revoking_a_key_ends_its_calls_and_its_urls():
    made = ssh("cli", "e2b --json --label job=1")
    before = {it["name"] for it in json.loads(ssh("cli", "token ls --json").ok()) if it["labels"]}
    it = e2b.Sandbox.create(api_key=json.loads(made.ok())["E2B_API_KEY"])
    handle, url = it.commands.run("sleep 600", background=True, timeout=0), it.download_url("/etc/passwd")
    ssh("cli", f"token rm {before.pop()}").ok()
    for call in (handle.wait, lambda: it.commands.run("true"), it.get_info):
        with pytest.raises(e2b.AuthenticationException):
            call()
    assert httpx2.get(url, trust_env=False).status_code == 401 and e2b.Sandbox.kill(it.sandbox_id)
