"""usage: box-guest first_push git [OPTIONS] receive-pack .

Run by git-receive-pack, in a repository that has no refs. A server must name its hash function before the client says
which one it has. So this offers both, and makes the repository a SHA-256 one if that is what the client then sends.
"""

import os
import re
import subprocess
import sys
import threading
from contextlib import suppress
from typing import IO

from box_guest.protocol.failure import CommandError
from box_guest.protocol.pkt_lines import FLUSH, data_size, pkt_line

_SHA1 = b" object-format=sha1"
_SHA256 = b" object-format=sha256"
_BEGINS_WITH_A_SHA256_ID = re.compile(rb"(shallow )?[0-9a-f]{64}")
_PIECE = 1 << 16


def run(words: list[str]) -> int:
    *receive_pack, repository = words
    if not _is_blank():
        os.execvp(words[0], words)
    advertising = subprocess.run([*receive_pack, "--advertise-refs", repository], stdout=subprocess.PIPE)
    if advertising.returncode:
        return advertising.returncode
    sys.stdout.buffer.write(_offering_both(advertising.stdout))
    sys.stdout.buffer.flush()
    header = _read(4)
    if header in (b"", FLUSH):  # The client has nothing to push, or has given up.
        return 0
    try:
        first_line = _read(data_size(header) or 0)
    except ValueError as error:
        raise CommandError(str(error), "use git push", 1) from None
    if _BEGINS_WITH_A_SHA256_ID.match(first_line):
        # The repository is not made anew, since git-lfs has by now sent its large files there.
        for key, value in (("core.repositoryFormatVersion", "1"), ("extensions.objectFormat", "sha256")):
            subprocess.run(["git", "config", key, value], check=True)
    # With --stateless-rpc, git does not list its refs a second time.
    receiving = subprocess.Popen([*receive_pack, "--stateless-rpc", repository], stdin=subprocess.PIPE)
    threading.Thread(target=_pass_on, args=(header + first_line, receiving.stdin), daemon=True).start()
    return receiving.wait()


def _is_blank() -> bool:
    """Returns whether nothing in the repository depends on its hash function."""
    if not os.path.isdir(".git/refs/heads") or os.path.exists(".git/index"):
        return False
    return not any(files for _, _, files in os.walk(".git/objects"))


def _offering_both(advertisement: bytes) -> bytes:
    """Adds SHA-256 to the capabilities. Git's protocol allows several formats, of which the first is the listing's."""
    lines = []
    while size := data_size(advertisement[:4]):
        line = advertisement[4 : 4 + size]
        # From a SHA-256 repository, git 2.39 refuses the usual stand-in for a first ref, whose id is a SHA-1.
        # A .have line carries the capabilities as well, and a client ignores one whose object it lacks.
        line = line.replace(b" capabilities^{}\0", b" .have\0")
        lines.append(pkt_line(line.replace(_SHA1, _SHA1 + _SHA256)))
        advertisement = advertisement[4 + size :]
    return b"".join(lines) + advertisement


def _read(size: int) -> bytes:
    """Reads that much of stdin, or less at its end. It uses no buffer, so that `_pass_on` finds all the rest."""
    data = b""
    while len(data) < size and (more := os.read(0, size - len(data))):
        data += more
    return data


def _pass_on(already_read: bytes, target: IO[bytes]) -> None:
    """Copies the client's request to git, until either of them stops."""
    with suppress(OSError), target:
        data = already_read
        while data:
            target.write(data)
            target.flush()
            data = os.read(0, _PIECE)
