"""The `container` driver: each box is a runc container. It shares the host's kernel."""

from hopd.drivers.container.driver import ContainerDriver

__all__ = ["ContainerDriver"]
