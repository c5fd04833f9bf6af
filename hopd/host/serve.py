"""hopd serve"""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from hopd.host.parameters import Configured
from hopd.settings import Address, Settings

WhileServing = Callable[[Address, str], AbstractAsyncContextManager[None]]
"""Entered once the daemon is ready, with the address that ssh connects to and the host key's fingerprint."""


async def serve(*, settings: Configured) -> None:
    """Run the daemon in the foreground."""
    await run_daemon(settings)


async def run_daemon(settings: Settings, while_serving: WhileServing | None = None) -> None:
    from hopd.host import daemon  # It takes seconds to import, which the other commands need not pay.

    await daemon.run(settings, while_serving)
