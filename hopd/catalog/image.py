"""An image as a driver sees it. It stands apart from the recipes, so that a node need not import them."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Image:
    """One finished build."""

    name: str
    build: str
    folder: Path

    @property
    def disk(self) -> Path:
        return self.folder / "root.ext4"

    @property
    def boot(self) -> Path:
        """Holds `vmlinux`, `busybox`, and `modules/`, whose names sort in loading order."""
        return self.folder / "boot"
