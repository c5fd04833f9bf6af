"""Debian 13 file systems, in which tests run hopd on a newer QEMU and Python than this machine may have.

Making them is part of the set-up, and needs root: `make test-all` and `make test-hosts` run this module.
"""

import hashlib
import shlex
import subprocess
import sys
from pathlib import Path

from hopd.catalog import apt
from hopd.catalog.builds import Catalog
from hopd.catalog.requirements import KEYRING
from hopd.system.programs import find_program
from tests.support.daemon import IMAGE_DIR
from tests.support.debian_mirror import usual_mirror

ROOTS = Path("/var/cache/hopd-tests")
# What docs/operating.md tells an operator to install, less what only builds images.
_PACKAGES = "python3-venv,qemu-system-x86,qemu-utils,bubblewrap,openssh-client,openssh-sftp-server,ca-certificates"
_BACKPORTS = "apt-get install -qy --no-install-recommends -t trixie-backports qemu-system-x86 qemu-utils"
_BOOTABLE = """
printf 'LABEL=opt /opt ext4 defaults\\nLABEL=images /var/cache/hopd ext4 defaults\\n' > /etc/fstab
printf '[Match]\\nType=ether\\n[Network]\\nAddress=10.0.2.15/24\\n' > /etc/systemd/network/wired.network
printf 'AuthorizedKeysFile /opt/root.pub\\nStrictModes no\\nUsePAM no\\n' > /etc/ssh/sshd_config.d/tests.conf
usermod --password '*' root
systemctl enable systemd-networkd
"""
_KINDS = {
    # AppArmor's parser is there to check the profile that hopd prints.
    "qemu-10": (f"{_PACKAGES},apparmor", "true"),
    "qemu-11": (_PACKAGES, _BACKPORTS),
    "kvm": (f"{_PACKAGES},linux-image-amd64,systemd-sysv,dbus,udev,openssh-server,runc,e2fsprogs,procps", _BOOTABLE),
}


def root_of(kind):
    return ROOTS / f"{kind}-{hashlib.sha256(repr(_KINDS[kind]).encode()).hexdigest()[:8]}"


def make(kind):
    if (root := root_of(kind)).exists():
        return
    packages, finish = _KINDS[kind]
    catalog, draft = Catalog(IMAGE_DIR), root.with_suffix(".draft")
    image = catalog.require(catalog.recipe("base"))
    sources = apt.sources("trixie", None) or [f"deb {usual_mirror(image)} trixie main"]
    if finish == _BACKPORTS:
        sources.append(sources[0].replace(" trixie ", " trixie-backports "))
    subprocess.run(["rm", "-rf", "--one-file-system", draft], check=True)
    ROOTS.mkdir(exist_ok=True)
    options = [f"--keyring={KEYRING}", f"--aptopt={apt.options()}", f"--include={packages}"]
    hook = f'--customize-hook=chroot "$1" sh -ec {shlex.quote(finish)}'
    subprocess.run([find_program("mmdebstrap"), "--variant=apt", *options, hook, "trixie", draft, *sources], check=True)
    draft.rename(root)


def inside(kind, *shared, **placed):
    """A command's prefix, with which it runs in that root under its own process id.

    It sees each of `shared` at the same path, and each of `placed` as the top folder of that name.
    """
    root = root_of(kind)
    assert root.exists(), f"make it first: python -m tests.support.debian_roots {kind}"
    binds = {path: path for path in ("/dev", "/proc", "/sys", "/tmp", IMAGE_DIR, *shared)}
    binds |= {f"/{name}": path for name, path in placed.items()}
    script = ["set -e", f"mount --bind {root} {root}"]
    for there, here in binds.items():
        target = shlex.quote(f"{root}{there}")
        script.append(f"mkdir -p {target}; mount --rbind {shlex.quote(str(here))} {target}")
    # Under a plain chroot, bubblewrap could not make its own root.
    script += [f"cd {root}", "PATH=/usr/sbin:/usr/bin", "pivot_root . mnt", 'exec "$@"']
    return ("unshare", "--mount", "sh", "-c", "\n".join(script), "sh")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        make(name)
