"""The provider behind `dcode --sandbox hopd`. deepagents-code finds it by its entry point.

dcode ends its server with a signal, which skips the server's own call to `delete`. So a box that is made for dcode has
a lease: `delete_after`, renewed for as long as a dcode uses it.
"""

import asyncio
from contextlib import AsyncExitStack, suppress
from functools import cached_property
from typing import Any

from deepagents_code.integrations.sandbox_provider import SandboxNotFoundError, SandboxProvider, SandboxProviderMetadata

from hopd.client import AsyncBox, AsyncHopd, HopdError, NotFoundError
from hopd.client._box import READY_TIMEOUT
from hopd.client._portal import run_blocking
from hopd.deepagents._sandbox import HOME, HopdSandbox

_LABEL = {"made-by": "dcode"}
_LEASE = 86400
_renewals: set[asyncio.Task[None]] = set()


class HopdProvider(SandboxProvider):  # type: ignore[misc]  # deepagents-code is not installed where types are checked.
    """Makes, finds and deletes boxes for dcode.

    The parameters in dcode's configuration are the options of `HopdSandbox.create`.
    """

    @cached_property
    def _hopd(self) -> AsyncHopd:
        return AsyncHopd()

    @property
    def metadata(self) -> SandboxProviderMetadata:
        return SandboxProviderMetadata(name="hopd", working_dir=HOME, supports_snapshot_name=True)

    def get_or_create(
        self, *, sandbox_id: str | None = None, snapshot: str | None = None, **options: Any
    ) -> HopdSandbox:
        options = {"delete_after": _LEASE, **options}
        if snapshot:
            options["from_snapshot"] = snapshot
        if sandbox_id is None:
            return run_blocking(self._create(options))
        return run_blocking(self._reattach(sandbox_id, options))

    def delete(self, *, sandbox_id: str, **_: Any) -> None:
        with suppress(NotFoundError):
            box = run_blocking(self._hopd.boxes.get(sandbox_id))
            run_blocking(box.delete())

    async def _create(self, options: dict[str, Any]) -> HopdSandbox:
        options["labels"] = {**(options.get("labels") or {}), **_LABEL}
        async with AsyncExitStack() as stack:
            sandbox = await HopdSandbox._open(stack, client=self._hopd, **options)
            stack.pop_all()
        _keep_leased(sandbox._box, options["delete_after"])
        return sandbox

    async def _reattach(self, reference: str, options: dict[str, Any]) -> HopdSandbox:
        try:
            box = await self._hopd.boxes.get(reference)
        except NotFoundError as error:
            raise SandboxNotFoundError(str(error)) from error
        made_by_dcode = _LABEL.items() <= box.info.labels.items()
        if made_by_dcode:
            _keep_leased(box, options["delete_after"])
        await box.wait_until_ready(options.get("ready_timeout", READY_TIMEOUT))
        return HopdSandbox(box, **{key: options[key] for key in ("workdir", "timeout", "shell") if key in options})


def _keep_leased(box: AsyncBox, lease: float | None) -> None:
    """Renews the box's lease in the background, until the box is gone or this process ends."""

    async def renew(seconds: float) -> None:
        while True:
            try:
                await box._postpone_deletion(seconds)  # A fork has the label too, but no lease.
            except NotFoundError:
                return
            except HopdError:
                pass  # The daemon may be back before the lease is up.
            await asyncio.sleep(seconds / 10)

    if lease:
        renewal = asyncio.create_task(renew(lease))
        _renewals.add(renewal)
        renewal.add_done_callback(_renewals.discard)
