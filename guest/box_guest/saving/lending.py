"""Serves a fetch that wants both this repository's own commits and saved ones that it does not have."""

import os
import subprocess
import sys
import tempfile

from box_guest.saving.git import Git


def serve_with_a_lent_pack(folder: str, size: int, command: str) -> int:
    """Runs the client's command with a pack's objects added to the repository's, and returns its exit status.

    The pack is the first `size` bytes of stdin, and the rest of stdin is left for the command. The pack's objects go
    in a temporary folder, so the repository is not changed.
    """
    pack = bytearray()
    while len(pack) < size:
        piece = os.read(sys.stdin.fileno(), min(size - len(pack), 1 << 20))
        if not piece:
            break
        pack += piece
    (own_objects,) = Git(folder).lines("rev-parse", "--path-format=absolute", "--git-path", "objects")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as lent_objects:
        env = {"GIT_OBJECT_DIRECTORY": lent_objects, "GIT_ALTERNATE_OBJECT_DIRECTORIES": own_objects}
        Git(folder, env=env).raw("index-pack", "--stdin", "--fix-thin", stdin=bytes(pack))
        return subprocess.call(
            ["sh", "-c", command], env=os.environ | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": lent_objects}
        )
