"""Finds drivers by entry point."""

from dataclasses import asdict
from importlib.metadata import entry_points
from typing import Any

from hopd.core.errors import HopdError, UsageError, suggest
from hopd.drivers.protocol import Driver, DriverConfig, Readiness


def driver_names() -> list[str]:
    return sorted(entry_points(group="hopd.drivers").names)


def load_driver(name: str, config: DriverConfig) -> Driver:
    names = driver_names()
    if name not in names:
        raise UsageError(f"there is no driver {name!r}", suggest(name, names, f"the drivers are {', '.join(names)}"))
    driver_class = entry_points(group="hopd.drivers")[name].load()
    driver: Driver = driver_class(config)
    return driver


def describe_drivers(config: DriverConfig, in_use: str, readiness: Readiness) -> list[dict[str, Any]]:
    """Lists the drivers as "supported" (by this release), "available" (on this host) or "ready" (in use)."""
    listing = []
    for name in driver_names():
        driver = load_driver(name, config)
        state = "available"
        note = ""
        capabilities = asdict(driver.capabilities)
        isolation = capabilities.pop("isolation")
        try:
            driver.check_host()
        except HopdError as error:
            state = "supported"
            note = str(error)
        if name == in_use:
            state = "ready"
            isolation = readiness.isolation
            note = readiness.notice
        listing.append(
            {"name": name, "state": state, "isolation": isolation, "capabilities": capabilities, "note": note}
        )
    return listing
