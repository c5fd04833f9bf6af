"""A script that stands in for the model during the tutorial, so that hopd can be tried without a paid account.

It is a demonstration, and no model: it knows the replies for the tutorial's one task. Everything else is real,
including Claude Code, which gets these replies through the gateway and runs their commands in the box.
"""

import json
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Block = dict[str, Any]

_ONLY_A_DEMONSTRATION = (
    "This is hopd's demonstration, a script that knows only the tutorial's task. For real work, start hopd without it."
)
_MEND_IT = """cat > slug.py <<'END'
import re


def slug(title):
    \"\"\"Returns the part of a URL that stands for an article's title.\"\"\"
    return "-".join(re.findall(r"{word}", title.lower()))
END
git commit -qam 'Leave punctuation out of slugs'"""
_ADD_A_TEST = """cat >> test_slug.py <<'END'

    def test_empty(self):
        self.assertEqual(slug(""), "")
END
git commit -qam 'Test an empty title'"""


def _say(text: str) -> Block:
    return {"type": "text", "text": text}


def _run(command: str) -> Block:
    return {"type": "tool_use", "id": f"toolu_{secrets.token_hex(12)}", "name": "Bash", "input": {"command": command}}


def _reply_to(messages: list[Block]) -> Block:
    """Returns the script's next line, which goes by how many it has had."""
    own_lines = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    said_so_far = len(own_lines)
    # Claude Code may add messages of its own after a tool's result, as it does when the tool has been slow.
    latest = json.dumps(messages[max(own_lines, default=-1) + 1 :])
    match said_so_far:
        case 0 if "slug test" in json.dumps(messages):
            return _run("python3 -m unittest 2>&1 | tail -1")
        case 1 if "FAILED" in latest:
            return _run("box-guest ask 'Should digits stay in a slug?' --options keep,drop")
        case 2 if "tool_result" in latest:
            return _run(_MEND_IT.format(word="[a-z0-9]+" if '"keep' in latest else "[a-z]+"))
        case 3 if "tool_result" in latest:
            return _say("Slugs now leave out punctuation. (A scripted demonstration.)")
        case 4 if "empty" in latest:
            return _run(_ADD_A_TEST)
        case 5 if "tool_result" in latest:
            return _say("I added a test for an empty title. (A scripted demonstration.)")
    return _say(_ONLY_A_DEMONSTRATION)


def _events(block: Block, model: str) -> Iterator[Block]:
    """Yields a reply of one block, as Anthropic's Messages API streams it."""
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant", "content": []}
    is_text = block["type"] == "text"
    if is_text:
        start = block | {"text": ""}
        delta = {"type": "text_delta", "text": block["text"]}
    else:
        start = block | {"input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
    yield {"type": "message_start", "message": message | {"model": model, "usage": usage}}
    yield {"type": "content_block_start", "index": 0, "content_block": start}
    yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    yield {"type": "message_delta", "delta": {"stop_reason": "end_turn" if is_text else "tool_use"}, "usage": usage}
    yield {"type": "message_stop"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        try:
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            is_streamed = request["stream"]
            events = list(_events(_reply_to(request["messages"]), request["model"]))
        except (ValueError, LookupError, TypeError):
            is_streamed = False
        if not is_streamed:
            self.send_error(400, "The demonstration answers only Claude Code's streamed requests")
            return
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            self.wfile.write(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode())

    def log_message(self, format: str, *values: object) -> None:
        """Logs nothing, since the daemon traces each request."""


@contextmanager
def serving_the_demonstration() -> Iterator[str]:
    """Yields the URL of the script, which listens on loopback."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
