"""Installs hopd as users do. Tests reach no package index, so the set-up first fetches what pip would pick from one.

`make test-all` runs this module each time, so that "the newest" is today's.
"""

import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

from tests.support.daemon import run

CHECKOUT = Path(__file__).parents[2]
NEWEST, FOR_RELEASES = Path(sys.prefix, "wheels/newest"), Path(sys.prefix, "wheels/for-releases")
# Where a release needs another version than today's hopd does.
RELEASES = {"2d93dae": ["asyncssh==2.24.1"], "270d932": ["asyncssh==2.24.1"], "d02121c": []}


def fetch():
    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
    shutil.rmtree(NEWEST, ignore_errors=True)
    # For this Python, and for Debian 13's.
    for python in ([], ["--python-version=3.13"]):
        subprocess.run([*download, *python, "--dest", NEWEST, *wanted], check=True)
    for pins in filter(None, RELEASES.values()):
        subprocess.run([*download, "--no-deps", "--dest", FOR_RELEASES, *pins], check=True)


def wheel(folder):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, CHECKOUT).ok()
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a repository that holds the checkout's files as they are now, committed or not."""
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.org", f"--git-dir={folder}/hopd.git")
    run(*git, "init", "--quiet", "--bare").ok()
    for words in (("add", "--all"), ("commit", "--quiet", "--message=hopd")):
        run(*git, f"--work-tree={CHECKOUT}", *words, cwd=CHECKOUT).ok()
    return f"git+file://{folder}/hopd.git"


def install(venv, source, prefix=(), python=sys.executable):
    """Returns the command that runs it."""
    assert NEWEST.exists(), "fetch them first: python -m tests.support.wheels"
    run(*prefix, python, "-m", "venv", venv).ok()
    run(*prefix, venv / "bin/pip", "--isolated", "install", "--no-index", "--find-links", NEWEST, source).ok()
    return (*prefix, str(venv / "bin/hopd"))


def install_release(folder, commit):
    """Returns the command that runs it, with this environment's other dependencies."""
    (source := folder / "source").mkdir()
    run("tar", "-xC", source, stdin=run("git", "-c", "safe.directory=*", "-C", CHECKOUT, "archive", commit).stdout).ok()
    options = ("--no-index", "--find-links", FOR_RELEASES, "--no-deps", "--no-build-isolation")
    run(sys.executable, "-m", "pip", "install", *options, "--target", folder / "lib", source, *RELEASES[commit]).ok()
    return ("env", f"PYTHONPATH={folder / 'lib'}", sys.executable, "-m", "hopd")


if __name__ == "__main__":
    fetch()
