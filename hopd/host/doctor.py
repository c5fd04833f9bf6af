"""The `hopd doctor` command.

Each check returns a description of what it found, or raises an error whose hint is the fix.
"""

import filecmp
import os
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, TypedDict

import psutil
from cryptography import x509

from box_guest.protocol.text import line
from hopd.catalog.requirements import check_can_build
from hopd.core.errors import HopdError
from hopd.core.sizes import format_size
from hopd.doors import rendering
from hopd.drivers import Cluster
from hopd.drivers.sockets import connect_to
from hopd.fleet.base.names import DEFAULT_IMAGE
from hopd.fleet.guards.disk_guard import RESERVE
from hopd.host import preflight
from hopd.host.catalog import catalog_of
from hopd.host.listeners import check_addresses_are_free
from hopd.host.parameters import Configured, Json
from hopd.settings import Settings, can_be_overheard
from hopd.store.inspection import check_access, check_integrity, check_state, count_users
from hopd.store.layout import Layout
from hopd.store.sealing import successor_of
from hopd.system.confinement import OWN_BUBBLEWRAP
from hopd.system.confinement_check import check_confinement, command_to_copy_bubblewrap
from hopd.system.programs import find_program

_CERTIFICATE_WARNING_DAYS = 14


_Check = Callable[[Settings], Awaitable[str]]


class _Finding(TypedDict):
    check: str
    verdict: Literal["ok", "caution", "fault"]
    found: str
    fix: str


class CautionError(HopdError):
    """A finding that does not fail the command: hopd works, but not as well as it could."""


async def doctor(*, json: Json = False, settings: Configured) -> None:
    """Check this host, and give the fix for each fault. It names the isolation in force, and changes nothing."""
    check_access(Layout(settings.state_dir))
    checks: dict[str, _Check] = {
        "programs": _programs,
        "sandbox": _confinement,
        "build": _build,
        "images": _images,
        "isolation": _isolation,
        "state": _state,
        "users": _users,
        "disk": _disk,
        "daemon": _daemon,
        "web": _web,
        "files": _files,
    }
    findings = []
    for name, check in checks.items():
        finding = await _run_check(name, check, settings)
        findings.append(finding)
        if not json:
            _print_line(f"{finding['verdict']:8}{name:11}", finding["found"])
            if finding["fix"]:
                _print_line(f"{'fix: ':>19}", finding["fix"])
    if json:
        sys.stdout.write(rendering.as_json(findings))
    faults = [finding for finding in findings if finding["verdict"] == "fault"]
    if faults:
        raise HopdError(f"{len(faults)} of the checks failed", "apply the fixes, and run hopd doctor again")


async def _run_check(name: str, check: _Check, settings: Settings) -> _Finding:
    try:
        return _Finding(check=name, verdict="ok", found=await check(settings), fix="")
    except CautionError as error:
        return _Finding(check=name, verdict="caution", found=error.message, fix=error.hint)
    except HopdError as error:
        return _Finding(check=name, verdict="fault", found=error.message, fix=error.hint)
    except OSError as error:
        problem = f"{error.filename}: {error.strerror}"
        return _Finding(check=name, verdict="fault", found=problem, fix="check the path and its owner")


def _print_line(label: str, text: str) -> None:
    print(rendering.wrapped(label, line(text), rendering.USUAL_WIDTH), end="", flush=True)


async def _programs(_: Settings) -> str:
    preflight.check_programs()
    return ", ".join(preflight.PROGRAMS)


async def _confinement(_: Settings) -> str:
    check_confinement()
    if OWN_BUBBLEWRAP.exists() and not filecmp.cmp(OWN_BUBBLEWRAP, find_program("bwrap")):
        raise CautionError(f"{OWN_BUBBLEWRAP} has missed an update of bubblewrap", command_to_copy_bubblewrap())
    return "bubblewrap can confine QEMU and the /wrk server"


async def _build(settings: Settings) -> str:
    catalog = catalog_of(settings)
    unbuilt = [recipe for recipe in catalog.recipes.values() if catalog.state(recipe) != "built"]
    try:
        check_can_build(unbuilt or [catalog.recipe(DEFAULT_IMAGE)], catalog.folder)
    except HopdError as error:
        if unbuilt:
            raise
        raise CautionError(f"this user could not build the images again: {error.message}", error.hint) from None
    return "this host has the programs, keys, namespaces and room that building the images needs"


async def _images(settings: Settings) -> str:
    catalog = catalog_of(settings)
    states = {name: catalog.state(recipe) for name, recipe in catalog.recipes.items()}
    summary = ", ".join(f"{name} is {state}" for name, state in states.items())
    if set(states.values()) == {"not built"}:
        raise HopdError(summary, "hopd catalog build")
    if set(states.values()) != {"built"}:
        raise CautionError(summary, "hopd catalog build")
    return summary


async def _isolation(settings: Settings) -> str:
    catalog = catalog_of(settings)
    current_builds = (catalog.current(recipe) for recipe in catalog.recipes.values())
    image = next((build for build in current_builds if build), None)
    with tempfile.TemporaryDirectory() as folder:
        driver = preflight.configured_driver(settings, Path(folder))
        driver.check_host()
        if isinstance(driver, Cluster):  # Preparing a cluster would disturb a daemon that is running.
            return f"{driver.capabilities.isolation}; the daemon tries the cluster when it starts"
        readiness = await driver.prepare(image)
    if readiness.notice:
        raise CautionError(f"{readiness.isolation}: {readiness.notice}", "use --driver vm on a host with KVM")
    return readiness.isolation


async def _state(settings: Settings) -> str:
    layout = Layout(settings.state_dir)
    check_state(layout)
    if not layout.database.exists():
        return f"{layout.root} will be made at the first start"
    check_integrity(layout, layout.database)
    for path in (layout.database, layout.sealing_key, layout.host_key, layout.authority):
        if path.exists() and path.stat().st_mode & 0o077:
            raise HopdError(f"others may read {path}", f"chmod 600 {path}")
    if successor_of(layout.sealing_key).exists():
        raise CautionError("a rotation of the key was cut short", "hopd rotate-key")
    return f"{layout.root} is sound, and its key opens it"


async def _users(settings: Settings) -> str:
    users, admins = count_users(Layout(settings.state_dir))
    if not admins:
        raise CautionError(
            "there is no admin" if users else "nobody can log in",
            "hopd user add NAME --key ~/.ssh/id_ed25519.pub --admin",
        )
    return f"{users} can log in"


async def _disk(settings: Settings) -> str:
    nearest = next(path for path in (settings.state_dir, *settings.state_dir.parents) if path.exists())
    if not os.access(nearest, os.W_OK):
        raise HopdError(f"this user cannot write to {nearest}", "run as its owner, or choose another --state-dir")
    free = shutil.disk_usage(nearest).free
    memory = psutil.virtual_memory().total
    summary = f"{format_size(free)} of disk is free, and the host has {format_size(memory)} of memory"
    if free < 2 * RESERVE:
        error_type = HopdError if free < RESERVE else CautionError
        raise error_type(summary, "free some space; hopd gc --dry-run may find some")
    return summary


async def _daemon(settings: Settings) -> str:
    with suppress(OSError), connect_to(Layout(settings.state_dir).control):
        return "running"
    check_addresses_are_free(settings)
    return f"not running; {settings.ssh_listen} and {settings.http_listen} are free"


async def _web(settings: Settings) -> str:
    if preflight.check_tls(settings) and settings.tls_cert:
        end = x509.load_pem_x509_certificate(settings.tls_cert.read_bytes()).not_valid_after_utc
        days_left = (end - datetime.now(UTC)).days
        if days_left < _CERTIFICATE_WARNING_DAYS:
            error_type = HopdError if days_left < 0 else CautionError
            raise error_type(f"the certificate ends on {end:%Y-%m-%d}", "renew it, and send the daemon SIGUSR2")
        return f"TLS, with a certificate until {end:%Y-%m-%d}"
    url = settings.public_url or f"http://{settings.http_listen}"
    if can_be_overheard(url):
        raise CautionError(f"{url} is plain HTTP, where logins can be overheard", "use --tls-cert, or a reverse proxy")
    return url


async def _files(settings: Settings) -> str:
    preflight.check_files(settings)
    return "the prices and authorities can be read"
