"""The daemon as a service: its signals, its unit, and a low port."""

import os
import signal
import sqlite3
from contextlib import closing

import pytest

from tests.support import wheels
from tests.support.daemon import run
from tests.support.internet import own_network
from tests.support.nobody import as_nobody


@pytest.mark.parametrize("moment", ["at once", "while it loads"])
def test_a_stop_during_a_reload_suspends_the_boxes(own_daemon, moment):
    daemon = own_daemon("--driver", "container")
    daemon.may_fork = False
    daemon.start().person("alice").ssh("box", "true").ok()
    daemon.process.send_signal(signal.SIGUSR2)
    if moment == "while it loads":
        daemon.await_log("restarting in place")
    assert daemon.stop() == 0
    with closing(sqlite3.connect(daemon.state / "hopd.db")) as database:
        assert database.execute("SELECT state FROM boxes WHERE name = 'box'").fetchall() == [("suspended",)]


def test_a_unit_has_the_settings_and_openings_that_it_was_asked_for(own_daemon, tmp_path):
    flags = ("--state-dir", "/home/me/my 100% $state", "--ssh-listen", "0.0.0.0:22", "--egress", "a.test,b.test")
    (unit := tmp_path / "hopd.service").write_text(text := own_daemon().hopd("systemd-unit", *flags).ok())
    assert '--ssh-listen=0.0.0.0:22 "--state-dir=/home/me/my 100%% $$state"' in text
    assert "--egress=a.test,b.test" in text
    needed = {
        "AmbientCapabilities=CAP_NET_BIND_SERVICE",
        "ProtectHome=tmpfs",
        'BindPaths="/home/me/my 100%% $state"',
        'ReadWritePaths="-/home/me/my 100%% $state"',
    }
    assert needed <= set(text.splitlines())
    assert "hopd.service" not in run("systemd-analyze", "verify", "--man=no", unit).err


@pytest.mark.extended
def test_a_daemon_with_only_the_units_capability_runs_vms_behind_a_low_port(own_daemon, tmp_path_factory):
    venv = tmp_path_factory.mktemp("low-port") / "venv"
    installed = wheels.install(venv, wheels.wheel(venv.parent))
    with own_network():
        daemon = own_daemon("--ssh-listen", "127.0.0.1:22")
        capability = ("--inh-caps=+net_bind_service", "--ambient-caps=+net_bind_service")
        daemon.command = as_nobody((*capability, *installed), daemon.folder, venv)
        person = daemon.start("quickstart").operator()
        daemon.restart_in_place()
        assert person.ssh("box", "echo served").ok() == "served\n"
        assert daemon.port == 22 and os.stat(f"/proc/{daemon.process.pid}").st_uid != 0
