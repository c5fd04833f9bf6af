"""The `hopd serve` command."""

from typing import TYPE_CHECKING

from hopd.host.parameters import Configured
from hopd.settings import Settings

if TYPE_CHECKING:
    from hopd.host.daemon import WhileServing


async def serve(*, settings: Configured) -> None:
    """Run the daemon in the foreground."""
    await run_daemon(settings)


async def run_daemon(settings: Settings, while_serving: "WhileServing | None" = None) -> None:
    # The daemon takes seconds to import, so it is imported here, where `--help` and the other commands never come.
    from hopd.host import daemon

    await daemon.run(settings, while_serving)
