"""Messages to a working Claude Code, and the file in which it keeps a conversation."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress

from box_guest.agents.adapter import Call, Event, Image, fields_of, items_of, text_of
from box_guest.protocol.failure import CommandError

READS_ONLY = (
    *("Read", "Glob", "Grep", "WebFetch", "WebSearch", "ToolSearch"),
    *("TodoWrite", "TaskCreate", "TaskUpdate", "TaskList", "TaskGet"),
)
"""The tools that change no file of the work."""
_CAN_BE_INTERRUPTED = ("Bash", "Task", "Agent")
_SUBJECTS = ("command", "pattern", "file_path", "notebook_path", "url", "query", "description", "skill")
_WHERE_IT_IS = "Claude Code keeps one as ~/.claude/projects/FOLDER/ID.jsonl"
_LINE = re.compile(rb"[^\n]+\n?")


def subject_key(tool_input: Event) -> str:
    """Returns the name of the field of a tool's input that says most about the call."""
    return next((key for key in _SUBJECTS if key in tool_input), "")


def user_message(text: str, images: list[Image], **more: str) -> str:
    """Returns a line of Claude Code's stream-json input."""
    pictures = [
        {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.base64}}
        for image in images
    ]
    content = [*pictures, {"type": "text", "text": text}] if pictures else text
    message = {"type": "user", "message": {"role": "user", "content": content}, "parent_tool_use_id": None}
    return json.dumps(message | more, ensure_ascii=False) + "\n"


class ClaudeCodeSteering:
    end_of_a_turn = r'"type":"result"'

    def message(self, message_id: str, text: str, images: list[Image], *, interrupts: bool) -> str:
        # The first line keeps a message such as "/clear the cache" from being taken for a command.
        line = user_message(f"Message:\n{text}", images, uuid=message_id)
        interrupt = {"type": "control_request", "request_id": message_id, "request": {"subtype": "interrupt"}}
        return f"{json.dumps(interrupt)}\n{line}" if interrupts else line

    def receipt(self, message_id: str) -> str:
        return rf'^(?=.*"command_uuid":"{message_id}")(?=.*"state":"(started|cancelled)")'

    def calls_in(self, session: bytes) -> Iterator[Call]:
        uses: dict[str, Event] = {}
        for line in _LINE.finditer(session):
            if b'"tool_use' not in line[0]:
                continue
            entry: Event = {}
            with suppress(ValueError, RecursionError):  # The agent may be writing the last line now.
                entry = fields_of(json.loads(line[0]))
            if entry.get("isSidechain"):
                continue
            for block in map(fields_of, items_of(fields_of(entry.get("message")).get("content"))):
                call_id = text_of(block.get("tool_use_id"))
                if block.get("type") == "tool_use":
                    uses[text_of(block.get("id"))] = block
                elif block.get("type") == "tool_result" and call_id in uses:
                    use = uses.pop(call_id)
                    tool, given = text_of(use.get("name")), fields_of(use.get("input"))
                    # No hook is run for a call that was refused, nor for one that was interrupted half way.
                    cannot_have_begun = block.get("is_error") and tool not in _CAN_BE_INTERRUPTED
                    is_noted = tool not in READS_ONLY and not cannot_have_begun
                    yield Call(call_id, tool, text_of(given.get(subject_key(given))), line.end(), is_noted)

    def cut_after(self, session: bytes, calls: list[Call]) -> bytes:
        """A later call can be in the file before an earlier one's result, so cutting at that result is not enough."""
        unseen = {call.id for call in calls}
        kept_ids = set(unseen)
        parents_of_the_dropped: dict[object, object] = {}
        lines = []
        for line in _LINE.findall(session[: calls[-1].end]):
            entry: Event = {}
            with suppress(ValueError, RecursionError):
                entry = fields_of(json.loads(line))
            # Such a note is written at once, ahead of earlier messages. On resuming, the model would be told of it.
            if entry.get("type") == "call-started" and text_of(entry.get("toolUseId")) not in kept_ids:
                continue
            parent = text_of(entry.get("parentUuid"))
            if parent in parents_of_the_dropped:
                entry["parentUuid"] = parents_of_the_dropped[parent]
                line = json.dumps(entry, separators=(",", ":")).encode() + b"\n"
            blocks = map(fields_of, items_of(fields_of(entry.get("message")).get("content")))
            uses = {text_of(block.get("id")) for block in blocks if block.get("type") == "tool_use"}
            is_later = not unseen or (uses and uses.isdisjoint(kept_ids))
            if entry.get("type") == "assistant" and is_later:
                parents_of_the_dropped[text_of(entry.get("uuid"))] = entry.get("parentUuid")
            else:
                lines.append(line)
                unseen -= uses
        return b"".join(lines)

    def moved(self, session: str, conversation: str) -> tuple[str, bytes]:
        lines = [line.strip() for line in session.split("\n") if line.strip()]
        entries = [_entry(line, number, is_last=number == len(lines)) for number, line in enumerate(lines, 1)]
        talk = [entry for entry in entries if entry.get("type") in ("user", "assistant")]
        is_well_formed = all(text_of(entry.get("uuid")) and fields_of(entry.get("message")) for entry in talk)
        # What `claude -p` prints has the same types of entry, but no links between them.
        if not (is_well_formed and any("parentUuid" in entry and not entry.get("isSidechain") for entry in talk)):
            raise CommandError("that file holds no conversation of Claude Code", _WHERE_IT_IS)
        renamed = (entry | {"sessionId": conversation} if "sessionId" in entry else entry for entry in entries)
        content = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in renamed)
        return f".claude/projects/moved/{conversation}.jsonl", content.encode()

    def command_to_open(self, conversation: str) -> str:
        return f"claude --resume {conversation}"


def _entry(line: str, number: int, *, is_last: bool) -> Event:
    with suppress(ValueError, RecursionError):
        if entry := fields_of(json.loads(line)):
            return entry
    if is_last and line.startswith('{"'):
        raise CommandError(f"the session file is cut short, in line {number}", "copy it again, once the agent is idle")
    raise CommandError(f"that is not a session file: line {number} is not a JSON object", _WHERE_IT_IS)
