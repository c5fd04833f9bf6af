"""Programs that tests need and Debian lacks. Each is fetched once, into the user's cache."""

import fcntl
import os
import tempfile
from pathlib import Path

from hopd.catalog import conda
from hopd.settings import load_settings


def program_from_conda(name, release):
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hopd-tests"
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (installed := home / f"{name}-{release}").exists():
            channel = load_settings({}, None, os.environ).conda_mirror or "conda-forge"
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                conda.install((f"{name}={release}",), channel, Path(scratch, "prefix"), Path(scratch, "cache"))
                Path(scratch, "prefix").rename(installed)
    return installed / "bin" / name
