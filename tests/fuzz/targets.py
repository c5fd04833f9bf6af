"""Each takes any bytes, and may raise only what its caller is ready for."""

import json
import re
import struct
import tempfile
from contextlib import suppress

import anyio
import h11

from box_guest.agents import load_adapter
from box_guest.commands.browse import checked_url
from box_guest.images import dockerfile
from box_guest.images.devcontainer import Devcontainer
from box_guest.protocol import wire
from box_guest.protocol.durations import format_duration, parse_duration
from box_guest.protocol.failure import CommandError
from box_guest.protocol.pkt_lines import pkt_line
from box_guest.protocol.streams import ProtocolError
from box_guest.supervisor.network import FakeDns, Query
from hopd.api.projects import ProjectOptions
from hopd.core.errors import HopdError
from hopd.core.limits import json_excess
from hopd.core.sizes import parse_size
from hopd.doors import narration
from hopd.doors.cli import dispatch
from hopd.doors.e2b import multipart, rpc
from hopd.doors.e2b.errors import EnvdError
from hopd.doors.ssh.bare_words import protect_task
from hopd.doors.web import comparing, conversation, headers, markdown, patches
from hopd.egress import sniffing
from hopd.egress.dialects import DIALECTS
from hopd.egress.git_requests import Pushable, read_push
from hopd.egress.meter import Meter
from hopd.egress.model_requests import read_request
from hopd.egress.policy import Policy
from hopd.egress.webhooks import Target
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.ssh_keys import read_public_keys
from hopd.fleet.base.names import parse_login
from hopd.fleet.base.repo_urls import folder_for
from hopd.fleet.base.timetable import Timetable, parse_timing
from hopd.fleet.runs.failure_lines import failure_lines
from hopd.fleet.runs.transcript_lines import prepare_line
from hopd.fleet.saves.save_format import Description
from hopd.fleet.sessions.session_log import EventPage
from hopd.fleet.tasks.task_file import read_project_file, read_task_file
from tests.fuzz.task_targets import TASK_TARGETS
from tests.support.links import NONCE, linked_pair


def _text(data):
    return data.decode(errors="replace")


def frames(data):
    """Cut into well-formed frames, since random bytes would never get past the nonce."""
    _, daemon, _ = linked_pair()
    wire.Decoder().feed(wire.encode_greeting(wire.Greeting(NONCE))[-32:] + data)
    with suppress(ProtocolError):
        for piece in data.split(b"\xff"):
            if len(piece) > 1:
                daemon.take(wire.Frame(wire.Kind(piece[0] % 7 + 1), piece[1] % 8, piece[2:]))


def command_lines(data):
    with suppress(HopdError):
        dispatch.parse(_text(data))
    with suppress(CommandError):
        protect_task(f"box-guest agent {_text(data)}")


def words(data):
    for parse in (parse_login, lambda text: parse_size(text, ""), lambda text: Target.parse(text).url.encode()):
        with suppress(HopdError):
            parse(_text(data))
    with suppress(ValueError):
        format_duration(parse_duration(_text(data)))
    with suppress(CommandError):
        checked_url(_text(data).lstrip("./"))


def policies(data):
    try:
        policy = Policy.parse(_text(data))
    except HopdError:
        return
    assert Policy.parse(str(policy)) == policy


def keys(data):
    with suppress(HopdError):
        read_public_keys(data)


def connections(data):
    with suppress(ValueError):
        sniffing.sniff(data)
    with suppress(IndexError, ValueError, struct.error):
        FakeDns().answer(Query(data))
    passed = headers.towards_box([(b"cookie", data + b"; hopd-login=SECRET")], "http://app.localhost")
    assert b"SECRET" in data or not any(b"SECRET" in value for _, value in passed)


def model_traffic(data):
    json_excess(data)
    for dialect in DIALECTS:
        read_request(dialect, data)
        for content_type in ("text/event-stream", "application/json"):
            meter = Meter(dialect)
            meter.set_content_type(content_type)
            meter.feed(data)
            meter.finish(0)


def transcripts(data):
    line, event = prepare_line(data.replace(b"\n", b""), True, Redactor([("KEY", b"hunter2")]), 2048)
    assert len(line) <= 2048
    for agent in ("claude-code", "codex"):
        adapter, events = load_adapter(agent), [(0, line.decode()[:-1])]
        adapter.report(event)
        told = narration.narrate_session(agent, EventPage(events, 1, False))
        assert b"\x1b" not in told.encode()
        conversation._entries(adapter, events)
    earlier, _, later = data.partition(b"\0")
    compared = comparing.between(patches.files_in(earlier), patches.files_in(later))
    patches.first_lines_of(comparing.with_renames([*patches.files_in(data), *compared]))
    failure_lines(data.decode(errors="replace").split("\n"))


def task_files(data):
    with suppress(HopdError):
        read_task_file(data, lambda name: ProjectOptions(repo="https://forge.example/app"))
    with suppress(HopdError):
        read_project_file(data)
    with suppress(HopdError):
        folder_for(_text(data))
    every, at, days = [*_text(data).split("|", 2), "", ""][:3]
    with suppress(HopdError):
        Timetable(parse_timing(every or None, at or None, days or None, None)).next_after(2e9, 2e9)


def devcontainers(data):
    with tempfile.NamedTemporaryFile() as file, suppress(CommandError):
        file.write(data)
        file.flush()
        found = Devcontainer(file.name, "app")
        found.entries({"devcontainer.metadata": data.decode(errors="replace")})
        assert found.image or found.build_words()


def dockerfiles(data):
    with tempfile.NamedTemporaryFile() as file, tempfile.TemporaryDirectory() as scripts, suppress(CommandError):
        file.write(data)
        file.flush()
        assert dockerfile.adapt(file.name, scripts).count("\n") == data.count(b"\n")


def git_traffic(data):
    async def body():
        yield data

    with suppress(ValueError):
        push = anyio.run(read_push, h11.Request(method="POST", target="/", headers=[("Host", "x")]), body(), Pushable())
        assert push.report() and (push.refusal or all(ref.startswith(b"refs/heads/hopd/") for ref in push.refs))
    with suppress(ValueError):
        Description.parse(data)


def sandbox_requests(data):
    async def pieces():
        for piece in (data[: len(data) // 2], data[len(data) // 2 :]):
            yield piece

    async def read():
        for parts in (rpc.unwrap(pieces()), multipart.file_parts("multipart/form-data; boundary=b", pieces())):
            with suppress(EnvdError):
                assert sum([len(it) async for it in parts]) <= len(data)

    anyio.run(read)


def replies(data):
    """Only these elements come of a reply, and only a link has attributes that lead anywhere."""
    for tag in re.findall(r"<[^/][^>]*>", markdown.to_html.__wrapped__(_text(data))):
        assert _HARMLESS.fullmatch(tag), tag


_HARMLESS = re.compile(
    r"""<(p|em|strong|s|code|pre|ul|ol|li|h[1-6]|blockquote|table|thead|tbody|tr|th|td|ol\ start="\d+"
    |br\ /|hr\ /|code\ class="language-[^"]*"
    |a\ href="(?i:https?://|mailto:)[^"]*"\ target="_blank"\ rel="noopener\ noreferrer")>""",
    re.VERBOSE,
)
_EVENT = {"type": "assistant", "message": {"content": [{"type": "tool_use", "id": "a", "input": {"command": "x"}}]}}
TARGETS = {
    frames: [b"\x00\x02\xff\x01\x02hello\xff\x04\x02\x00\x01\xff\x06\x02{}"],
    command_lines: [b"delegate --agent --check make test -- don't 'a b'", b"--tools Bash,Read --out=x fix it"],
    words: [b"fixer.ws:base:small", b"1h30m", b"1.5G", b"https://me:pw@[::1]:80/a?b"],
    policies: [b"github.com,*.example.org,10.0.0.1,[::1]", "bücher.example".encode()],
    keys: [
        b"ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAABAgMEBQYHCAkKCwwNDg8QERITFBUWFxgZGhscHR4f me",
        b"ssh-rsa AAAAB3NzaC1yc2EAAAABAwAAAAEH",
        b"---- BEGIN SSH2 PUBLIC KEY ----\nComment: x\nAAAA\n---- END SSH2 PUBLIC KEY ----",
    ],
    connections: [b"\x16\x03\x01\x00\x30\x01\x00\x00\x2c" + bytes(44), b"GET / HTTP/1.1\r\n"],
    model_traffic: [b'{"model":"m","tools":[{"type":"custom"}]}', b'data: {"usage":{"input_tokens":1},"delta":{}}\n'],
    task_files: [b'parallel = 2\n[[task]]\nkey = "a"\ntask = "b"\ntimeout = 5', b"|02:00|mon-fri", b"https://a/b.git"],
    devcontainers: [b'{"image": "a", /* b */ "remoteEnv": {"A": "${containerEnv:A}",}, "postCreateCommand": ["c"]}'],
    dockerfiles: [b"FROM a\nRUN --mount=type=ssh \\\n <<-E\n#!/b\nE\nCOPY --exclude=c --chmod=7 d* e"],
    git_traffic: [pkt_line(f"{'0' * 40} {'1' * 40} refs/heads/hopd/a\0side-band-64k") + b"0000", b'{"root": "/"}'],
    sandbox_requests: [
        b"\0\0\0\0\2{}",
        b'--b\r\nContent-Disposition: form-data; name="file"; filename="a%22"\r\n\r\nx\r\n--b--\r\n',
    ],
    replies: [b"# a\n[b](http://c.test) ![d](https://e.test) <mailto:f@g.test>", b"|h|\n|-:|\n|`i`|\n\n```j\nk\n```"],
    transcripts: [
        json.dumps(_EVENT).encode(),
        b'{"type":"item.completed","item":{"type":"command_execution","exit_code":1}}',
        b"diff --git a/x b/x\n@@ -1 +1 @@\n+y\n",
    ],
    **TASK_TARGETS,
}
"""With inputs to start from."""
