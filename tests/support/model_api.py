"""A scripted stand-in for the model's API, on loopback.

A test registers a script and puts its tag in the task. The reply is chosen by how many turns the conversation has
had, so runs can overlap and a retried request gets the same reply.
"""

import json
import threading
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LIMIT = "a turn that meets the subscription's limit"
OVERLOADED_MIDWAY = "a turn that is accepted, and then broken off"
RESETS_AT = 4_000_000_000
_NO_WAITING = {"x-should-retry": "false", "retry-after-ms": 1}
_CALLS = ("function_call", "custom_tool_call")


def say(text):
    return {"type": "text", "text": text}


def use(tool, **given):
    return {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": tool, "input": given}


def bash(command, **given):
    return use("Bash", command=command, **given)


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    body: dict

    @property
    def text(self):
        """Every string in the request, end to end."""
        return "\n".join(_strings(self.body))

    @property
    def tools(self):
        return sorted({tool["name"] for tool in self.body["tools"]} - {"DeferredToolPlaceholder"})

    @property
    def tool_results(self):
        blocks = [block for turn in self.body["messages"] for block in turn["content"] if isinstance(block, dict)]
        return ["\n".join(_strings(block["content"])) for block in blocks if block["type"] == "tool_result"]


def _strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)


class Script:
    def __init__(self, turns, usage):
        self.usage = usage
        self.tag = f"script{uuid.uuid4().hex[:8]}"
        self.turns = turns
        self.requests = []

    def __str__(self):
        return self.tag


class ModelApi(ThreadingHTTPServer):
    daemon_threads = True

    def __init__(self, address=("127.0.0.1", 0)):
        super().__init__(address, _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts = []
        self.requests = []

    def script(self, *turns, usage=None):
        """Each turn is a block, a list of blocks, an error's status, or a function from the request to one of those."""
        self.scripts.append(Script(turns, usage or {}))
        return self.scripts[-1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Agents that are stopped hang up."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.do_POST()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "{}")
        request = Request(self.command, self.path, {key.lower(): value for key, value in self.headers.items()}, body)
        self.server.requests.append(request)
        credential = request.headers.get("x-api-key") or request.headers.get("authorization", "")
        if "rejected" in credential:
            return self._error(401, "authentication_error", f"invalid credential {credential}")
        # A conversation also holds the tags that it gave to its subagents, but its own comes first.
        text = request.text
        script = min(
            (it for it in self.server.scripts if it.tag in text), key=lambda it: text.index(it.tag), default=None
        )
        if self.path.endswith("/alpha/search"):
            return self._reply(200, "application/json", json.dumps({"output": "found-on-the-web"}))
        if script is None or "/count_tokens" in self.path:
            return self._error(400, "invalid_request_error", "no script has this request")
        script.requests.append(request)
        if "/responses" in self.path:
            turn = script.turns[sum(it.get("role") == "assistant" or it.get("type") in _CALLS for it in body["input"])]
        else:
            turn = script.turns[sum(turn["role"] == "assistant" for turn in body.get("messages", []))]
        blocks = turn(request) if callable(turn) else turn
        if isinstance(blocks, int):
            return self._error(blocks, "overloaded_error", "Overloaded")
        if "/responses" in self.path:
            return self._stream(_openai_events(blocks))
        if "/chat/completions" in self.path:
            chunks = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in _chat_chunks(blocks))
            return self._reply(200, "text/event-stream", f"{chunks}data: [DONE]\n\n")
        if blocks == OVERLOADED_MIDWAY:
            error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
            return self._stream([next(_events([], body.get("model"), {})), error])
        if blocks == LIMIT:
            limit = {"anthropic-ratelimit-unified-status": "rejected", "anthropic-ratelimit-unified-reset": RESETS_AT}
            return self._error(429, "rate_limit_error", "usage limit", limit | _NO_WAITING)
        return self._stream(_events(blocks if isinstance(blocks, list) else [blocks], body.get("model"), script.usage))

    def _stream(self, events):
        text = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
        self._reply(200, "text/event-stream", text)

    def _error(self, status, kind, message, headers=None):
        self._reply(
            status,
            "application/json",
            json.dumps({"type": "error", "error": {"type": kind, "message": message}}),
            headers,
        )

    def _reply(self, status, content_type, text, headers=None):
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(text.encode())))
        for name, value in (headers or {}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def _events(blocks, model, usage):
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": model, "content": []}
    yield {"type": "message_start", "message": message | {"usage": {"input_tokens": 100, "output_tokens": 1} | usage}}
    for index, block in enumerate(blocks):
        if block["type"] == "text":
            empty, delta = {"text": ""}, {"type": "text_delta", "text": block["text"]}
        else:
            empty, delta = {"input": {}}, {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        yield {"type": "content_block_start", "index": index, "content_block": block | empty}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    reason = "tool_use" if blocks[-1]["type"] == "tool_use" else "end_turn"
    yield {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": {"output_tokens": 20} | usage}
    yield {"type": "message_stop"}


def _chat_chunks(block):
    if block["type"] == "text":
        delta, reason = {"content": block["text"]}, "stop"
    else:
        function = {"name": block["name"].lower(), "arguments": json.dumps(block["input"])}
        delta = {"tool_calls": [{"index": 0, "id": block["id"], "type": "function", "function": function}]}
        reason = "tool_calls"
    yield {"choices": [{"index": 0, "delta": {"role": "assistant"} | delta}]}
    yield {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}
    yield {"choices": [], "usage": {"prompt_tokens": 100, "completion_tokens": 20}}


def _openai_events(block):
    yield {"type": "response.created", "response": {"id": "resp_1", "created_at": 1, "model": "scripted"}}
    if block == LIMIT:
        error = {"code": "rate_limit_exceeded", "message": "Too fast. Please try again in 1ms."}
        yield {"type": "response.failed", "response": {"id": "resp_1", "error": error}}
        return
    item_id = f"item_{uuid.uuid4().hex}"
    if block["type"] == "text":
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": block["text"]}]}
        yield {"type": "response.output_item.added", "output_index": 0, "item": item | {"id": item_id, "content": []}}
        yield {"type": "response.output_text.delta", "item_id": item_id, "output_index": 0, "delta": block["text"]}
    elif "code" in block["input"]:
        item = {"type": "custom_tool_call", "call_id": block["id"], "name": "exec", "input": block["input"]["code"]}
    else:
        arguments = json.dumps({"cmd": block["input"]["command"]})
        item = {"type": "function_call", "call_id": block["id"], "name": "exec_command", "arguments": arguments}
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 40},
        "output_tokens": 20,
        "total_tokens": 120,
    }
    yield {"type": "response.output_item.done", "output_index": 0, "item": item | {"id": item_id}}
    yield {"type": "response.completed", "response": {"id": "resp_1", "usage": usage}}
