"""The targets for what a task reads on its way to a merge: from its owner, its box, its reviewer and its forge."""

import base64
import json
import subprocess
from contextlib import suppress

import anyio

from box_guest.agents.and_lists import stopping_at_failed_lists
from box_guest.agents.claude_code.steering import ClaudeCodeSteering
from box_guest.protocol import step_records
from box_guest.protocol.failure import CommandError
from box_guest.saving import set_up_inputs
from box_guest.saving.commit_message import commit_message
from hopd.api.steering import WithAnAttachment
from hopd.api.tasks import Delegate
from hopd.core.errors import HopdError
from hopd.doors.operations.reading import Door, read_json, read_request
from hopd.egress.proxies import Proxies
from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.accounts.secret_forms import forms_to_hold_back
from hopd.fleet.base.time_zones import zone_named
from hopd.fleet.errands.verdicts import read_verdict
from hopd.fleet.forges import addresses
from hopd.fleet.saves import patch_files
from hopd.fleet.saves.attachments import attachment_of
from hopd.fleet.saves.check_files import files_behind_the_check
from hopd.forges import logs
from hopd.forges import text as forge_text


def _text(data):
    return data.decode(errors="replace")


def forge_texts(data):
    """Nothing that is posted can ping anyone or run a command, and nothing that is read has invisible characters."""
    posted = forge_text.defused(_text(data))
    assert "<!--" not in posted and "@a" not in posted and "#1" not in posted and "\n/a" not in f"\n{posted}"
    assert "\U000e0041" not in forge_text.as_shown(_text(data))


def ci_logs(data):
    for end in (logs.end_of_actions_step(_text(data), 1, 2e9), logs.end_of_gitlab_script(_text(data))):
        assert "\x1b" not in end and len(end) <= logs.MOST_CHARACTERS


def forge_addresses(data):
    with suppress(HopdError):
        address = addresses.Address.parse(_text(data))
        assert addresses.Address.parse(str(address)) == address
    with suppress(HopdError):
        addresses.GitUrl.parse(_text(data))
    with suppress(HopdError):
        addresses.api_of(addresses.Address("forge.test", 443), "gitea", _text(data))
    with suppress(HopdError):
        Proxies({"https": _text(data), "no": _text(data)}).choose("https", "forge.test", 443)


def verdicts(data):
    read_verdict(_text(data)).model_dump_json()


def conversations(data):
    steering = ClaudeCodeSteering()
    if calls := list(steering.calls_in(data)):
        steering.cut_after(data, calls[:1])
    with suppress(CommandError):
        steering.moved(_text(data), "new")


def saved_work(data):
    with suppress(ValueError):
        records = step_records.decode(data)
        assert step_records.decode(step_records.encode(records)) == records
    paths = [file.path for file in patch_files.files_of(data)]
    patch_files.listing_of(data).encode()
    files_behind_the_check(_text(data), paths)
    commit_message("", dict.fromkeys(paths or ["a"]), {}).encode()


def set_ups(data):
    """A script that bash accepts is still accepted once it stops at its failed lists."""
    script = _text(data).replace("\0", "")
    set_up_inputs._named_in(script, {script: ("100644", "")})
    set_up_inputs._INSTALLS_A_COPY.search(script)
    set_up_inputs._MANIFEST.search(script)
    stopping = stopping_at_failed_lists(script)
    assert stopping.count("\n") == script.count("\n")
    assert stopping == script or _is_accepted(stopping) or not _is_accepted(script)


def _is_accepted(script):
    return subprocess.run(["bash", "-n"], input=script.encode(), capture_output=True).returncode == 0


def secret_values(data):
    forms_to_hold_back(data)
    if len(data.strip()) >= 12:
        encoded = base64.b64encode(b"user:" + data).decode()
        assert Redactor([("NAME", data)]).text(encoded) != encoded


def requests(data):
    with suppress(HopdError):
        read_request(Delegate, read_json(data), Door.HTTP)
    with suppress(HopdError):
        anyio.run(attachment_of, WithAnAttachment.model_construct(attach="a", attachment=data))


def time_zones(data):
    with suppress(HopdError):
        zone_named(_text(data))


_USE = {"type": "assistant", "uuid": "a", "parentUuid": None, "message": {"content": [{"type": "tool_use", "id": "c"}]}}
_RESULT = {"type": "user", "uuid": "b", "message": {"content": [{"type": "tool_result", "tool_use_id": "c"}]}}
_CHANGE = step_records.Change("a", "100644 0", False, b"x", b"y")
_SMALLEST_GIF = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
TASK_TARGETS = {
    forge_texts: [b"@a fixes #1\n/close <!-- b --> `<!-- c -->`\n\n[//]: # (d)\n\n|e|\n|-|\n|![f](g)|"],
    ci_logs: [b"2026-01-02T03:04:05.6Z \x1b[31m##[error]a\r\n", b"section_start:1:after_script\ra"],
    forge_addresses: [
        b"git.example.org:3000",
        b"git@github.com:me/app.git",
        b"https://[::1]:8/api/v1",
        b"socks5://a:b@c:1",
    ],
    verdicts: [b'{"verdict": "request-changes", "summary": "a", "findings": [{"file": "b", "line": 1, "text": "c"}]}'],
    conversations: [f"{json.dumps(_USE)}\n{json.dumps(_RESULT)}\n".encode()],
    saved_work: [
        step_records.encode([step_records.StepRecord("c", pack=b"p", changes=(_CHANGE,))]),
        b'diff --git "a/\\303\\251" "b/\\303\\251"\n@@ -1 +1 @@\n+y\n',
    ],
    set_ups: [b"cd a && pip install .\nif b && c\nthen d; fi\ncat <<E && e\nf\nE\ng && \\\n h\ni"],
    secret_values: [b'{"url": "postgres://a:b%40c@d/e", "key": ["0123456789abcdefghijk"]}'],
    requests: [b'{"task": "a", "label": {"b": "c"}, "timeout": "5m", "copies": 2, "env": ["D=e"]}', _SMALLEST_GIF],
    time_zones: [b"GMT+2", b"new york"],
}
"""With inputs to start from."""
