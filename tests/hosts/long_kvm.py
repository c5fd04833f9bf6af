"""Debian 13 on KVM, set up as docs/operating.md says for a service."""

import json
from contextlib import contextmanager

import pytest

from tests.hosts.nested import API_PORT, nested_host
from tests.support.model_api import ModelApi
from tests.support.scenarios import LEAVE_MARKS, main_job, sleep_and_copies

pytestmark = pytest.mark.timeout(3600)
SETTINGS = f"""
state_dir = "/var/lib/hopd"
image_dir = "/var/cache/hopd"
ssh_listen = "0.0.0.0:2222"
model_url = "http://127.0.0.1:{API_PORT}"
openai_url = "http://127.0.0.1:{API_PORT}"
egress = "none"
boot_timeout = "10m"
warm = 0
"""


@pytest.fixture(scope="module")
def api():
    with ModelApi() as server:
        yield server


@pytest.fixture(scope="module")
def host(api):
    with nested_host(api) as it:
        assert it.run("stat -f -c %T /sys/fs/cgroup").ok() == "cgroup2fs\n"
        it.run("useradd --system --groups kvm --home-dir /var/lib/hopd hopd; mkdir /etc/hopd").ok()
        it.run("cat > /etc/hopd/hopd.toml", stdin=SETTINGS).ok()
        yield it


@contextmanager
def service(host, driver):
    """Yields its admin, and a function that reloads it."""
    starts = host.log.count(" ready ") + 1

    def reload():
        nonlocal starts
        host.run("systemctl reload hopd").ok()
        host.await_start(starts := starts + 1)

    unit = f"/opt/hopd/bin/hopd systemd-unit --driver {driver} > /etc/systemd/system/hopd.service"
    host.run(f"{unit}; systemctl daemon-reload; systemctl enable --now hopd").ok()
    try:
        host.await_start(starts)
        yield host.person(f"{driver}-admin"), reload
        assert "Traceback" not in host.log
    finally:
        print(host.log[-6000:])
        host.run("systemctl stop hopd; rm -r /var/lib/hopd").ok()


def test_vms(host, api):
    with service(host, "vm") as (person, reload):
        assert "QEMU microvm on KVM" in host.log
        probed = host.run("stat -c %y /var/lib/hopd/drivers/vm/kvm.json").ok()
        main_job(person, api)
        flags = set(person.ssh("fixer", "cat /proc/cpuinfo").ok().split())
        assert "hypervisor" in flags and not flags & {"vmx", "svm", "perfctr_core", "arch_perfmon"}
        assert "cpu" not in person.ssh("fixer", "ls /sys/bus/event_source/devices").ok().split()
        sleep_and_copies(person, "fixer", reload)
        assert host.run("stat -c %y /var/lib/hopd/drivers/vm/kvm.json").ok() == probed

        # With its RAM cut away, KVM cannot run the guest, and QEMU goes into internal-error.
        host.run("truncate --size=0 /proc/$(pgrep -f '^/usr/bin/qemu-system')/root/ram/memory").ok()
        assert "internal error: kvm run failed" in json.dumps(person.await_box("fixer", state="off"))


def test_containers(host, api):
    with service(host, "container") as (person, reload):
        main_job(person, api)
        person.ssh("fixer", f"echo shared > /wrk/file; {LEAVE_MARKS}").ok()
        reload()
        assert person.ssh("fixer", "pgrep -cfx 'sleep 7040'").ok() == "1\n"
        assert host.run("cat /sys/fs/cgroup/hopd/*/memory.max").ok() == f"{2 << 30}\n"
        person.cli("suspend fixer").ok()
        assert person.ssh("fixer", "cat file /wrk/file").ok() == "disk\nshared\n"
