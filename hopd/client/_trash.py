"""The boxes that have been removed, and can still be restored."""

import builtins

from hopd.client._box import AsyncBox
from hopd.client._control import Control
from hopd.client._models import TrashedBox


class AsyncTrash:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def restore(self, box: str, *, name: str | None = None) -> AsyncBox:
        """Brings a box back, perhaps under another `name`. Of several with one name, it is the last one removed."""
        return AsyncBox(self._control, await self._control.call("trash restore", box=box, name=name))

    async def empty(self, *boxes: str) -> builtins.list[str]:
        """Deletes for good the boxes that are named, or else all. Returns their names."""
        return list((await self._control.call("trash empty", box=boxes))["purged"])

    async def list(self) -> builtins.list[TrashedBox]:
        """Lists the boxes in the trash, with the one that was removed last first."""
        return [TrashedBox._parse(view) for view in await self._control.call("trash ls")]
