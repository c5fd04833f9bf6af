"""Finds drivers by entry point."""

from importlib.metadata import entry_points

from hopd.drivers.protocol import Driver, DriverConfig
from hopd.errors import UsageError, suggest


def driver_names() -> list[str]:
    return sorted(entry_points(group="hopd.drivers").names)


def load_driver(name: str, config: DriverConfig) -> Driver:
    names = driver_names()
    if name not in names:
        raise UsageError(f"there is no driver {name!r}", suggest(name, names, f"the drivers are {', '.join(names)}"))
    driver: Driver = entry_points(group="hopd.drivers")[name].load()(config)
    return driver
