"""Carries out the operations of `hopd.api.table`, the same way for every door.

A door turns what it received into a request with `read_request`, and hands that to `perform`.
"""

from hopd.doors.operations import (
    account,
    batches,
    boxes,
    caps,
    copies,
    endpoints,
    forges,
    people,
    projects,
    runs,
    steering,
    tasks,
    web,
)
from hopd.doors.operations.call import Call, perform, reply_to
from hopd.doors.operations.reading import read_json, read_request

__all__ = [
    "Call",
    "account",
    "batches",
    "boxes",
    "caps",
    "copies",
    "endpoints",
    "forges",
    "people",
    "perform",
    "projects",
    "read_json",
    "read_request",
    "reply_to",
    "runs",
    "steering",
    "tasks",
    "web",
]
