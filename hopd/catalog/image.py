"""An image as a driver sees it. It stands apart from the recipes, so that a node need not import them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Image:
    """One finished build."""

    name: str
    build: str
    folder: Path
    tools_folder: Path | None = None
    """The folder of the tools that go with this image. If None, it is `tools` inside `folder`."""

    @property
    def disk(self) -> Path:
        return self.folder / "root.ext4"

    @property
    def tar(self) -> Path:
        """The tar that a user's image has in place of `disk`, if it was made for containers. Treat it as hostile."""
        return self.folder / "root.tar"

    @property
    def boot(self) -> Path:
        """The folder that holds `vmlinux`, `busybox`, and `modules/`, whose names sort in loading order.

        A box that is given the tools boots from the tools' `boot` folder instead, since the rest of that kernel's
        modules are on the tools' disk.
        """
        return self.folder / "boot"

    @property
    def tools(self) -> "Image | None":
        """hopd's own programs, which a box mounts read-only at `TOOLS_MOUNT`. Builds of earlier releases have none."""
        folder = self.tools_folder or self.folder / "tools"
        if self.tools_folder or folder.is_dir():
            return Image("tools", self.build, folder.resolve())
        return None
