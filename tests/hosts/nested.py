"""A Debian 13 host with KVM, systemd and cgroup v2, inside an emulated machine. It shows behaviour, not speed.

An emulated AMD CPU offers svm, so its Linux loads kvm_amd. Its network leads nowhere: two ports on this host's
loopback lead in, and ssh carries the scripted API.
"""

import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import tools_recipe
from hopd.drivers.container.rootfs import unpacked
from hopd.system.programs import find_program
from tests.support import wheels
from tests.support.daemon import IMAGE_DIR, Person, run, running
from tests.support.debian_roots import inside, root_of
from tests.support.waiting import eventually

API_PORT = 9000
_HOPD = 'runuser -u "$(stat -c %U /var/lib/hopd)" -- /opt/hopd/bin/hopd'


class NestedHost:
    def __init__(self, folder):
        self.folder = folder
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            self.sshd_port, self.hopd_port = first.getsockname()[1], second.getsockname()[1]

    def ssh(self, *options):
        unchecked = ("-o", "StrictHostKeyChecking=no", "-o", "UserKnownHostsFile=/dev/null", "-o", "LogLevel=ERROR")
        login = ("-F", "/dev/null", "-i", self.folder / "opt/root", "-p", str(self.sshd_port), "-o", "BatchMode=yes")
        return ("ssh", *login, *unchecked, *options, "root@127.0.0.1")

    def run(self, script, **options):
        return run(*self.ssh(), f"set -e\n{script}", **options)

    @property
    def log(self):
        return self.run("journalctl --unit hopd --output cat").ok()

    def ssh_config(self):
        known = self.run(f"{_HOPD} ssh-config >/dev/null; cut -d' ' -f2- /var/lib/hopd/known_hosts").ok()
        (self.folder / "known_hosts").write_text(f"[127.0.0.1]:{self.hopd_port} {known}")
        lines = ("HostName 127.0.0.1", f"Port {self.hopd_port}", f"UserKnownHostsFile {self.folder}/known_hosts")
        return "\n".join(["Host hopd", *lines, "IdentityFile /IDENTITY", "IdentitiesOnly yes", ""])

    def person(self, name):
        person = Person(self, name)
        add = f"{_HOPD} user add {name} --admin --key -"
        self.run(add, stdin=Path(f"{person.key}.pub").read_text()).ok()
        return person

    def await_start(self, times):
        eventually(lambda: self.log.count(" ready ") >= times, "the daemon start")


def _disk(folder, label, content, size):
    run(find_program("mke2fs"), "-q", "-t", "ext4", "-L", label, "-d", content, folder / label, size).ok()
    return "-drive", f"file={folder / label},format=raw,if=virtio,cache=unsafe"


def _images(folder):
    """Built here, and unpacked here for containers, since either would take an hour inside."""
    catalog = Catalog(IMAGE_DIR)
    for recipe in (catalog.recipe("base"), catalog.recipe("claude-code"), tools_recipe()):
        unpacked(image := catalog.require(recipe))
        (folder / image.name).mkdir(parents=True)
        run("cp", "--archive", image.folder, folder / image.name).ok()
        (folder / image.name / "current").symlink_to(image.build)
    return folder


@contextmanager
def nested_host(api):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hopd-nested-", dir="/var/tmp")))
        host, root = NestedHost(folder), root_of("kvm")
        (opt := folder / "opt").mkdir()
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", opt / "root").ok()
        prefix = inside("kvm", wheels.NEWEST, opt=opt)
        wheels.install(Path("/opt/hopd"), f"/opt/{wheels.wheel(opt).name}", prefix, "python3")
        (disks := folder / "disks").mkdir()
        forwards = f"hostfwd=tcp:127.0.0.1:{host.sshd_port}-:22,hostfwd=tcp:127.0.0.1:{host.hopd_port}-:2222"
        qemu = [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", f"file:{folder}/console"),
            *("-M", "q35", "-accel", "tcg,thread=single", "-cpu", "max,erms=off", "-smp", "1", "-m", "6G"),
            *("-kernel", next(root.glob("boot/vmlinuz-*")), "-initrd", next(root.glob("boot/initrd.img-*"))),
            *("-append", "root=LABEL=root rw console=ttyS0 mitigations=off"),
            *("-nic", f"user,model=virtio-net-pci,restrict=on,{forwards}", "-device", "virtio-rng-pci"),
            *_disk(disks, "root", root, "30G"),
            *_disk(disks, "opt", opt, "1G"),
            *_disk(disks, "images", _images(folder / "images"), "8G"),
        ]
        machine = stack.enter_context(running(*qemu, stdout=subprocess.DEVNULL, stderr=None))
        stack.callback(lambda: print((folder / "console").read_text(errors="replace")[-3000:]))

        def answers():
            assert machine.poll() is None
            return run(*host.ssh("-o", "ConnectTimeout=20"), "test -e /dev/kvm").status == 0

        eventually(answers, "the nested host boot")
        stack.enter_context(running(*host.ssh("-N", "-R", f"{API_PORT}:127.0.0.1:{api.server_port}")))
        yield host
