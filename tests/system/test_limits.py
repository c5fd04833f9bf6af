"""Limits, and boxes that try to use up what they share."""

import os
import signal
import socket
import subprocess
from contextlib import ExitStack, suppress

import asyncssh
import pytest

from hopd.doors.ssh.client import MAX_KEYS_TRIED, MAX_SESSIONS
from hopd.doors.ssh.connections import MAX_UNAUTHENTICATED_PER_ADDRESS
from hopd.doors.web.server import MAX_CONNECTIONS
from tests.support.daemon import daemon_at_work, finished, run
from tests.support.disks import own_disk
from tests.support.waiting import PATIENCE, eventually
from tests.support.web import fetch, login_headers

CALL = "import sys; sys.path.insert(0, '/run/box-guest'); from box_guest.commands.calls import call\n"


def dial(port, source="127.0.0.1"):
    return socket.create_connection(("127.0.0.1", port), PATIENCE, (source, 0))


def test_strangers_from_one_address_keep_nobody_else_out(alice, daemon):
    with ExitStack() as stack:
        greetings = [
            stack.enter_context(dial(daemon.port, "127.0.0.2")).recv(99)
            for _ in range(MAX_UNAUTHENTICATED_PER_ADDRESS + 1)
        ]
        assert greetings[-2].startswith(b"SSH-2.0") and b"too many connections" in greetings[-1]
        alice.cli("ps").ok()
    with dial(daemon.port) as oversized:
        oversized.sendall(b"SSH-2.0-x\r\n" + (1 << 30).to_bytes(4) + bytes(60))
        assert b"Max packet size" in b"".join(iter(lambda: oversized.recv(65536), b""))


def test_http_connections_and_bodies_are_bounded(alice, daemon):
    headers = login_headers(daemon, alice)
    assert "at most 8 MiB" in fetch(f"{daemon.url}/boxes/x/stop", "POST", headers, content=bytes(8 * 2**20 + 1)).text
    token = {"Authorization": f"Bearer {alice.json('token new deep')['token']}", "Content-Type": "application/json"}
    token["Accept"] = "application/json, text/event-stream"
    assert fetch(f"{daemon.url}/mcp", "POST", token, content=b"[" * 100_000).status_code == 400
    assert fetch(f"{daemon.url}/mcp", "POST", token, content=b" " * (8 * 2**20 + 1)).status_code == 413
    alice.cli("mcp", stdin="[" * 65 + "]" * 65 + "\n").refused(2, "nested over 64")
    holder = "import resource, socket, sys\nresource.setrlimit(7, [resource.getrlimit(7)[1]] * 2)\n" + (
        f"held = [socket.create_connection(('127.0.0.1', {daemon.http_port})) for _ in range({MAX_CONNECTIONS + 1})]\n"
        "print(held[-1].recv(99))"
    )
    assert b"503 Too many" in subprocess.run(["python3", "-c", holder], capture_output=True, timeout=PATIENCE).stdout


@pytest.mark.anyio
async def test_keys_tried_and_sessions_are_bounded(alice, daemon):
    options = {"port": daemon.port, "username": "cli", "known_hosts": None, "config": None, "agent_path": None}
    wrong = [asyncssh.generate_private_key("ssh-ed25519") for _ in range(MAX_KEYS_TRIED)]
    with pytest.raises(asyncssh.DisconnectError, match="too many keys"):
        await asyncssh.connect("127.0.0.1", client_keys=[*wrong, alice.key], **options)
    async with asyncssh.connect("127.0.0.1", client_keys=[alice.key], **options) as connection:
        held = [await connection.create_process("asks --follow") for _ in range(MAX_SESSIONS)]
        with pytest.raises(asyncssh.ChannelOpenError, match="256 sessions"):
            await connection.run("ps")
        held[0].close()
        await held[0].wait_closed()
        assert (await connection.run("ps")).exit_status == 0


def test_a_boxs_calls_are_bounded(newcomer):
    deep = "value = []\nfor _ in range(70): value = [value]\ncall('info', as_json=True, more=value)"
    assert "nested over 64" in newcomer.ssh("busy", "python3 -", stdin=CALL + deep).err
    wide = "call('info', as_json=True, more=[[]] * 1_000_000)"
    assert "1,000,000 parts" in newcomer.ssh("busy", "python3 -", stdin=CALL + wide).err
    large = "call('status', status='idle', message='x' * 9_000_000)"
    assert "over the limit" in newcomer.ssh("busy", "python3 -", stdin=CALL + large).err
    with newcomer.start("busy", "for n in $(seq 33); do box-guest ask q$n & done; wait") as askers:
        assert b"already has 32 open questions" in askers.stderr.readline()
    many = "for _ in range(100_000): call('explain', host='x')"
    assert "50 calls a second" in newcomer.ssh("busy", "python3 -", stdin=CALL + many).err


def test_a_box_that_floods_its_link_or_forks_hurts_only_itself(newcomer, alice):
    alice.ssh("bystander", "true").ok()
    flood = (
        "import socket\nprint(flush=True)\nfor _ in range(10_000_000):\n"
        "    with socket.socket() as it: it.setblocking(False); it.connect_ex(('198.18.9.9', 80))"
    )
    forks = (
        "import os, time\ntry:\n    while os.fork(): pass\n    os.execlp('sleep', 'sleep', '600')\nexcept OSError:\n"
    )
    with newcomer.start("flooder", "python3 -") as flooder, newcomer.start("forker", "python3 -") as forker:
        for client, script in ((flooder, flood), (forker, forks + "    print('no more', flush=True); time.sleep(600)")):
            client.stdin.write(script.encode())
            client.stdin.close()
        assert (flooder.stdout.readline(), forker.stdout.readline()) == (b"\n", b"no more\n")
        with alice.start("bystander", "box-guest ask Alive") as asker:
            alice.cli("answer", alice.await_ask("Alive")["id"], "yes").ok()
            assert finished(asker).ok() == "yes\n"
        newcomer.cli("rm flooder").ok()
        newcomer.cli("restart forker").ok()
    assert newcomer.ssh("forker", "echo well").ok() == "well\n"


@pytest.mark.parametrize("place", ["~", "/wrk"])
def test_a_box_that_fills_the_hosts_disk_is_stopped_short_of_it(api, place):
    with own_disk("2250m") as disk, daemon_at_work(api.url, "--driver", "container", under=disk) as daemon:
        hog, bystander = daemon.start().person("hog"), daemon.person("bystander")
        bystander.ssh("box", "echo before > /wrk/file").ok()
        filled = hog.ssh("box", f"for n in $(seq 100); do head -c 20M /dev/zero > {place}/$n || exit; sleep 0.2; done")
        assert filled.status != 0 and "No space" not in filled.err
        eventually(lambda: "the last of the host's disk" in hog.box("box")["message"], "why it was stopped")
        assert bystander.ssh("box", "echo after | tee file >> /wrk/file; cat /wrk/file").ok() == "before\nafter\n"
        hog.ssh("box", f"rm {place}/[0-9]*").ok()
        eventually(lambda: hog.ssh("box", f"cp .bashrc {place}/small").status == 0, "it write again")


@pytest.fixture
def cramped(api, tmp_path):
    """A daemon and its small disk. The log is elsewhere, so that it goes on when that is full."""
    with own_disk("2250m") as disk, daemon_at_work(api.url, "--driver", "container", under=disk) as daemon:
        daemon.log_file = tmp_path / "log"
        daemon.log_file.touch()
        yield daemon, disk


def test_a_box_that_ends_while_the_disk_is_full_is_recorded_once_there_is_room(cramped):
    daemon, disk = cramped
    person = daemon.start().person("alice")
    boxes = [person.json("new", name)["id"] for name in ("left", "entered")]
    assert "No space" in run("sh", "-c", 'cat /dev/zero > "$0"', disk / "filler").err
    for pid in [pid for box in boxes for pid in daemon.machine_processes(box)]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    daemon.await_log("disk is full", 2)
    (disk / "filler").unlink()
    assert person.ssh("entered", "echo back").ok() == "back\n"
    person.await_box("left", state="off")
    assert person.box("entered")["state"] == "running"


def test_a_write_to_wrk_that_finds_the_disk_full_fails(cramped):
    """The write itself must fail, since a shell ignores what `close` says."""
    daemon, disk = cramped
    person = daemon.start().person("alice")
    with person.start("box", "exec 3> /wrk/file; echo opened; read; echo precious >&3") as writer:
        assert writer.stdout.readline() == b"opened\n"
        assert "No space" in run("sh", "-c", 'cat /dev/zero > "$0"', disk / "filler").err
        writer.stdin.write(b"\n")
        writer.stdin.flush()
        written = finished(writer)
    (disk / "filler").unlink()
    assert written.status == 1 and "write error" in written.err
