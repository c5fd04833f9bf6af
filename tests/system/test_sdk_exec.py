"""Commands and files through the SDK."""

import asyncio
import io
import os
import stat
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from hopd.client import AsyncHopd, Hopd, NotFoundError, SandboxUnavailableError
from tests.support.daemon import running
from tests.support.sdk import address, environment
from tests.support.waiting import eventually

AWKWARD = '-it\'s "a" $HOME `id` \\ \n;*é☃ '
BYTES = bytes(range(256)) * 20_000


@pytest.fixture(scope="module")
def hopd(daemon, alice):
    with Hopd(**address(daemon, alice)) as client:
        yield client


@pytest.fixture(scope="module")
def box(hopd):
    return hopd.boxes.create("shared")


def await_end_of(box, command):
    eventually(lambda: box.exec(["pgrep", "-fx", command]).exit_code == 1, f"{command} end")


def test_output_and_exit_codes_are_the_commands_own(box):
    result = box.exec("whoami; pwd; echo 'hopd: no box' >&2; exit 3")
    assert (result.exit_code, result.stdout, result.stderr) == (3, b"dev\n/home/dev\n", b"hopd: no box\n")
    assert result.output == "dev\n/home/dev\nhopd: no box\n"
    for command, code in {"exit 124": 124, "exit 125": 125, "kill -TERM $$": 143, "-x": 127, "": 0, "cat": 0}.items():
        result = box.exec(command)
        assert (result.exit_code, result.timed_out) == (code, False), command
    assert box.exec(["no-such-program"]).exit_code == 127


def test_arguments_folders_and_variables_stay_text(box):
    assert box.exec(["mkdir", "--", AWKWARD]).exit_code == 0
    assert box.exec(["printf", "%s|", AWKWARD, ""]).output == f"{AWKWARD}||"
    result = box.exec('printf %s "$PWD|$TEXT"', cwd=AWKWARD, env={"TEXT": AWKWARD})
    assert result.output == f"/home/dev/{AWKWARD}|{AWKWARD}"
    assert box.exec("pwd", cwd="~").output == "/home/dev\n"
    missing = box.exec("echo ran", cwd="/nowhere")
    assert (missing.exit_code, missing.stdout) == (125, b"") and "/nowhere" in missing.output
    assert box.exec("wc -c <<< " + "x" * 120_000).output == "120001\n"


@pytest.mark.parametrize(
    "wrong",
    [
        {"timeout": -1},
        {"timeout": float("nan")},
        {"max_output": -1},
        {"env": {"A=B": "c"}},
        {"env": {"A": "\0"}},
        {"command": []},
        {"command": "x" * 200_000},
    ],
)
def test_a_bad_argument_is_a_value_error_with_a_hint(box, wrong):
    with pytest.raises(ValueError, match=" — "):
        box.exec(**{"command": "true"} | wrong)


def test_stdin_is_binary_safe_from_any_source(box):
    for source in (BYTES, io.BytesIO(BYTES), iter([BYTES[:7], b"", BYTES[7:]])):
        assert box.exec("cat", stdin=source).stdout == BYTES
    assert box.exec("head -c 3", stdin=iter(lambda: b"y" * 4096, None)).stdout == b"yyy"
    assert box.exec("cat", stdin="é").output == "é"


def test_output_is_bounded(box):
    result = box.exec("head -c 5000000 /dev/zero; exit 7", max_output=10)
    assert (result.stdout, result.truncated, result.exit_code) == (bytes(10), True, 7)
    assert not box.exec("printf 0123456789", max_output=10).truncated


@pytest.mark.parametrize("rest", ["trap '' TERM; sleep 701", "exit 0"])
def test_a_timeout_kills_the_group_and_keeps_the_output(box, rest):
    result = box.exec(f"echo so far; sleep 701 & sudo sleep 701 & {rest}", timeout=1.5)
    assert (result.exit_code, result.timed_out, result.output) == (124, True, "so far\n")
    await_end_of(box, "sleep 701")


def test_a_timeout_ends_the_call_though_a_process_has_left_the_group(box):
    assert box.exec("setsid sleep 702 & sleep 702", timeout=0.5).exit_code == 124
    box.exec("pkill -fx 'sleep 702'")


def test_a_timeout_of_zero_waits(box):
    assert box.exec("sleep 0.2; echo done", timeout=0).output == "done\n"


def test_a_stream_gives_output_early_and_takes_signals(box):
    with box.stream("trap 'echo caught; exit 9' INT; echo ready >&2; while :; do sleep 0.1; done") as process:
        first = next(iter(process))
        assert (first.stream, first.data, process.exit_code) == ("stderr", b"ready\n", None)
        with pytest.raises(TypeError):
            process.wait(30)
        process.signal("INT")
        assert process.wait().output == "caught\n" and process.exit_code == 9


def test_leaving_a_stream_kills_its_command(box):
    with box.stream("sleep 703 & yes") as process:
        assert next(iter(process)).data.startswith(b"y\n")
    await_end_of(box, "sleep 703")


def test_a_redirected_server_outlives_its_command(box):
    pid = box.exec("mkfifo requests; cat requests > log 2>&1 & echo $!").output.strip()
    served = box.exec(f"echo served > requests; tail -s 0.05 --pid {pid} -f /dev/null; cat log", timeout=30)
    assert served.output == "served\n"


def test_a_slow_reader_gets_all_of_a_command_that_ended_before_the_connection_did(daemon, alice, box):
    with Hopd(**address(daemon, alice)) as hopd, hopd.boxes.get(box.id).stream("head -c 1500000 /dev/zero") as process:
        eventually(lambda: process._inner._channel.exit_message, "the command end")
        hopd._inner._control.connection.loop.call_soon_threadsafe(hopd._inner._control.connection._ssh.abort)
        eventually(hopd._inner._control.connection._ssh.is_closed, "the connection end")
        assert len(process.wait().stdout) == 1_500_000


def test_a_pipe_is_sent_as_it_comes_and_does_not_hold_up_the_exit(daemon, alice, box):
    program = "import sys; from hopd.client import Hopd; sys.stdin.buffer.read(1)\n"
    program += "with Hopd() as hopd: print(hopd.boxes.get('shared').exec('head -n1', stdin=sys.stdin.buffer).stdout)"
    with running(sys.executable, "-c", program, env=environment(daemon, alice)) as process:
        os.write(process.stdin.fileno(), b"-line\n")
        eventually(lambda: process.poll() is not None, "it exit")
        assert (process.returncode, process.stdout.read()) == (0, b"b'line\\n'\n")


def test_an_upload_replaces_the_links_below_its_root(box, tmp_path):
    box.exec("mkdir -p aside real; echo old > aside/file; ln -s real root; ln -s ../aside/file ../aside real")
    (tmp_path / "aside").mkdir()
    for name in ("file", "aside/file"):
        (tmp_path / name).write_text("new\n")
    box.files.upload(tmp_path, "root")
    assert box.exec("cat aside/file real/file real/aside/file; find real -type l").output == "old\nnew\nnew\n"


def test_threads_share_a_client(box):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: int(box.exec(f"echo {n}").stdout), range(24))) == list(range(24))


@pytest.mark.anyio
async def test_calls_beyond_the_channel_limit_wait_and_cancelled_ones_die(daemon, alice, box):
    async with AsyncHopd(**address(daemon, alice)) as hopd:
        same = await hopd.boxes.get(box.id)
        for turns in range(40):  # Each is cancelled at another step.
            doomed = asyncio.create_task(same.exec("sleep 704"))
            for _ in range(turns):
                await asyncio.sleep(0)
            doomed.cancel()
        results = await asyncio.gather(*(same.exec(f"echo {n}") for n in range(300)))
        assert [int(it.stdout) for it in results] == list(range(300))
        await_end_of(box, "sleep 704")


def test_a_command_wakes_its_box_and_never_makes_one(hopd):
    box = hopd.boxes.create()
    with box.stream("echo in; sleep 600") as process:
        next(iter(process))
        box.suspend()
        with pytest.raises(SandboxUnavailableError, match="suspended") as caught:
            process.wait()
    assert (caught.value.code, caught.value.http_status, box.info.state) == ("sandbox_unavailable", 409, "suspended")
    assert box.exec("hostname").output == f"{box.name}\n"
    box.delete()
    with pytest.raises(NotFoundError):
        box.exec("true")
    assert box.name not in [it.name for it in hopd.boxes.list()]


def test_files_are_binary_safe_and_get_their_folders(box):
    path = f"{AWKWARD}x/deep/{AWKWARD}"
    box.files.write(path, io.BytesIO(BYTES))
    assert box.files.read(f"~/{path}") == BYTES
    assert box.exec(["stat", "-c", "%U %a", "--", path]).output == "dev 644\n"
    assert max(map(len, box.files.stream(path))) < len(BYTES)
    box.files.write("/wrk/copy", box.files.stream(path))
    assert box.files.read("/wrk/copy") == BYTES
    box.files.write("empty", b"")
    assert box.files.read("empty") == b""


def test_a_file_is_replaced_by_rename_and_keeps_its_mode(box):
    box.files.write("tool/run", "old", mode=0o750)
    box.exec("ln tool/run before; ln -s tool/run alias")
    box.files.write("alias", "new")
    assert box.exec("stat -c %a tool/run; cat before tool/run; ls -A tool; readlink alias").output.split() == [
        *("750", "oldnewrun", "tool/run")
    ]


def test_a_write_that_is_cut_short_leaves_the_old_file(box):
    box.files.write("safe/file", "old")

    def failing():
        yield BYTES
        eventually(lambda: ".hopd-" in box.exec("ls -A safe").output, "the draft")
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        box.files.write("safe/file", failing())
    eventually(lambda: box.exec("ls -A safe").output == "file\n", "the draft go")
    assert box.files.read("safe/file") == b"old"


def test_file_failures_are_the_usual_os_errors(box):
    box.exec("mkfifo pipe; echo x > frozen; chmod 444 frozen")
    reads = {"nothing": FileNotFoundError, "/etc": IsADirectoryError, "/etc/shadow": PermissionError, "pipe": OSError}
    for path, error in reads.items():
        with pytest.raises(error) as caught:
            box.files.read(path)
        assert caught.value.filename == path
    writes = {"/etc/new": PermissionError, "frozen": PermissionError, "frozen/x": NotADirectoryError, "": ValueError}
    for path, error in (writes | {"/tmp": IsADirectoryError, "new/": IsADirectoryError, "a\0": ValueError}).items():
        with pytest.raises(error):
            box.files.write(path, BYTES)
    with pytest.raises(TypeError, match="binary mode"):
        box.files.write("text", io.StringIO("text"))


def test_a_folder_is_uploaded_with_its_modes_and_links(box, tmp_path):
    (tmp_path / "scripts/empty").mkdir(parents=True)
    (tmp_path / "scripts/run").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "scripts/run").chmod(stat.S_IRUSR | stat.S_IXUSR)
    (tmp_path / AWKWARD).write_bytes(BYTES)
    (tmp_path / "outside").symlink_to("/etc/hostname")
    for _ in range(2):
        box.files.upload(tmp_path, "skills/one")
    result = box.exec("scripts/run; ls scripts; readlink outside", cwd="skills/one")
    assert result.output.split() == ["ran", "empty", "run", "/etc/hostname"]
    assert box.files.read(f"skills/one/{AWKWARD}") == BYTES
    box.files.upload(tmp_path / "scripts/run", "single")
    assert box.exec("./single").output == "ran\n"
    with pytest.raises(FileNotFoundError):
        box.files.upload(tmp_path / "missing", "skills/two")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe"):
        box.files.upload(tmp_path, "skills/two")
