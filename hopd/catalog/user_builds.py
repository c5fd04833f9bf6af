"""How a box's record names the build of a user's image: the image, its agent, and the build of hopd's tools."""

import secrets
from typing import NamedTuple


class UserBuild(NamedTuple):
    image_id: str
    agent: str
    tools: str

    def __str__(self) -> str:
        return ".".join(self)

    @classmethod
    def parse(cls, build: str) -> "UserBuild | None":
        """None for the build of a recipe."""
        return cls(*parts) if len(parts := build.split(".")) == len(cls._fields) else None


def new_image_id(user_id: int) -> str:
    """Its folder can outlast its record, and still counts against that user's quota."""
    return f"{user_id}-{secrets.token_hex(6)}"
