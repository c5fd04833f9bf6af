"""Fetches the packages that `box-guest browse` installs, so that tests can serve them from a namespace with no way out.

Like the images, it is part of the set-up: `make test` runs it.
"""

import hashlib
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from box_guest.browser.install import PACKAGES
from hopd.catalog import apt
from hopd.catalog.builds import Catalog
from hopd.catalog.requirements import KEYRING
from hopd.system.programs import find_program
from tests.support.daemon import IMAGE_DIR

MIRROR = Path(sys.prefix) / "debian-mirror"


def fetch():
    catalog = Catalog(IMAGE_DIR)
    image = catalog.require(recipe := catalog.recipe("base"))
    stamp = MIRROR / f"for-{image.build}-{'-'.join(PACKAGES)}"
    if stamp.exists():
        return
    shutil.rmtree(MIRROR, ignore_errors=True)
    (MIRROR / "partial").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for empty in ("lists/partial", "none"):
            (folder / empty).mkdir(parents=True)
        (folder / "status").write_bytes(_output(find_program("debugfs"), "-R", "cat /var/lib/dpkg/status", image.disk))
        sources = apt.sources(recipe.suite, None) or [f"deb {usual_mirror(image)} {recipe.suite} main"]
        (folder / "sources.list").write_text("\n".join(sources).replace("deb ", f"deb [signed-by={KEYRING}] ") + "\n")
        settings = {
            "Dir::Etc::SourceList": folder / "sources.list",
            "Dir::Etc::SourceParts": folder / "none",
            "Dir::State": folder,
            "Dir::State::Status": folder / "status",
            "Dir::Cache": folder,
            "Dir::Cache::Archives": MIRROR,
            "Debug::NoLocking": 1,
            "APT::Sandbox::User": "root",
        }
        apt_get = ["apt-get", "-qq", *(f"--option={key}={value}" for key, value in settings.items())]
        subprocess.run([*apt_get, "update", "--error-on=any"], check=True)
        subprocess.run([*apt_get, "install", "--download-only", "--no-install-recommends", *PACKAGES], check=True)
    with open(MIRROR / "Packages", "wb") as index:
        for number, path in enumerate(sorted(MIRROR.glob("*.deb"))):
            path = path.rename(MIRROR / f"{number}.deb")
            place = f"Filename: ./{path.name}\nSize: {path.stat().st_size}\n"
            digest = f"SHA256: {hashlib.sha256(path.read_bytes()).hexdigest()}\n\n"
            index.write(_output("dpkg-deb", "--field", path) + (place + digest).encode())
    stamp.touch()


def usual_mirror(image):
    sources = _output(find_program("debugfs"), "-R", "cat /etc/apt/sources.list.d/debian.sources", image.disk)
    return sources.decode().partition("URIs:")[2].split()[0]


def _output(*argv):
    return subprocess.run(argv, capture_output=True, check=True).stdout


if __name__ == "__main__":
    fetch()
