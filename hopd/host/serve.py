"""hopd serve"""

from collections.abc import Callable

from hopd.host.parameters import Configured
from hopd.settings import Address, Settings


async def serve(*, settings: Configured) -> None:
    """Run the daemon in the foreground."""
    await run_daemon(settings)


async def run_daemon(settings: Settings, on_ready: Callable[[Address, str], None] | None = None) -> None:
    """`on_ready` is given the address that ssh connects to, and the host key's fingerprint."""
    from hopd.host import daemon  # It takes seconds to import, which the other commands need not pay.

    await daemon.run(settings, on_ready)
