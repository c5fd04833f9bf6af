"""hopd from Python, over SSH. `Hopd` and `AsyncHopd` have the same methods.

with Hopd("host:2222") as hopd, hopd.boxes.create() as box:
    print(box.exec("uname -a").output)
"""

from hopd.client._box import AsyncBox
from hopd.client._client import AsyncHopd
from hopd.client._errors import (
    AuthenticationError,
    HopdError,
    HostKeyError,
    InvalidRequestError,
    NotFoundError,
    PermissionDeniedError,
    SandboxUnavailableError,
    TimedOutError,
)
from hopd.client._models import (
    Applied,
    Ask,
    BoxDetail,
    BoxInfo,
    CapInfo,
    Chunk,
    EndpointInfo,
    Ensured,
    Event,
    ExecResult,
    ForgeInfo,
    HomeInfo,
    ImageInfo,
    ProjectInfo,
    ScheduleInfo,
    SecretInfo,
    SessionInfo,
    SnapshotInfo,
    TrashedBox,
)
from hopd.client._options import BoxOptions
from hopd.client._process import AsyncProcess
from hopd.client._sessions import AsyncSession
from hopd.client._sync import Box, Hopd, Process, Session

__all__ = [
    "Applied",
    "Ask",
    "AsyncBox",
    "AsyncHopd",
    "AsyncProcess",
    "AsyncSession",
    "AuthenticationError",
    "Box",
    "BoxDetail",
    "BoxInfo",
    "BoxOptions",
    "CapInfo",
    "Chunk",
    "EndpointInfo",
    "Ensured",
    "Event",
    "ExecResult",
    "ForgeInfo",
    "HomeInfo",
    "Hopd",
    "HopdError",
    "HostKeyError",
    "ImageInfo",
    "InvalidRequestError",
    "NotFoundError",
    "PermissionDeniedError",
    "Process",
    "ProjectInfo",
    "SandboxUnavailableError",
    "ScheduleInfo",
    "SecretInfo",
    "Session",
    "SessionInfo",
    "SnapshotInfo",
    "TimedOutError",
    "TrashedBox",
]
