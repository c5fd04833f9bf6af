"""Serves a workspace's folder to a box, as /wrk.

The box may send any SFTP at all, and no path in it is checked. OpenSSH's sftp-server simply runs where that folder
is all there is to find.
"""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, ByteSendStream

from box_guest.streams import Stream, StreamClosedError
from hopd.linux import file_in_memory
from hopd.programs import find_program
from hopd.sandbox import chown_to_sandbox, confine, confined_user, files_of
from hopd.tasks import task_group

_EXIT_TIMEOUT = 10


async def serve_drive(stream: Stream, folder: Path, takes_writes: bool = True) -> None:
    """Serves SFTP on the stream. Without `takes_writes`, files can still be read and deleted."""
    if not folder.exists():
        folder.mkdir()
        folder.chmod(0o755)
    chown_to_sandbox(folder)
    server = find_program("sftp-server")
    with file_in_memory(f"dev:x:{confined_user()}:{confined_user()}::/wrk:/bin/false\n".encode()) as passwd:
        files = [
            *files_of(server),
            *("--dir", "/etc", "--perms", "0444", "--file", str(passwd.fileno()), "/etc/passwd"),
            *("--dir", "/dev", "--dev-bind", "/dev/null", "/dev/null"),
            *("--bind", str(folder), "/wrk"),
        ]
        process = await anyio.open_process(
            confine([server, "-u", "0", *([] if takes_writes else ["-P", "write,copy-data,mkdir,symlink"])], files),
            stderr=subprocess.DEVNULL,
            env={},
            pass_fds=[passwd.fileno()],
            start_new_session=True,
        )
    assert process.stdin and process.stdout
    try:
        async with task_group() as group:
            group.start_soon(_pass_requests, stream, process.stdin, group.cancel_scope)
            await _pass_replies(process.stdout, stream)
            group.cancel_scope.cancel()
    finally:
        # This server must exit before the next one starts, or its last writes could overwrite newer ones.
        with anyio.move_on_after(_EXIT_TIMEOUT, shield=True) as waiting:
            await process.aclose()
        if waiting.cancelled_caught:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


async def _pass_requests(stream: Stream, server: ByteSendStream, both: anyio.CancelScope) -> None:
    with suppress(StreamClosedError, anyio.BrokenResourceError):
        while data := await stream.read():
            await server.send(data)
    both.cancel()


async def _pass_replies(server: ByteReceiveStream, stream: Stream) -> None:
    with suppress(StreamClosedError, anyio.BrokenResourceError):
        async for data in server:
            await stream.write(data)
