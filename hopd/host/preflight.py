"""What the daemon needs before it starts. `serve`, `quickstart` and `doctor` share these checks."""

import ssl
from pathlib import Path

from hopd.drivers import Driver, DriverConfig
from hopd.drivers.registry import load_driver
from hopd.egress.authority import read_certificates
from hopd.fleet.endpoints.prices import Prices
from hopd.settings import Address, Settings
from hopd.store.inspection import check_state
from hopd.store.layout import Layout
from hopd.system.confinement_check import check_confinement
from hopd.system.programs import find_program

PROGRAMS = ("bwrap", "sftp-server", "setpriv", "tar", "du")


def driver_config(settings: Settings, folder: Path | None = None) -> DriverConfig:
    return DriverConfig(
        folder=folder or Layout(settings.state_dir).driver(settings.driver),
        accel=settings.accel,
        node_driver=settings.node_driver,
        node_listen=Address.parse(settings.node_listen),
        node_address=Address.parse(settings.node_address) if settings.node_address else None,
    )


def configured_driver(settings: Settings, folder: Path | None = None) -> Driver:
    with settings.blaming("driver"):
        return load_driver(settings.driver, driver_config(settings, folder))


def check_can_serve(settings: Settings, driver: Driver) -> None:
    """Raises an error if the daemon could not start on this host. The checks are quick, and change nothing."""
    driver.check_host()
    check_programs()
    check_confinement()
    check_files(settings)
    check_tls(settings)
    check_state(Layout(settings.state_dir))


def check_programs() -> None:
    # This import is slow, and the commands that run no checks should not wait for it.
    from hopd.doors.ssh.asyncssh_private import check_asyncssh

    for name in PROGRAMS:
        find_program(name)
    check_asyncssh()


def check_files(settings: Settings) -> None:
    with settings.blaming("prices_file"):
        Prices(settings.prices_file)
    if settings.box_ca_file:
        with settings.blaming("box_ca_file"):
            read_certificates(settings.box_ca_file)


def check_tls(settings: Settings) -> ssl.SSLContext | None:
    # This import is slow, and the commands that run no checks should not wait for it.
    from hopd.doors.web.server import load_tls

    with settings.blaming("tls_cert", "tls_key"):
        return load_tls(settings)
