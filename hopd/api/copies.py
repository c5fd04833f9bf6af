"""Forks, snapshots and images: the things that new boxes are copies of."""

from typing import Annotated

from hopd.api.fields import NOT_OVER_MCP, Argument, BoxName, Names, Reply, Request
from hopd.api.vocabulary import Moment


class Fork(Request):
    """Copy a running box, memory and disk"""

    box: BoxName
    names: Annotated[Names, Argument("NAME")] = []
    """A name for each copy."""


class SaveSnapshot(Request):
    """Keep a copy of a box as it is now"""

    box: BoxName
    name: Annotated[str, Argument()]
    """The snapshot's name."""


class ListSnapshots(Request):
    """List your snapshots"""


class RemoveSnapshot(Request):
    """Remove a snapshot; boxes made from it go on"""

    name: Annotated[str, Argument()]
    """The snapshot's name."""


class SnapshotView(Reply):
    name: str
    box: str
    workspace: str
    image: str
    size: str
    created_at: Moment


ImageName = Annotated[str, Argument()]


class ListImages(Request):
    """List the images that boxes are made from"""


class ImageOptions(Request):
    agent_cli: str | None = None
    """The image's agent: claude-code, which is the default, or codex or opencode."""


class NewImageOptions(ImageOptions):
    name: ImageName
    """The image's name. One of yours that has it is replaced."""
    shared: Annotated[bool, NOT_OVER_MCP] = False
    """Offer the image to every user. Only admins may."""


class PullImage(NewImageOptions):
    """Make an image of one in an OCI registry"""

    reference: Annotated[str, Argument()]
    """Such as python:3.13, or ghcr.io/me/app:1."""


class BuildImage(NewImageOptions):
    """Build a Dockerfile or a devcontainer.json"""

    file: str | None = None
    """The Dockerfile or devcontainer.json, if not the usual one."""
    repo: str | None = None
    """Build from this URL or repository in /wrk, and not from a tar."""
    ref: str | None = None
    """The repository's branch, tag or commit."""


class SaveImage(ImageOptions):
    """Make an image of a box's disk"""

    box: BoxName
    name: ImageName
    """The image's name. One of yours that has it is replaced."""


class RemoveImage(Request):
    """Remove an image. Its boxes go on"""

    name: ImageName
    """The image's name."""


class BuiltInImage(Reply):
    name: str
    aliases: list[str]
    agent: str | None
    description: str
    built: bool
    state: str


class OwnImage(BuiltInImage):
    shared: bool
    workspace: str | None
    """The only workspace whose boxes may use it. An image that was saved from a box has one."""
    size: int
