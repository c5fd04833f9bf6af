"""What the actions of `box-guest folder` read and write."""

import json
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def reply(description: "dict[str, Any]", *parts: bytes) -> None:
    """Writes a line of JSON to stdout, followed by the parts, end to end."""
    sys.stdout.buffer.writelines([json.dumps(description).encode(), b"\n", *parts])
    sys.stdout.buffer.flush()


def read_save() -> "tuple[dict[str, Any], list[bytes]]":
    """Reads a save's description and parts from stdin. The daemon leaves out the first two parts, the patches."""
    description = json.loads(sys.stdin.buffer.readline())
    return description, [sys.stdin.buffer.read(size) for size in description["sizes"][2:]]
