"""Builds an agent's pack: the archive from which a box gets that agent if its image lacks it.

Each program in a pack is pointed at the loader and the libraries of hopd's tools, so it runs in any image.
"""

import fcntl
import shutil
import subprocess
from collections.abc import Callable
from pathlib import Path

from box_guest.agents.manifests import DEFAULT_AGENT, Manifest
from box_guest.agents.packs import HELPERS
from box_guest.protocol import TOOLS_MOUNT
from hopd.catalog import conda, npm
from hopd.catalog.builds import Catalog
from hopd.catalog.recipes import package_of, tools_recipe
from hopd.core.errors import HopdError
from hopd.system.files import sync
from hopd.system.programs import find_program

_NODE = "nodejs 24.*"
_LIBRARIES = f"{TOOLS_MOUNT}/lib"
_LOADER = f"{_LIBRARIES}/ld-linux-x86-64.so.2"


def build(catalog: Catalog, agents: list[Manifest], channel: str, say: Callable[[str], None]) -> None:
    home = catalog.pack(agents[0]).parent
    home.mkdir(parents=True, exist_ok=True)
    with open(home / ".lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        home.chmod(0o755)  # Another user's daemon may share the images.
        scratch = home / ".building"
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            packages = (_NODE, *(package for agent in agents for package in agent.helpers.values()))
            say(f"fetching {', '.join(packages)} from conda-forge")
            conda.install(packages, channel, scratch / "conda", scratch / "cache")
            for agent in agents:
                say(f"packing {agent.name} {agent.version}")
                _build_one(catalog, agent, scratch)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _build_one(catalog: Catalog, agent: Manifest, scratch: Path) -> None:
    programs = scratch / "conda/bin"
    folder = scratch / agent.name
    if agent.name == DEFAULT_AGENT:
        # The tools have a copy whose own loader has been changed. It starts itself again, which no script would see.
        disk = catalog.require(tools_recipe()).folder / agent.name / "root.ext4"
        folder.mkdir()
        _run(find_program("debugfs"), "-R", f'dump /agent/{agent.program} "{folder / agent.program}"', disk)
        (folder / agent.program).chmod(0o755)
    else:
        npm.unpack(package_of(agent), programs, scratch, folder)
        if not agent.is_static:
            _wrap(folder / agent.program)
    (folder / HELPERS).mkdir()
    for command in agent.helpers:
        _wrap(Path(shutil.copy(programs / command, folder / HELPERS)))
    pack = catalog.pack(agent)
    archive = scratch / "pack.tar"
    _run("tar", "-cf", archive, "--owner=0", "--group=0", "--mode=u+w,go=rX", "-C", folder, ".")
    shutil.rmtree(folder)
    archive.chmod(0o444)
    sync(archive)
    archive.replace(pack)
    sync(pack.parent)


def _wrap(program: Path) -> None:
    """Puts a script in the program's place, which hands the program to the loader."""
    program.rename(f"{program}.real")
    program.write_text(f'#!{TOOLS_MOUNT}/bin/sh\nexec {_LOADER} --library-path {_LIBRARIES} "$0.real" "$@"\n')
    program.chmod(0o755)


def _run(*argv: str | Path) -> None:
    done = subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, errors="replace")
    if done.returncode != 0:
        raise HopdError("an agent could not be packed", "mend what the lines below name", detail=done.stderr[-2000:])
