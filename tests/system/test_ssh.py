"""A box as an SSH host, with the real clients, on both drivers."""

import fcntl
import os
import pty
import signal
import socket
import struct
import termios
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import paramiko
import psutil
import pytest

from tests.support.daemon import finished, run, running
from tests.support.drivers import BOTH_DRIVERS
from tests.support.waiting import PATIENCE, eventually

# Serves one connection: waits for its end, and sends it back reversed.
MIRROR = """python3 -uc '
import socket, sys
server = socket.create_server(eval(sys.argv[1]), family=socket.AF_UNIX if "/" in sys.argv[1] else socket.AF_INET)
print("listening")
with server.accept()[0] as peer: peer.sendall(peer.makefile("rb").read()[::-1])
' """
READ_SOCKET = """python3 -c '
import socket, sys
peer = socket.socket(socket.AF_UNIX)
peer.connect(sys.argv[1])
print(peer.makefile().read(), end="")
' """
DATA = os.urandom(2 << 20)


@pytest.fixture(scope="module", params=BOTH_DRIVERS)
def driver(request):
    return request.param


@pytest.fixture(scope="module")
def me(alice):
    alice.ssh("host", "true").ok()
    return alice


def connect_when_ready(path):
    def attempt():
        peer = socket.socket(socket.AF_UNIX)
        return peer if peer.connect_ex(str(path)) == 0 else peer.close()

    peer = eventually(attempt, f"{path} listen")
    peer.settimeout(PATIENCE)
    return peer


def exchange(peer, data):
    with peer, peer.makefile("rb") as replies:
        peer.sendall(data)
        peer.shutdown(socket.SHUT_WR)
        return replies.read()


@contextmanager
def host_server(reply):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)

        def serve():
            with server.accept()[0] as peer:
                peer.sendall(reply)

        threading.Thread(target=serve, daemon=True).start()
        yield server.getsockname()[1]


@pytest.mark.parametrize("target", ["localhost:8123", "/tmp/mirror.sock"])
def test_a_local_forward_ends_in_the_box(me, tmp_path, target):
    address = f"'\"{target}\"'" if "/" in target else "'(\"127.0.0.1\", 8123)'"
    with me.start("host", MIRROR + address, options=["-L", f"{tmp_path}/near:{target}"]) as client:
        assert client.stdout.readline() == b"listening\n"
        assert exchange(connect_when_ready(tmp_path / "near"), DATA) == DATA[::-1]


def test_a_forward_does_not_reach_the_daemons_host(me, daemon):
    result = me.ssh("host", options=["-W", f"127.0.0.1:{daemon.port}", "-o", "LogLevel=INFO"])
    assert result.status == 255 and result.out == "" and "Connection refused" in result.err
    assert me.ssh("cli", options=["-W", f"127.0.0.1:{daemon.port}"]).status == 255


def test_a_remote_forward_starts_in_the_box(me, daemon):
    with host_server(b"by port") as first, host_server(b"by path") as second:
        # The daemon's own port is taken on the host, and free in the box.
        options = ["-R", f"{daemon.port}:127.0.0.1:{first}", "-R", f"/tmp/far.sock:127.0.0.1:{second}"]
        command = f"cat </dev/tcp/127.0.0.1/{daemon.port}; echo; {READ_SOCKET} /tmp/far.sock"
        assert me.ssh("host", command, options=options).out == "by port\nby path"
    eventually(lambda: me.ssh("host", f"ss -Hltn sport = {daemon.port}; ls /tmp/far.sock").out == "", "both close")


def test_a_command_starts_only_once_its_remote_forwards_listen(me):
    options = [word for number in range(50) for word in ("-R", f"/tmp/early-{number}.sock:127.0.0.1:1")]
    assert me.ssh("host", "echo /tmp/early-*.sock | wc -w", options=options).ok() == "50\n"


def test_dash_n_can_be_the_first_login_and_rm_ends_it_with_the_reason(me):
    with me.start("quiet:base:small", options=["-N", "-o", "LogLevel=INFO"]) as client:
        me.await_box("quiet", state="running")
        me.cli("rm quiet").ok()
        assert "quiet was removed" in finished(client).err
    assert "did you mean base?" in me.ssh("x:bsae", options=["-N", "-o", "LogLevel=INFO"]).err


def test_an_agent_with_many_keys_logs_in_and_is_forwarded(me, tmp_path):
    env = {"SSH_AUTH_SOCK": str(tmp_path / "agent"), "PATH": os.environ["PATH"]}
    with running("ssh-agent", "-D", "-a", tmp_path / "agent"):
        connect_when_ready(tmp_path / "agent").close()
        for number in range(12):
            run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / f"key{number}").ok()
        run("ssh-add", *tmp_path.glob("key*[0-9]"), me.key, env=env).ok()
        options = ["-A", "-o", "IdentitiesOnly=no", "-o", "IdentityAgent=SSH_AUTH_SOCK"]
        assert me.ssh("host", "ssh-add -l | wc -l", options=options, env=env).ok() == "13\n"
    assert me.ssh("host", "echo ${SSH_AUTH_SOCK-none}").ok() == "none\n"


def test_rekeying_loses_nothing(me):
    assert me.ssh("host", "cat", stdin=DATA, options=["-C", "-o", "RekeyLimit=64K"]).stdout == DATA


def test_only_the_locale_comes_from_the_clients_environment(me):
    options = ["-o", "SetEnv=LANG=en_US.UTF-8 LC_TIME=C LD_PRELOAD=/evil"]
    result = me.ssh("host", "echo $LANG $LC_TIME $LD_PRELOAD; locale charmap", options=options)
    assert (result.out, result.err) == ("en_US.UTF-8 C\nUTF-8\n", "")


def test_a_command_need_not_be_utf8(me):
    assert me.ssh("host", "echo caf\udce9").stdout == b"caf\xe9\n"


def test_a_terminal_has_the_clients_modes_and_follows_its_size(me):
    ours, theirs = pty.openpty()
    with open(ours, "wb", buffering=0), open(theirs) as terminal:
        modes = termios.tcgetattr(terminal)
        modes[0] &= ~termios.IXON
        modes[6][termios.VERASE] = b"\x08"
        termios.tcsetattr(terminal, termios.TCSANOW, modes)
        command = "trap 'stty size; exit' WINCH; echo $TERM $(stty -a); while :; do sleep 0.1; done"
        with me.start("host", command, options=["-t"], stdin=terminal, env={"TERM": "vt220"}) as client:
            settings = client.stdout.readline().decode()
            assert settings.startswith("vt220 ") and "erase = ^H;" in settings and " -ixon " in settings
            fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
            client.send_signal(signal.SIGWINCH)
            assert client.stdout.readline() == b"31 97\r\n"


def test_a_terminal_ends_with_its_command_and_a_command_with_its_terminal(me):
    assert me.ssh("host", "trap '' HUP; sleep 600 & seq 3000", options=["-tt"]).ok().endswith("2999\r\n3000\r\n")
    with me.start("host", "echo in; exec sleep 7010", options=["-tt"]) as client:
        client.stdout.readline()
    eventually(lambda: me.ssh("host", "pgrep -fx 'sleep 7010'").status == 1, "the hang-up")


def test_closing_the_output_ends_the_command(me):
    with me.start("host", "yes") as client:
        assert client.stdout.readline() == b"y\n"
        client.stdout.close()
        assert client.wait(PATIENCE) == 255


def test_a_stalled_reader_or_writer_costs_little_and_delays_nobody(me, daemon):
    before = psutil.Process(daemon.process.pid).memory_info().rss
    with open("/dev/zero") as zeros, me.start("host", "exec cat /dev/zero", stdin=zeros):
        written = "grep -h wchar /proc/$(pgrep -fx 'cat /dev/zero')/io; sleep 0.5"
        eventually(
            lambda: (two := me.ssh("host", f"{written}; {written}").out.split()) and two[1] == two[-1], "a stall"
        )
        assert me.ssh("host", "cat", stdin=DATA).stdout == DATA
        assert psutil.Process(daemon.process.pid).memory_info().rss - before < 32 << 20


def test_one_connection_carries_many_commands(me, tmp_path):
    shared = ["-S", str(tmp_path / "master")]
    with me.start("host", options=["-MN", *shared]):
        eventually((tmp_path / "master").exists, "the master")
        with ThreadPoolExecutor(6) as pool:
            results = pool.map(lambda code: me.ssh("host", f"echo $SSH_CLIENT; exit {code}", options=shared), range(6))
        statuses, clients = zip(*((result.status, result.out) for result in results), strict=True)
    assert statuses == tuple(range(6)) and len(set(clients)) == 1


@pytest.mark.parametrize("copy", [("scp", "-r", "-F{}"), ("scp", "-Or", "-F{}"), ("rsync", "-a", "-essh -F {}")])
def test_files_go_there_and_back(me, tmp_path, copy):
    (tmp_path / "sent").mkdir()
    (tmp_path / "sent/a file").write_bytes(DATA)
    tool, far = [word.format(me.config) for word in copy], me.ssh("host", "mktemp -d").ok().strip()
    run(*tool, tmp_path / "sent", f"host+base@hopd:{far}").ok()
    (tmp_path / "back").mkdir()
    run(*tool, f"host@hopd:{far}/sent", tmp_path / "back").ok()
    assert (tmp_path / "back/sent/a file").read_bytes() == DATA


def test_paramiko(me, daemon):
    with paramiko.SSHClient() as client:
        client.load_host_keys(str(daemon.state / "known_hosts"))
        client.connect(
            "localhost", daemon.port, "host", key_filename=str(me.key), allow_agent=False, look_for_keys=False
        )
        with client.open_sftp() as files, files.open("by-paramiko", "wb") as file:
            file.write(DATA[:100_000])
        _, stdout, _ = client.exec_command("cat by-paramiko; exit 4")
        assert (stdout.read(), stdout.channel.recv_exit_status()) == (DATA[:100_000], 4)


def test_a_push_makes_the_box_and_leaves_a_tree_to_commit_in(me, tmp_path):
    env = {"GIT_SSH_COMMAND": f"ssh -F {me.config}", "PATH": os.environ["PATH"], "EMAIL": "a@example.org"}

    def git(*words):
        return run("git", "-c", "user.name=Author", *words, cwd=tmp_path, env=env).ok()

    git("init", "--initial-branch=trunk")
    for version in ("one", "two"):
        (tmp_path / "file").write_text(version)
        git("add", "file")
        git("commit", "-m", version)
        git("push", "pushed+base+small@hopd:my app", "trunk")
        assert me.ssh("pushed", "cd 'my app' && cat file && git status --short").ok() == version
    me.ssh("pushed", "cd 'my app' && echo three > file && git commit -am three").ok()
    git("pull", "pushed@hopd:my app", "trunk")
    assert git("log", "-1", "--format=%an %s") == "alice three\n"
    assert (tmp_path / "file").read_text() == "three\n"
    me.cli("rm pushed").ok()
