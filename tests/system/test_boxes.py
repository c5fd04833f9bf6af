"""Making, using and losing boxes."""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.daemon import IMAGE_DIR, finished
from tests.support.waiting import eventually

DRIVER = "vm"


def test_simultaneous_first_logins_make_one_box(alice):
    with ThreadPoolExecutor() as pool:
        logins = list(pool.map(lambda _: alice.ssh("Work.Team+base+small", "hostname"), range(3)))
    assert [login.ok() for login in logins] == ["work\n"] * 3
    assert "".join(login.err for login in logins) == "hopd: making work (base, small, workspace team)\n"
    info = json.loads(alice.ssh("work", "box-guest info --json").ok())
    assert (info["name"], info["workspace"], info["image"], info["cpus"]) == ("work", "team", "base", 1)
    assert alice.ssh(info["id"], "nproc").ok() == "1\n"


@pytest.mark.parametrize("login", ["work:claude", "work.other", "work:base:large"])
def test_a_login_may_not_contradict_its_box(alice, login):
    alice.ssh("work.team:base:small", "true").ok()
    alice.ssh(login, "true").refused(125, "already exists")


def test_a_command_has_its_streams_and_status(alice):
    alice.ssh("work", "true").ok()
    data = os.urandom(3 << 20)
    result = alice.ssh("work", "cat; echo $USER $HOME $(sudo id -u) >&2; exit 7", stdin=data)
    assert (result.status, result.err) == (7, "dev /home/dev 0\n") and result.stdout == data
    assert alice.ssh("work", "kill -TERM $$").status == 255
    by_path = alice.ssh("work", "cat /dev/stdin | tee /dev/stderr > /dev/stdout", stdin="twice")
    assert (by_path.out, by_path.err) == ("twice", "twice")


def test_a_shell_has_a_terminal(alice):
    result = alice.ssh("work", options=["-tt"], stdin="tty; shopt -q login_shell && echo $((6*7)); exit 3\n")
    assert result.status == 3 and "/dev/pts/" in result.out and "42\r\n" in result.out


def test_secrets_arrive_byte_for_byte_and_the_workspace_wins(alice):
    alice.ssh("work.team:base:small", "true").ok()
    value = b" spaces \xff\xfe 'quotes' $HOME\r\nlast\n"
    alice.set_secret("EXACT", value + b"\n")
    alice.set_secret("WHOSE", "account")
    alice.set_secret("WHOSE", "team's", "-w", "team")
    alice.set_secret("ELSEWHERE", "hidden", "-w", "other")
    alice.set_secret("OPENAI_API_KEY", "sk-made-up")
    seen = alice.ssh("work", 'printf %s "$EXACT|$WHOSE|$ELSEWHERE|$OPENAI_API_KEY"')
    assert seen.stdout == value + b"|team's||hopd-placeholder"


def test_the_gateway_forwards_only_the_model_api(alice, api):
    def fetch(path):
        return alice.ssh(
            "work", f"curl -s --path-as-is -w %{{http_code}} -H 'x-api-key: mine' -d {{}} $ANTHROPIC_BASE_URL{path}"
        ).ok()

    before = len(api.requests)
    assert fetch("/v1/messages").endswith("401")
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-rejected-key")
    for path in (
        "/api/oauth/claude_cli/create_api_key",
        "/v1/messages/../files",
        "/v1/messages/batches",
        "//v1/messages",
    ):
        assert fetch(path).endswith("404")
    assert len(api.requests) == before
    reply = fetch("/v1/messages")
    assert api.requests[-1].headers["x-api-key"] == "sk-ant-rejected-key"
    assert "invalid credential hopd-placeholder" in reply


def test_qemu_is_confined(alice, daemon):
    alice.ssh("work", "true").ok()
    processes = [Path(f"/proc/{pid}") for pid in daemon.machine_processes(alice.box("work")["id"])]
    (qemu,) = [process for process in processes if (process / "comm").read_text().startswith("qemu")]
    status = dict(line.split(":\t", 1) for line in (qemu / "status").read_text().splitlines() if ":\t" in line)
    assert "0" not in status["Uid"].split() and int(status["CapEff"], 16) == 0
    assert (status["Seccomp"], status["NoNewPrivs"]) == ("2", "1")
    assert [line.split(":")[0].strip() for line in (qemu / "net/dev").read_text().splitlines()[2:]].count("eth0") == 0
    assert (qemu / "ns/net").readlink() != Path("/proc/self/ns/net").readlink()
    assert not {"etc", "home", "root", "tmp", "var"} & set(os.listdir(qemu / "root"))


def test_removing_a_box_ends_its_clients_with_the_reason(alice):
    with alice.start("work", "echo in; sleep 600") as client:
        client.stdout.readline()
        alice.cli("rm work wrok").refused(3, "did you mean work?")
        alice.cli("rm work.team").ok()
        result = finished(client)
    assert result.status == 125 and "work was removed" in result.err


@pytest.fixture
def images(tmp_path_factory):
    """An image folder of the test's own, whose one build shares the real disk."""
    folder = tmp_path_factory.mktemp("images")
    real = (IMAGE_DIR / "base/current").resolve()
    shutil.copytree(real / "boot", folder / "base/first/boot")
    (folder / "base/first/root.ext4").symlink_to(real / "root.ext4")
    (folder / "base/current").symlink_to("first")
    return folder


@pytest.mark.extended
def test_a_box_keeps_its_disk_and_its_build(own_daemon, images):
    daemon = own_daemon(image_dir=images).start()
    person = daemon.person("alice")
    person.ssh("keeper", "echo kept > file").ok()
    person.ssh("agent:claude", "true").refused(125, "not built yet", "hopd catalog build claude-code")
    assert daemon.stop() == 0 and not daemon.machine_processes()

    # A later build, and a broken one: its disk holds no file system.
    shutil.copytree(images / "base/first/boot", images / "base/second/boot")
    (images / "base/second/root.ext4").write_bytes(bytes(1 << 20))
    (images / "base/second/root.ext4").chmod(0o444)
    (images / "base/current").unlink()
    (images / "base/current").symlink_to("second")
    daemon.start()
    person.cli("restart keeper").ok()
    assert person.ssh("keeper", "cat file").ok() == "kept\n"

    failed = person.ssh("doomed", "true")
    assert failed.status == 125 and "the box would not start" in failed.err and "mounting /dev/vda" in failed.err
    assert [box["name"] for box in person.json("ps")] == ["keeper"]
    assert len(list((daemon.state / "boxes").iterdir())) == 1


@pytest.mark.extended
def test_a_box_that_dies_says_why_and_starts_again(alice, daemon):
    alice.ssh("mortal::small", "echo kept > file; sync").ok()
    crashed = alice.ssh("mortal", "echo c | sudo tee /proc/sysrq-trigger")
    assert crashed.status == 125 and "kernel panicked" in crashed.err
    assert "kernel panicked" in alice.await_box("mortal", state="off")["message"]
    assert alice.ssh("mortal", "cat file").ok() == "kept\n"

    filler = "sudo mount -t tmpfs -o size=8g tmpfs /mnt; exec sudo choom -n -1000 cp /dev/zero /mnt/x"
    for command, reason in (("sudo poweroff", "powered off"), (filler, "out of memory")):
        alice.ssh("mortal", command)
        assert reason in alice.await_box("mortal", state="off")["message"]
        again = alice.ssh("mortal", "cat file")
        assert again.ok() == "kept\n" and reason in again.err

    box_id = alice.box("mortal")["id"]
    os.kill(daemon.machine_processes(box_id)[-1], signal.SIGKILL)
    assert "was killed" in alice.await_box("mortal", state="off")["message"]
    eventually(lambda: not daemon.machine_processes(box_id), "the sandbox end")


def test_a_login_that_finds_its_box_on_the_way_down_starts_it_again(own_daemon):
    daemon = own_daemon("--driver", "container")
    person = daemon.start().person("alice")
    person.ssh("box", "echo kept > file").ok()
    processes = daemon.machine_processes(person.box("box")["id"])
    for pid in processes:
        os.kill(pid, signal.SIGSTOP)
    daemon.restart_in_place()
    with person.start("box", "cat file", options=("-v",)) as login:
        assert any(b"Sending command" in line for line in login.stderr)
        assert person.box("box")["state"] == "running"
        for pid in processes:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        assert finished(login).ok() == "kept\n"


@pytest.mark.extended
def test_a_kernel_that_patches_itself_while_another_cpu_is_busy_lives(alice):
    """It does so at every boot. This setting makes it do so on demand, in code that the scheduler runs."""
    flips = "for n in $(seq 600); do echo $((n % 2)) > /proc/sys/kernel/sched_schedstats || exit; done"
    script = f"(for n in $(seq 100000); do /bin/true; done) & {flips}; kill $!; nproc"
    assert alice.ssh("patched:base:medium", "sudo sh", stdin=script).ok() == "2\n"
    alice.cli("rm patched").ok()
