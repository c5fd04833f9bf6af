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
        """Splits a box's `build` into its parts. Returns None if it names the build of a recipe."""
        parts = build.split(".")
        return cls(*parts) if len(parts) == len(cls._fields) else None


def new_image_id(user_id: int) -> str:
    """Returns a new id for a user's image, which is also the name of the image's folder.

    The id starts with the user's, because the folder can outlast its record and still counts against that user's quota.
    """
    return f"{user_id}-{secrets.token_hex(6)}"
