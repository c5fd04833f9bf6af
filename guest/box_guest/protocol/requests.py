"""The requests that open streams on the link: the daemon's to a box's supervisor, and the supervisor's to the daemon.

A request is a stream's first message. Its result is the message with which the other end closes the stream. The result
is {} unless a docstring says otherwise, and any request can end with {"error": {"code": ..., "message": ...}} instead.

A box that wakes from a suspend keeps the supervisor that it booted with, which may be from an earlier release. So an
op or a key must keep its name and meaning, and the daemon must allow for a supervisor that does not know a new one.

These types are only for mypy. Results have none, since a box can send anything: the daemon validates what it reads.
box-guest's commands must not import this module, because `typing` is slow to import under emulation.
"""

from collections.abc import Sequence
from typing import Literal, NewType, NotRequired, TypedDict, final

from box_guest.protocol.streams import Link, Message

# The daemon's requests to the supervisor. `supervisor/wiring.py` hands each to its handler.


class Identity(TypedDict):
    """What a box is told about itself."""

    hostname: str
    machine_id: str
    """If this differs from the id that the supervisor was last given, the box is a copy."""
    owner: str | None
    authorities: str
    """The certificates that the box is to trust, in PEM."""


class Introduce(Identity):
    """Tells the box who it is and what time it is, and undoes any `Hold`. It is the first request on every link.

    The result is {"release": the hash of the box-guest files that the box has}.
    """

    op: Literal["introduce"]
    entropy: str
    """Random bytes for the kernel's pool, in hex."""
    time: float


class Refresh(TypedDict):
    """Writes this release's box-guest files over the box's own. The supervisor is not restarted. The result is {}."""

    op: Literal["refresh"]
    files: dict[str, str]
    """The text of each file, by its path under box-guest's folder."""


class Measure(TypedDict):
    """Asks how busy the box is.

    The result is {"cpu": the CPU seconds used so far, "processes": the number of the user's processes}.
    """

    op: Literal["measure"]


class Quiesce(TypedDict):
    """Ends the user's processes and writes out the disk. The result, {}, says that the machine may be killed."""

    op: Literal["quiesce"]


class Hold(TypedDict):
    """Syncs the disk and pauses /wrk. The result, {}, says that the machine is ready to be saved."""

    op: Literal["hold"]
    freeze: bool
    """Whether the jobs are stopped too, so that none runs in a copy."""


class Hush(TypedDict):
    """Asks for silence on the link. The result, {}, is the last that the box sends until the daemon speaks again."""

    op: Literal["hush"]


class Release(TypedDict):
    """Undoes `Hold`: resumes /wrk and thaws the jobs. The result is {}."""

    op: Literal["release"]


class TerminalSettings(TypedDict):
    """How to set up a pseudo-terminal."""

    size: Sequence[int]
    """The columns, the rows, and the width and height in pixels."""
    modes: Sequence[Sequence[int]]
    """Pairs of an SSH opcode and its value."""


class Terminal(TerminalSettings):
    """The terminal that an SSH client asks for."""

    type: str
    """The value for TERM."""


class RunCommand(TypedDict):
    """Runs a program as the box's user. The stream carries its input, its output and its errors.

    The program is `argv` if there is one, or else `command` in the user's shell, or else a login shell.

    The daemon may send the notes {"size": a terminal's new size}, {"signal": a name without SIG}, and {"unread": True},
    which closes the program's output. The result is {"exit": its status} or {"signal": the name of what killed it}.
    """

    op: Literal["command"]
    argv: NotRequired[list[str]]
    command: NotRequired[str | None]
    env: dict[str, str]
    terminal: NotRequired[Terminal | None]
    tied: NotRequired[bool]
    """Whether the program's process group is killed if the stream ends first."""


@final
class ConnectToPort(TypedDict):
    """Connects to a TCP port from inside the box.

    The box sends the message {} once it has connected, and the stream then carries the connection.
    """

    op: Literal["connect"]
    host: str
    port: int


@final
class ConnectToPath(TypedDict):
    """Connects to a Unix socket in the box, and replies as for `ConnectToPort`. A relative path starts at the home."""

    op: Literal["connect"]
    path: str


Connect = ConnectToPort | ConnectToPath


class Listen(TypedDict):
    """Listens on a loopback port or a Unix socket, while the stream is open. With neither, it makes an agent's socket.

    The box's first message is {"port": ...} or {"path": ...}, which says where it listens. It then announces each
    connection with {"connection": a number for `Accept`, "peer": [host, port]}.
    """

    op: Literal["listen"]
    port: NotRequired[int]
    path: NotRequired[str]


class Accept(TypedDict):
    """Claims a connection that `Listen` has announced. There is no reply: the stream carries the connection at once."""

    op: Literal["accept"]
    connection: int


class CallEnvd(TypedDict):
    """Calls a method of E2B's envd. `supervisor/envd/methods.py` lists them.

    The method's own request and its replies follow as messages on the stream. An error has one of Connect RPC's codes.
    """

    op: Literal["envd"]
    method: str
    user: NotRequired[str]
    """The user that the call acts for. If it is empty or missing, the sandbox's default user is meant."""
    timeout: NotRequired[float | None]
    """The seconds after which a process that the call starts is killed."""
    env: NotRequired[dict[str, str]]


class JobLaunch(TypedDict):
    """How to start a job."""

    argv: list[str]
    stdin: str
    env: dict[str, str]
    files: dict[str, str]
    """The text of each file, by name, to write into `folder` first."""
    fatal_warning: str
    """Text that stops the job and fails it, if it appears on stderr."""
    folder: str
    cwd: str
    end_of_a_turn: NotRequired[str]
    """If given, stdin stays open for messages until a line of the output matches this pattern."""


class JoinJob(TypedDict):
    """Follows a job, and first starts it if it is new.

    The box sends {"ended_at": a time, or None if the job still runs, "takes_messages": whether it can be told any}, and
    then the job's output. The daemon may send the notes {"acknowledge": an offset} and {"kill": "all" or "leader"}. The
    result is {"exit": the status, "errors": the end of stderr, "oom_kills": a count, "lost_connections": a count}, or
    {"unknown": True} if there is no such job and no `launch`.
    """

    op: Literal["job.join"]
    id: str
    offset: int
    """How many bytes of the output the daemon already has."""
    launch: JobLaunch | None


class TellJob(TypedDict):
    """Writes a message to a job's stdin, once. The result is {"is_told": False if it came too late}."""

    op: Literal["job.tell"]
    id: str
    message_id: str
    text: str
    receipt: str
    """A pattern for the line of output which says that the job has taken the message."""


class ForgetJob(TypedDict):
    """Drops a job whose outcome is on record, and removes its folder. The result is {}, even for an unknown job."""

    op: Literal["job.forget"]
    id: str


RequestToBox = (
    Introduce
    | Refresh
    | Measure
    | Quiesce
    | Hold
    | Hush
    | Release
    | RunCommand
    | Connect
    | Listen
    | Accept
    | CallEnvd
    | JoinJob
    | TellJob
    | ForgetJob
)
LinkToBox = Link[RequestToBox]
"""The daemon's end of a box's link."""


# The supervisor's requests to the daemon. `hopd/doors/guest/requests.py` validates each as it arrives.


class ConnectOut(TypedDict):
    """Connects to a host outside the box, if the box's policy allows it. The stream then carries the connection."""

    op: Literal["connect"]
    host: str
    port: int
    confirm: NotRequired[bool]
    """Whether the daemon first sends the message {}, to say that the connection is accepted."""


RecordKind = Literal["MX", "SRV", "TXT"]


class Resolve(TypedDict):
    """Looks up a name's real DNS records.

    The daemon sends one message, {"records": the data of each in hex, or None if there is no such name}.
    """

    op: Literal["resolve"]
    name: str
    kind: RecordKind


class GetEnvironment(TypedDict):
    """Asks for the variables that the box's services are given. The daemon sends one message, {"reply": {...}}."""

    op: Literal["environment"]


class OpenDrive(TypedDict):
    """Asks for the server of /wrk. There is no reply: the stream carries SFTP at once."""

    op: Literal["drive"]


class OpenGateway(TypedDict):
    """Asks for the model gateway. There is no reply: the stream carries one HTTP connection at once."""

    op: Literal["gateway"]


ForwardedCall = NewType("ForwardedCall", Message)
"""The call of a `box-guest` command, which the supervisor passes on as it is."""

RequestToDaemon = ConnectOut | Resolve | GetEnvironment | OpenDrive | OpenGateway | ForwardedCall
LinkToDaemon = Link[RequestToDaemon]
"""The supervisor's end of the link."""
