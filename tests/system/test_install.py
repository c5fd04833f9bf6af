"""Installed as docs/operating.md says: away from the checkout, and with the newest of every dependency."""

import os
import tempfile
from pathlib import Path

import pytest

from tests.support import wheels
from tests.support.daemon import run
from tests.support.nobody import as_nobody
from tests.support.scenarios import main_job

pytestmark = pytest.mark.extended


@pytest.fixture
def venv():
    with tempfile.TemporaryDirectory(prefix="hopd-install-") as name:
        Path(name).chmod(0o755)
        yield Path(name, "venv")


def test_the_git_url_runs_the_main_job_on_a_python_without_pidfd_and_memfd(venv, own_daemon, api):
    daemon = own_daemon("--driver", "container", command=wheels.install(venv, wheels.git_url(venv.parent)))
    names = ("os.pidfd_open", "os.memfd_create", "signal.pidfd_send_signal")
    # A venv's lib64 is a link to its lib, so Python reads the file twice.
    removal = "".join("import {0}; vars({0}).pop({1!r}, None)\n".format(*name.split(".")) for name in names)
    (next(venv.glob("lib/*/site-packages")) / "as_uv_builds_it.pth").write_text(removal)
    assert "AttributeError" in run(venv / "bin/python", "-c", "import os; os.memfd_create").err
    person = daemon.start("quickstart").operator()
    main_job(person, api)
    assert person.ssh("fixer", "echo shared > /wrk/file; cat /wrk/file").ok() == "shared\n"
    person.cli("rm fixer").ok()


def test_the_wheel_runs_the_main_job_without_root(venv, own_daemon, api):
    installed, daemon = wheels.install(venv, wheels.wheel(venv.parent)), own_daemon()
    daemon.command = as_nobody(installed, daemon.folder) if os.geteuid() == 0 else installed
    person = daemon.start("quickstart").operator()

    assert f"-p {daemon.port} cli@localhost secret set CLAUDE_CODE_OAUTH_TOKEN" in daemon.log
    assert person.json("whoami")["admin"] is True
    main_job(person, api)
    person.ssh("fixer", "mkdir /wrk/shut; head -c 2M /dev/urandom > /wrk/shut/hidden; chmod 0 /wrk/shut").ok()
    assert person.json("whoami")["use"]["wrk"] > 2 << 20
    daemon.hopd("backup", daemon.folder / "backup.tar").ok()
    assert "shut/hidden" in run("tar", "-tf", daemon.folder / "backup.tar").ok()
    daemon.hopd("restore", daemon.folder / "backup.tar", "--state-dir", daemon.folder / "copy").refused(4, "--key")
    assert not (daemon.folder / "copy/restoring").exists()
    assert Path(f"/proc/{daemon.process.pid}").stat().st_uid != 0
