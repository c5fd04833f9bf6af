"""The daemon's process: what it checks, opens and serves, and how it ends."""

import asyncio
import gc
import os
import resource
import signal
import sys
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, nullcontext
from urllib.request import getproxies_environment

import httpx2
import structlog

from hopd.doors.guest.door import GuestDoor
from hopd.doors.ssh.host_key import load_host_key
from hopd.doors.ssh.server import serve_ssh
from hopd.doors.web.server import load_tls, serve_http
from hopd.drivers import Cluster
from hopd.drivers.registry import describe_drivers
from hopd.egress.addresses import PrivateAllowlist
from hopd.egress.authority import Authority, read_certificates
from hopd.egress.dialer import Dialer
from hopd.egress.gateway import Gateway
from hopd.egress.guarded_http import GuardedTransport
from hopd.egress.model_servers import transports_to_makers
from hopd.egress.proxies import Proxies
from hopd.egress.relay import Relay
from hopd.egress.tls import client_context, without_strict_checks
from hopd.egress.webhooks import WebhookSender
from hopd.fleet.accounts.principal import OPERATOR
from hopd.fleet.wiring import FleetConfig, open_fleet
from hopd.forges.connecting import Connector
from hopd.host.catalog import catalog_of
from hopd.host.lending import lend_disks
from hopd.host.listeners import Listeners
from hopd.host.logs import configure_log
from hopd.host.preflight import check_can_serve, configured_driver, driver_config
from hopd.host.signals import RELOAD, Signals
from hopd.host.state import alone_in
from hopd.settings import Address, Settings, can_be_overheard
from hopd.store.layout import Layout
from hopd.system.linux import pass_on_the_use_of_low_ports

log = structlog.get_logger()

_COLLECT_EVERY = 60

WhileServing = Callable[[Address, str], AbstractAsyncContextManager[None]]
"""Makes a context that the daemon enters once it is ready, and leaves when it is told to stop or restart.

The arguments are the address that ssh connects to and the host key's fingerprint.
"""


async def run(settings: Settings, while_serving: WhileServing | None) -> None:
    """Runs the daemon until a signal stops it. On SIGUSR2 the process executes itself anew, and keeps its sockets."""
    signals = Signals()
    _prepare_process()
    configure_log(settings.log_format)
    listeners = Listeners()
    if await _run(settings, listeners, signals, while_serving) == RELOAD:
        log.info("restarting in place")
        listeners.hand_on()
        signals.hand_on()
        pass_on_the_use_of_low_ports()
        os.execv(sys.executable, sys.orig_argv)
    log.info("stopped")


async def _run(
    settings: Settings, listeners: Listeners, signals: Signals, while_serving: WhileServing | None
) -> signal.Signals:
    """Starts every part of the daemon, serves until a signal arrives, and returns that signal."""
    layout = Layout(settings.state_dir)
    catalog = catalog_of(settings)
    driver = configured_driver(settings)
    check_can_serve(settings, driver)
    proxies = Proxies(getproxies_environment())
    dialer = Dialer(PrivateAllowlist(settings.egress_allow_private), proxies)
    extra_authorities = read_certificates(settings.box_ca_file) if settings.box_ca_file else ""
    tls = load_tls(settings)
    with settings.blaming("state_dir"):
        layout.create()
    async with AsyncExitStack() as stack:
        stack.enter_context(alone_in(layout, "stop it, or give this one its own --state-dir"))
        ssh_listener, http_listener = map(stack.enter_context, listeners.listen(settings))
        http_address = Address(Address.parse(settings.http_listen).host, http_listener.getsockname()[1])
        public_url = _public_url(settings, http_address, has_tls=tls is not None)
        ssh_address = Address(Address.parse(settings.ssh_listen).host, ssh_listener.getsockname()[1])
        public_ssh_address = ssh_address.as_clients_know_it(settings.public_url)
        images = [image for recipe in catalog.recipes.values() if (image := catalog.current(recipe))]
        if isinstance(driver, Cluster):
            await stack.enter_async_context(driver.serving())
        readiness = await driver.prepare(images[0] if images else None)

        upstream_tls = without_strict_checks(httpx2.create_ssl_context())
        to_makers = transports_to_makers(settings.model_dump(), proxies, upstream_tls)
        for transport in to_makers.values():
            await stack.enter_async_context(transport)
        to_endpoints = GuardedTransport(dialer, client_context(extra_authorities))
        authority = Authority(layout.authority)
        drivers = describe_drivers(driver_config(settings), settings.driver, readiness)
        config = FleetConfig(
            settings=settings,
            catalog=catalog,
            driver=driver,
            readiness=readiness,
            drivers=drivers,
            authorities=authority.certificate + extra_authorities,
            public_url=public_url,
            ssh=public_ssh_address,
            webhook_sender=WebhookSender(dialer, extra_authorities),
            to_endpoints=to_endpoints,
            connect_to_forge=Connector.guarded(dialer, extra_authorities),
        )
        runtime = await stack.enter_async_context(open_fleet(config))
        gateway = Gateway(to_makers, to_endpoints, settings.model_dump(), catalog.packs(), settings.state_dir)
        relay = Relay(dialer, authority, extra_authorities)
        fleet = runtime.fleet
        guest_door = GuestDoor(fleet, gateway, relay)
        await runtime.start(guest_door.serve)
        host_key = load_host_key(layout.host_key)
        ssh_door = await stack.enter_async_context(serve_ssh(fleet, ssh_listener, host_key))
        guest_door.lead_to(ssh_door)
        await stack.enter_async_context(serve_http(fleet, http_listener, tls))

        await stack.enter_async_context(lend_disks(fleet, layout))
        if can_be_overheard(public_url):
            log.warning("the dashboard is on plain HTTP, where logins can be overheard; use --tls-cert, or a proxy")
        if readiness.notice:
            log.warning(readiness.notice)
        if not images:
            log.warning("no image is built yet; run: hopd catalog build")
        if not await fleet.users.describe(OPERATOR):
            log.warning("nobody can log in yet; run: hopd user add NAME --key ~/.ssh/id_ed25519.pub --admin")
        log.info(
            "ready",
            ssh=f"{ssh_address.host}:{ssh_address.port}",
            http=f"{http_address.host}:{http_address.port}",
            isolation=readiness.isolation,
            host_key=host_key.get_fingerprint(),
        )
        serving = while_serving(public_ssh_address, host_key.get_fingerprint()) if while_serving else nullcontext()
        async with serving:
            received = await signals.next()
        if received != RELOAD:
            log.info("stopping", boxes=runtime.running_boxes)
            await runtime.shut_down()
    return received


def _public_url(settings: Settings, http_address: Address, *, has_tls: bool) -> str:
    """Returns the configured public URL, or else one made from the address that the HTTP door listens on."""
    name = http_address.public_name
    host = f"[{name}]" if ":" in name else name
    scheme = "https" if has_tls else "http"
    url = settings.public_url or f"{scheme}://{host}:{http_address.port}"
    return url.rstrip("/")


def _collect_garbage_regularly() -> None:
    """With the daemon's threshold, Python can go half an hour without a full collection, while old cycles pile up."""
    gc.collect()
    asyncio.get_running_loop().call_later(_COLLECT_EVERY, _collect_garbage_regularly)


def _prepare_process() -> None:
    os.umask(0o077)
    # The imported modules are never freed, and each full collection would stall the daemon to look through them.
    gc.freeze()
    # With Python's threshold of 700, the records of one large reply outlive two collections. They then count as old,
    # which brings on a full collection every few replies.
    gc.set_threshold(50_000)
    _collect_garbage_regularly()
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    # A core dump would hold secrets.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
