"""Decides whether a fetch or a copy is answered by the box, from its task's saves, or by both."""

from contextlib import AsyncExitStack
from functools import partial

from box_guest.protocol.requests import RunCommand
from hopd.api.vocabulary import State
from hopd.core.errors import NotFoundError, RefusedError, UnavailableError
from hopd.doors.rendering import news_text
from hopd.doors.ssh import git_fetch, shell
from hopd.doors.ssh.asyncssh_private import serve_sftp
from hopd.doors.ssh.outputs import OutputServer
from hopd.doors.ssh.session import Session
from hopd.fleet.accounts.principal import Principal
from hopd.fleet.fleet import Fleet
from hopd.store.records import Box


async def fetch(fleet: Fleet, who: Principal, box: Box, session: Session, command: str) -> int | str:
    """Serves a git command that only reads, and returns its exit status.

    This takes the box rather than its name, so that no new box is made if this one is removed meanwhile.
    """

    def tell(news: str) -> None:
        session.complain(news_text(news))

    fleet.audit.note(who, "ssh", "fetch", box.name)
    connect = partial(fleet.boxes.connect, who, box, tell, only_reads=True)
    saves = await _saves_to_fetch(fleet, who, box, session, command)
    if saves is None:
        async with connect() as connection:
            return await shell.run(connection, session, RunCommand(op="command", command=command, env={}), {})
    async with AsyncExitStack() as held:
        if not await fleet.saved.has_no_machine_to_ask(who, box):
            try:
                connection = await held.enter_async_context(connect())
            except (UnavailableError, RefusedError) as error:
                tell(f"{error.message}; these are its saves")
            else:
                return await saves.serve_with_the_box(connection, command)
    await saves.serve_saves()
    return 0


async def _saves_to_fetch(
    fleet: Fleet, who: Principal, box: Box, session: Session, command: str
) -> git_fetch.Fetch | None:
    """Returns a fetch of the saved repository that the command asks for, or None if only the box can answer."""
    folder = git_fetch.fetched_folder(command)
    if folder is None:
        return None
    try:
        return git_fetch.Fetch(fleet, who, box, await fleet.saved.repository(who, box, folder), session)
    except NotFoundError:
        if box.state is State.ARCHIVED:
            raise
        return None


async def serve_outputs(fleet: Fleet, who: Principal, name: str, session: Session) -> bool:
    """Serves a task's saved outputs to a login that asks for SFTP, if its box has no machine to ask.

    Returns False if it served nothing. The login should then lead to a machine, as any other login does.
    """
    try:
        box = await fleet.boxes.find(who, name)
    except NotFoundError:
        return False
    if not await fleet.saved.has_no_machine_to_ask(who, box):
        return False
    outputs = await fleet.saved.outputs(who, box)
    if not outputs:
        return False
    fleet.audit.note(who, "ssh", "read outputs", box.name)
    read_attempt = partial(fleet.saved.contents_of_outputs, who, box)
    await serve_sftp(OutputServer(session.channel, box.name, outputs, read_attempt), session)
    return True
