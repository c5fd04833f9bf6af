"""Programs that tests need and Debian lacks. Each is fetched once, into the user's cache."""

import fcntl
import os
import tempfile
from pathlib import Path

from hopd.catalog import conda
from hopd.catalog.npm import node_ca_env
from hopd.settings import load_settings
from tests.support.daemon import run

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hopd-tests"


def program_from_conda(name, release, build=None):
    home = CACHE
    home.mkdir(parents=True, exist_ok=True)
    with open(home / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (installed := home / f"{name}-{release}").exists():
            channel = load_settings({}, None, os.environ).conda_mirror or "conda-forge"
            with tempfile.TemporaryDirectory(dir=home) as scratch:
                spec = f"{name} =={release} {build}" if build else f"{name}={release}"
                conda.install((spec,), channel, Path(scratch, "prefix"), Path(scratch, "cache"))
                Path(scratch, "prefix").rename(installed)
    return installed / "bin" / name


def project_from_npm(name, release):
    """A folder whose node_modules has that package."""
    tools = program_from_conda("nodejs", "24").parent
    if not (installed := CACHE / f"{name.replace('/', '-')}-{release}").exists():
        env = os.environ | {"PATH": f"{tools}:{os.environ['PATH']}"} | node_ca_env()
        with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
            install = ("install", "--ignore-scripts", "--no-audit", "--no-package-lock", f"--prefix={scratch}/project")
            run(tools / "node", tools / "npm", *install, f"{name}@{release}", env=env).ok()
            Path(scratch, "project").rename(installed)
    return installed
