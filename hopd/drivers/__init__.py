"""The driver protocol: how hopd starts, finds and destroys the machine under a box.

A driver is a class registered under the entry-point group `hopd.drivers`. It is built with a `DriverConfig`. It
reports what a user can act on by raising `DriverError`. One whose boxes run on other machines is a `Cluster` too.
"""

from hopd.drivers.cluster import Cluster, Node, NoRoomError, OutOfReachError, Survey
from hopd.drivers.protocol import BoxSpec, Capabilities, Driver, DriverConfig, DriverError, Machine, Readiness

__all__ = [
    "BoxSpec",
    "Capabilities",
    "Cluster",
    "Driver",
    "DriverConfig",
    "DriverError",
    "Machine",
    "NoRoomError",
    "Node",
    "OutOfReachError",
    "Readiness",
    "Survey",
]
