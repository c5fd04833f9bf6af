"""Spending caps."""

from typing import Literal

from hopd.client._control import Control
from hopd.client._models import CapInfo

Per = Literal["day", "month"]


class AsyncCaps:
    """A cap is on all that you spend, unless a `project`, a `token` or, for an admin, a `user` is named."""

    def __init__(self, control: Control) -> None:
        self._control = control

    async def set(
        self, dollars: float, *, per: Per, project: str | None = None, token: str | None = None, user: str | None = None
    ) -> CapInfo:
        cap = await self._control.call("cap set", dollars=dollars, per=per, project=project, token=token, user=user)
        return CapInfo._parse(cap)

    async def delete(
        self, *, per: Per | None = None, project: str | None = None, token: str | None = None, user: str | None = None
    ) -> None:
        """Removes the cap for that period, or else both."""
        await self._control.call("cap rm", per=per, project=project, token=token, user=user)

    async def list(self) -> list[CapInfo]:
        return [CapInfo._parse(cap) for cap in await self._control.call("cap ls")]
