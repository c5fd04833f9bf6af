"""Installs conda-forge packages into a folder that will be /opt/conda-forge in an image."""

import asyncio
from pathlib import Path

from hopd.core.errors import HopdError

PREFIX = Path("/opt/conda-forge")
_OLDEST_GLIBC = "2.36"


def install(packages: tuple[str, ...], channel: str, target: Path, cache: Path) -> None:
    try:
        asyncio.run(_install(packages, channel, target, cache))
    except Exception as error:  # The library's errors share no base class.
        raise HopdError(
            f"could not fetch {', '.join(packages)} from conda-forge",
            "check this host's network, or name a mirror with --conda-mirror",
            detail=str(error),
        ) from error


async def _install(packages: tuple[str, ...], channel: str, target: Path, cache: Path) -> None:
    import rattler  # This import is late because rattler is large, and the daemon never needs it.

    virtual_packages = [
        rattler.GenericVirtualPackage(rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0"))
        for name, version in (("__glibc", _OLDEST_GLIBC), ("__unix", "0"))
    ]
    records = await rattler.solve(
        [channel],
        packages,
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        platforms=["linux-64", "noarch"],
        virtual_packages=virtual_packages,
    )
    await rattler.install(
        records, target, cache_dir=cache / "packages", alternative_target_prefix=PREFIX, show_progress=False
    )
