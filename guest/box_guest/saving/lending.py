"""Serves a fetch that wants both this repository's own commits and saved ones that it does not have."""

import os
import subprocess
import sys
import tempfile

from box_guest.saving.git import Git


def serve_with_a_lent_pack(folder: str, size: int, command: str) -> int:
    """Reads the pack from stdin, and leaves the rest of that to the client's command. The repository is not changed."""
    pack = bytearray()
    while len(pack) < size and (more := os.read(sys.stdin.fileno(), min(size - len(pack), 1 << 20))):
        pack += more
    (own,) = Git(folder).lines("rev-parse", "--path-format=absolute", "--git-path", "objects")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as lent:
        stores = {"GIT_OBJECT_DIRECTORY": lent, "GIT_ALTERNATE_OBJECT_DIRECTORIES": own}
        Git(folder, env=stores).raw("index-pack", "--stdin", "--fix-thin", stdin=bytes(pack))
        return subprocess.call(["sh", "-c", command], env=os.environ | {"GIT_ALTERNATE_OBJECT_DIRECTORIES": lent})
