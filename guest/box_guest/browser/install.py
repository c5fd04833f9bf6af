"""Unpacks Debian's Chromium into the home folder. This needs no root, and leaves the box's packages as they are."""

import fcntl
import os
import shutil
import subprocess
import sys
from pathlib import Path

from box_guest.protocol import EXTRA_AUTHORITIES
from box_guest.protocol.failure import CommandError

CACHE = Path.home() / ".cache/box-guest"
PACKAGES = ("chromium-headless-shell", "fonts-dejavu-core", "libnss3-tools")
_ROOT = CACHE / "chromium"
PROGRAM = _ROOT / "usr/lib/chromium/chromium-headless-shell"
_FONTS = f"""<fontconfig>
<dir>{_ROOT}/usr/share/fonts</dir> <dir>/usr/share/fonts</dir> <cachedir>{_ROOT}/font-cache</cachedir>
<include ignore_missing="yes">{_ROOT}/usr/share/fontconfig/conf.avail/49-sansserif.conf</include>
<include ignore_missing="yes">{_ROOT}/usr/share/fontconfig/conf.avail/60-latin.conf</include>
</fontconfig>"""
_APT_TIMEOUT = 1800


def _say(message: str) -> None:
    print(f"box-guest: {message}", file=sys.stderr, flush=True)


def environment() -> dict[str, str]:
    """Installs Chromium if need be, and returns the environment to run it with."""
    libraries = _ROOT / "usr/lib/x86_64-linux-gnu"
    env = {
        "PATH": os.defpath,
        "HOME": str(_ROOT / "home"),
        "LD_LIBRARY_PATH": f"{libraries}:{libraries}/pulseaudio:{PROGRAM.parent}",
        "FONTCONFIG_FILE": str(_ROOT / "fonts.conf"),
    }
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not PROGRAM.exists():
            _install(CACHE / "draft")
        _trust_authorities(env)
    return env


def _install(draft: Path) -> None:
    """Downloads and unpacks the packages in the temporary folder `draft`, and then moves the result into place."""
    _say("installing Chromium from Debian's packages, once for this box")
    shutil.rmtree(draft, ignore_errors=True)
    try:
        for folder in ("lists/partial", "archives/partial", "root"):
            (draft / folder).mkdir(parents=True)
        _apt(draft, "update", "--error-on=any")
        _apt(draft, "install", "--download-only", "--no-install-recommends", "--yes", *PACKAGES)
        # apt skips packages that the box already has, but Chromium looks for some only under its own root.
        missing = [name for name in PACKAGES if not any(draft.glob(f"archives/{name}_*"))]
        if "chromium-headless-shell" in missing:
            missing.append("chromium-common")
        if missing:
            _apt(draft, "download", *missing)
        archives = sorted(draft.glob("archives/*.deb"))
        _say(f"unpacking {len(archives)} packages")
        for archive in archives:
            _run(["dpkg-deb", "--extract", str(archive), str(draft / "root")], "Chromium could not be unpacked")
        (draft / "root/fonts.conf").write_text(_FONTS)
        shutil.rmtree(_ROOT, ignore_errors=True)
        (draft / "root").rename(_ROOT)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _apt(draft: Path, *words: str) -> None:
    """Runs apt-get with its lists and cache in `draft`, and shows the progress of its downloads."""
    settings = [f"Dir::State::Lists={draft}/lists", f"Dir::Cache={draft}", "Debug::NoLocking=1"]
    settings += ["Acquire::Languages=none", "Acquire::Retries=1", "Acquire::http::Timeout=60"]
    argv = ["timeout", str(_APT_TIMEOUT), "apt-get", "-q", *(f"--option={setting}" for setting in settings), *words]
    errors = []
    with subprocess.Popen(
        argv,
        cwd=draft / "archives",
        env=os.environ | {"LC_ALL": "C"},
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as apt:
        for line in apt.stdout or ():
            if line.startswith(("Need to get", "Fetched")) or (line.startswith("Get:") and " MB]" in line):
                _say(line.strip())
            elif line.startswith("E: "):
                errors.append(line[3:].strip())
    if apt.returncode != 0:
        raise CommandError(
            f"Chromium could not be fetched: {errors[0] if errors else 'apt took too long'}",
            "this box's egress must admit its Debian mirror; its owner sees why not with: egress show BOX",
            1,
        )


def _trust_authorities(env: dict[str, str]) -> None:
    """Puts hopd's certificate authorities in Chromium's own database, since it does not read the system's bundle."""
    authorities = Path(EXTRA_AUTHORITIES).read_text()
    database = _ROOT / "home/.pki/nssdb"
    record = database / "given"  # This file has the authorities that the database was last given.
    if record.exists() and record.read_text() == authorities:
        return
    shutil.rmtree(database, ignore_errors=True)
    database.mkdir(parents=True)
    certutil = [str(_ROOT / "usr/bin/certutil"), "-d", f"sql:{database}"]
    failed = "Chromium could not be set up"
    _run([*certutil, "-N", "--empty-password"], failed, env)
    end = "-----END CERTIFICATE-----"
    for number, certificate in enumerate(authorities.split(end)[:-1]):
        _run([*certutil, "-A", "-a", "-t", "C,,", "-n", f"hopd {number}"], failed, env, f"{certificate}{end}\n")
    record.write_text(authorities)


def _run(argv: list[str], failed: str, env: dict[str, str] | None = None, stdin: str = "") -> None:
    """Runs a program. If that fails, raises a CommandError whose message starts with `failed`."""
    done = subprocess.run(argv, input=stdin, env=env, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        cause = done.stderr.strip().partition("\n")[0]
        raise CommandError(f"{failed}: {cause}", f"check the box's disk, remove {_ROOT}, and try again", 1)
