"""The main job on each QEMU and Python that Debian has, installed from a wheel with the newest dependencies."""

import sys
import tempfile
from pathlib import Path

import pytest

from tests.support import wheels
from tests.support.daemon import daemon_at_work, run
from tests.support.debian_roots import inside
from tests.support.model_api import ModelApi
from tests.support.scenarios import backup_has_the_zeros, main_job, sleep_and_copies
from tests.support.shared_memory import copies_share_memory


@pytest.mark.parametrize(
    ("kind", "source"), [("this-host", wheels.git_url), ("qemu-10", wheels.wheel), ("qemu-11", wheels.wheel)]
)
def test_the_main_job(kind, source):
    prefix, python = ((), sys.executable) if kind == "this-host" else (inside(kind, wheels.NEWEST), "python3")
    version = run(*prefix, "qemu-system-x86_64", "--version").ok()
    assert kind == "this-host" or f"version {kind.removeprefix('qemu-')}." in version
    with tempfile.TemporaryDirectory(prefix="hopd-install-", dir="/tmp") as name, ModelApi() as api:
        options = {"command": wheels.install(Path(name, "venv"), source(Path(name)), prefix, python), "under": "/tmp"}
        with daemon_at_work(api.url, **options) as daemon, daemon_at_work(api.url, **options) as restored:
            person = daemon.start("quickstart").operator()
            main_job(person, api)
            sleep_and_copies(person, "fixer", daemon.restart_in_place)
            backup_has_the_zeros(daemon, restored, person, "fixer")
            assert [path.read_text() for path in daemon.state.glob("boxes/*/qemu.log")] == [""]
            copies_share_memory(daemon, person, daemon.restart_in_place)
