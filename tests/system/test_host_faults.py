"""Hosts that lack something, simulated in namespaces. Ubuntu itself is not run."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest

from hopd.doors.ssh import asyncssh_private
from hopd.doors.ssh.asyncssh_private import PRIVATE_METHODS
from tests.support.daemon import HOPD, after_mounts, patched, run
from tests.support.debian_roots import inside
from tests.support.internet import own_network
from tests.support.nobody import as_nobody
from tests.support.wheels import CHECKOUT


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def finding(daemon, check):
    return next(it for it in json.loads(daemon.hopd("doctor", "--json").out) if it["check"] == check)


@pytest.mark.extended
def test_apparmors_refusal_comes_before_the_build_and_its_fix_leaves_the_systems_bubblewrap_alone(own_daemon, tmp_path):
    (tools := tmp_path / "bin").mkdir()
    (own := tmp_path / "lib").mkdir()
    (profiles := tmp_path / "apparmor.d").mkdir()
    # As AppArmor does, this one goes by the path that it is run from.
    refusal = '[ "$0" = /usr/local/lib/hopd/bwrap ] || { echo "bwrap: setting up uid map: denied" >&2; exit 1; }'
    program(tools / "bwrap", f'{refusal}\nexec {shutil.which("bwrap")} "$@"')
    program(tools / "sudo", 'exec "$@"')
    program(tools / "apparmor_parser", 'test -s "$2"')
    ubuntu = f"""
        mount -t tmpfs sysctls /proc/sys/kernel; echo 1 > /proc/sys/kernel/apparmor_restrict_unprivileged_userns
        echo 65534 | tee /proc/sys/kernel/overflowuid > /proc/sys/kernel/overflowgid
        mount --bind {own} /usr/local/lib; PATH={tools}:$PATH"""
    daemon = own_daemon(command=after_mounts(ubuntu), image_dir=tmp_path / "images")

    refused, found = daemon.hopd("quickstart"), finding(daemon, "sandbox")
    assert refused.status == 75 and found["verdict"] == "fault" and not (tmp_path / "images").exists()
    assert found["fix"] in " ".join(refused.err.split())
    fix = found["fix"].partition(": ")[2].replace("/etc/apparmor.d", str(profiles))
    run(*after_mounts(ubuntu)[: -len(HOPD)], "sh", "-c", fix).ok()
    assert finding(daemon, "sandbox")["verdict"] == "ok"
    profile = (profiles / "hopd-bwrap").read_text()
    assert re.findall(r" (/\S+)", profile) == ["/usr/local/lib/hopd/bwrap"]
    run(*inside("qemu-10"), "apparmor_parser", "--skip-kernel-load", "--skip-cache", stdin=profile).ok()

    program(tools / "bwrap", "echo a newer version")
    assert "missed an update" in finding(daemon, "sandbox")["found"]


def test_a_user_with_no_range_of_ids_is_told_before_the_build(own_daemon):
    daemon = own_daemon()
    daemon.env["HOPD_IMAGE_DIR"] = str(daemon.folder / "images")
    daemon.command = as_nobody(HOPD, daemon.folder, CHECKOUT)
    refused = daemon.hopd("catalog", "build")
    assert refused.status == 75 and "usermod --add-subuids" in refused.err
    assert "usermod --add-subuids" in finding(daemon, "build")["fix"]


def test_user_namespaces_that_are_turned_off_are_named(own_daemon):
    off = 'echo 0 > /proc/sys/user/max_user_namespaces; exec setpriv --bounding-set=-all --inh-caps=-all "$@"'
    daemon = own_daemon(command=("unshare", "--user", "--map-root-user", "sh", "-c", off, "sh", *HOPD))
    assert "user.max_user_namespaces=" in daemon.hopd("serve").err


@pytest.mark.parametrize("has_runc", [True, False])
def test_installing_never_removes_a_package_and_uses_the_runc_that_is_there(tmp_path, has_runc):
    program(tmp_path / "apt-get", f'echo "$@" >> {tmp_path}/asked')
    program(tmp_path / "containerds-runc", "true")
    needs = f"RUN_NEEDS=runc:{'containerds-runc' if has_runc else 'no-runc'} other:no-such-program"
    run("make", "-C", CHECKOUT, "packages", needs, env={"PATH": f"{tmp_path}:{os.environ['PATH']}"}).ok()
    install = (tmp_path / "asked").read_text().splitlines()[-1].split()
    assert "--no-remove" in install and ("runc" in install) != has_runc
    assert "apt-get install --no-remove" in Path(CHECKOUT, "docs/operating.md").read_text()


@pytest.mark.parametrize("name", [*PRIVATE_METHODS, "SSHServerChannel._packet_handlers"])
def test_a_private_part_of_asyncssh_that_has_changed_is_named(monkeypatch, name):
    asyncssh_private.check_asyncssh()
    if name in PRIVATE_METHODS:
        monkeypatch.setattr(f"asyncssh.{name}", lambda self, something_new: None)
    else:
        monkeypatch.setattr(asyncssh_private, "_PACKET_HANDLERS", {})
    with pytest.raises(asyncssh_private.UnavailableError, match=name):
        asyncssh_private.check_asyncssh()


def test_an_asyncssh_without_its_queue_of_requests_is_named(monkeypatch):
    monkeypatch.setattr("asyncssh.connection.SSHConnection.__init__", lambda self: None)
    with pytest.raises(asyncssh_private.UnavailableError, match="_global_request_queue"):
        asyncssh_private.check_asyncssh()


def test_an_asyncssh_that_has_changed_stops_the_start(own_daemon):
    daemon = own_daemon(command=patched("import asyncssh; del asyncssh.channel.SSHChannel._discard_recv"))
    daemon.hopd("serve").refused(75, "asyncssh 2.", "_discard_recv")


def test_an_exception_that_ends_a_connection_is_logged(own_daemon):
    broken = patched("import asyncssh; asyncssh.SSHServerChannel.__init__ = lambda self: None")
    daemon = own_daemon("--driver", "container", command=broken)
    assert daemon.start().person("alice").cli("ps").status == 255
    daemon.await_log("an SSH connection failed")
    daemon.await_log("TypeError")
    daemon.stop()
    daemon.log_file.write_text("")  # Every daemon's log is checked for tracebacks.


@pytest.mark.parametrize(
    "line",
    [
        'driver = "wm"',
        'prices_file = "/nowhere"',
        'box_ca_file = "/nowhere"',
        'tls_cert = "/nowhere"',
        'http_listen = "192.0.2.1:80"',
        'state_dir = "/proc/nowhere"',
    ],
)
def test_a_value_that_proves_bad_only_in_use_is_traced_to_its_key_and_file(own_daemon, line):
    daemon, key = own_daemon(), line.split()[0]
    (file := daemon.folder / "hopd.toml").write_text(line)
    daemon.env["HOPD_CONFIG"] = str(file)
    daemon.env.pop(f"HOPD_{key.upper()}", None)
    assert f"(from {key} in {file})" in daemon.hopd("serve").err


def test_a_state_that_belongs_to_another_user_is_not_called_damaged(own_daemon):
    daemon = own_daemon("--driver", "container").start()
    daemon.command = as_nobody(HOPD, daemon.folder, CHECKOUT)
    for owner_of_the_folder in ("root", "nobody"):
        shutil.chown(daemon.state, owner_of_the_folder)
        for command in (("user", "ls"), ("doctor",)):
            daemon.hopd(*command).refused(4, "belongs to root", "run this command as root")
    shutil.chown(daemon.state, "root")


def test_a_server_on_every_address_prints_the_name_in_its_public_url(own_daemon):
    with own_network():
        daemon = own_daemon("--driver", "container", "--ssh-listen", "0.0.0.0:2222")
        daemon.env["HOPD_PUBLIC_URL"] = "https://hopd.example.org:8443"
        daemon.start()
        assert "HostName hopd.example.org" in daemon.hopd("ssh-config").ok()
        daemon.env["HOPD_SSH_LISTEN"] = "127.0.0.1:2222"
        assert "ssh -p 2222 NAME@hopd.example.org" in daemon.person("alice").cli("ps").err
