"""The boxes that have been removed, and can still be restored."""

import builtins

from hopd.client._box import AsyncBox
from hopd.client._control import Control, Option
from hopd.client._models import TrashedBox


class AsyncTrash:
    def __init__(self, control: Control) -> None:
        self._control = control

    async def restore(self, box: str, *, name: str | None = None) -> AsyncBox:
        """`box` is an id, or a name, which means the box that was removed last. `name` gives it another."""
        options: dict[str, Option] = {"as": name}
        return AsyncBox(self._control, await self._control.call("trash restore", box, **options))

    async def empty(self, *boxes: str) -> builtins.list[str]:
        """Deletes for good the boxes that are named, or else all. Returns their names."""
        return list((await self._control.call("trash empty", *boxes))["purged"])

    async def list(self) -> builtins.list[TrashedBox]:
        """The box that was removed last comes first."""
        return [TrashedBox._parse(view) for view in await self._control.call("trash ls")]
