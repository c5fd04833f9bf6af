"""Tries a model server for `endpoint test`: lists its models, and asks one of them for a streamed tool call."""

import json
from contextlib import aclosing, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

import anyio
import httpx2

from box_guest.agents.adapter import USUAL_CONTEXT, fields_of, items_of, text_of
from hopd.api.endpoints import TrialFinding
from hopd.core.errors import HopdError, RefusedError
from hopd.egress.dialects import dialect_for
from hopd.egress.dialects.dialect import Json
from hopd.egress.meter import Meter
from hopd.egress.model_servers import ModelServer, redirect_in_words, send

_CHECKS = ("address", "key", "model", "streaming", "tool calls", "tokens")
_LISTS_WITHIN = 5
_REPLIES_WITHIN = 30
_MOST_READ = 4 * 1024 * 1024
_MOST_TOKENS = 400
_FEW_MODELS = 5
_PROMPT = "Call the tool `report` with the word ok. Say nothing else."
_SCHEMA = {"type": "object", "properties": {"word": {"type": "string"}}, "required": ["word"]}
_TOOL = {"name": "report", "description": "Reports a word."}
_FOR_TOOLS = "llama.cpp needs --jinja, and vLLM --enable-auto-tool-choice and --tool-call-parser; or use a larger model"


@dataclass(frozen=True)
class _Answer:
    response: httpx2.Response
    body: bytes

    @property
    def status(self) -> int:
        return self.response.status_code

    @property
    def fields(self) -> Json:
        with suppress(ValueError, RecursionError):
            return fields_of(json.loads(self.body))
        return {}

    @property
    def complaint(self) -> str:
        """The status, and the server's own message. A page that is not an API's error is not quoted."""
        error = self.fields.get("error") or self.fields
        message = text_of(error) or text_of(fields_of(error).get("message"))
        return f"it answered {self.status}: {message}" if message else f"it answered {self.status}"


@dataclass
class Trial:
    _transport: httpx2.AsyncBaseTransport
    _server: ModelServer
    _model: str | None
    _context: int | None

    def __post_init__(self) -> None:
        self._findings = {check: TrialFinding(check=check, verdict="not tried") for check in _CHECKS}

    def _note(self, check: Any, verdict: Literal["ok", "caution", "fault"], found: str = "", fix: str = "") -> None:
        self._findings[check] = TrialFinding(check=check, verdict=verdict, found=found, fix=fix)

    async def run(self) -> list[TrialFinding]:
        """Returns a finding for each check. The checks after a fault may not have been tried."""
        try:
            await self._try_all()
        except RefusedError as error:
            self._note("address", "fault", error.message, error.hint)
        except HopdError as error:
            fix = "check the URL's scheme, host and port, and that the daemon's host can reach the server"
            self._note("address", "fault", f"{self._server.url} is out of reach ({error.message})", fix)
        return list(self._findings.values())

    async def _try_all(self) -> None:
        listing = await self._call(self._server, "/v1/models", None, _LISTS_WITHIN)
        if listing is None:
            raise HopdError(f"no answer within {_LISTS_WITHIN} seconds")
        self._note("address", "ok", self._server.url)
        models = {text_of(model.get("id")): model for model in map(fields_of, items_of(listing.fields.get("data")))}
        offered = f"it has {', '.join(list(models)[:_FEW_MODELS])}" if models else "it lists none"
        if not self._model:
            if listing.status in (401, 403):
                await self._note_the_key(listing, "/v1/models", None)
            self._note("model", "fault", f"no model is named, and {offered}", "give --model")
            return
        path, request = _tool_request(self._server.api, self._model)
        answer = await self._call(self._server, path, request, _REPLIES_WITHIN)
        if answer is None:
            fix = "try again, in case it was still loading"
            self._note("model", "fault", f"{self._model} did not answer within {_REPLIES_WITHIN} seconds", fix)
        elif answer.status in (401, 403):
            await self._note_the_key(answer, path, request)
        elif answer.response.is_success:
            self._read_the_reply(path, answer)
            self._compare_contexts(models.get(self._model) or (next(iter(models.values())) if len(models) == 1 else {}))
        else:
            await self._find_what_is_refused(answer, path, request, offered, is_listed=self._model in models)

    async def _call(self, server: ModelServer, path: str, body: Json | None, seconds: float) -> _Answer | None:
        """Returns None if the answer has not come in time."""
        headers = [(b"anthropic-version", b"2023-06-01")] if server.api == "anthropic" else []
        headers.append((b"accept-encoding", b"identity"))
        method = "POST" if body else "GET"
        request = httpx2.Request(method, server.url_of(path), headers=server.authorize(headers), json=body)
        with anyio.move_on_after(seconds):
            async with aclosing(await send(self._transport, request)) as response:
                if httpx2.codes.is_redirect(response.status_code) and body:
                    raise RefusedError(f"it {redirect_in_words(response)}", "if you trust that URL, set it instead")
                content = bytearray()
                with suppress(httpx2.HTTPError):
                    async for data in response.aiter_bytes():
                        content += data
                        if len(content) > _MOST_READ:
                            break
                return _Answer(response, bytes(content))
        return None

    async def _note_the_key(self, refusal: _Answer, path: str, request: Json | None) -> None:
        """Tries the key in its other form too, which goes to the same server."""
        fix = "set the endpoint again, with a valid key on stdin"
        if self._server.key:
            other = replace(self._server, auth="api-key" if self._server.auth == "bearer" else "bearer")
            answer = await self._call(other, path, request, _REPLIES_WITHIN)
            if answer and answer.status not in (401, 403):
                fix = f"set the endpoint again, with --auth {other.auth}"
        self._note("key", "fault", refusal.complaint, fix)

    async def _find_what_is_refused(
        self, refusal: _Answer, path: str, request: Json, offered: str, *, is_listed: bool
    ) -> None:
        """Asks again without the tool, and then without the stream, to learn which of them the server refuses."""
        without_tools = {name: value for name, value in request.items() if name != "tools"}
        plain = {name: value for name, value in without_tools.items() if not name.startswith("stream")}
        trials = (("tool calls", without_tools, _FOR_TOOLS), ("streaming", plain, "turn streaming on in the server"))
        for check, simpler, fix in trials:
            answer = await self._call(self._server, path, simpler | {"max_tokens": 16}, _REPLIES_WITHIN)
            if answer and answer.response.is_success:
                self._note("key", "ok")
                self._note("model", "ok", self._model or "")
                self._note(check, "fault", refusal.complaint, fix)
                return
        names_the_model = (self._model or "") in refusal.complaint
        if refusal.status in (404, 405) and not names_the_model:
            found = f"{self._server.url_of(path)} is not there: {refusal.complaint}"
            self._note("address", "fault", found, "check the URL's path, and --api")
        elif refusal.status < 500 and refusal.status not in (402, 429) and not is_listed:
            self._note("model", "fault", refusal.complaint, f"check --model; {offered}")
        else:
            self._note("model", "fault", refusal.complaint, "see the server's own log, or your account there")

    def _read_the_reply(self, path: str, answer: _Answer) -> None:
        dialect = dialect_for(f"POST {path}")
        assert dialect
        meter = Meter(dialect)
        content_type = answer.response.headers.get("content-type", "")
        meter.set_content_type(content_type)
        meter.feed(answer.body)
        parts, charges = meter.finish(0)
        if "html" in content_type:
            self._note("address", "fault", "it answers with a web page", "check the URL's path")
            return
        self._note("key", "ok", "" if self._server.key else "it needs none")
        if not parts:
            found = meter.reply.refusal.message if meter.reply.refusal else "its reply has no content"
            self._note("model", "fault", found, "check --api, and the server's own log")
            return
        self._note("model", "ok", self._model or "")
        if "text/event-stream" in content_type:
            self._note("streaming", "ok")
        else:
            self._note("streaming", "fault", "it sent its reply in one piece", "turn streaming on in the server")
        if any(part["type"] == "tool_call" for part in parts):
            self._note("tool calls", "ok")
        else:
            self._note("tool calls", "fault", "the model was asked to call a tool, and did not", _FOR_TOOLS)
        tokens = charges[0].tokens
        if tokens.input or tokens.cache_read:
            self._note("tokens", "ok", f"{tokens.input + tokens.cache_read} in, {tokens.output} out")
        else:
            self._note("tokens", "caution", "it gave no count, so hopd will estimate one", "upgrade the server")

    def _compare_contexts(self, listed: Json) -> None:
        """vLLM, OpenRouter and llama.cpp each give a model's context in a field of their own."""
        given = (listed.get("max_model_len"), listed.get("context_length"), fields_of(listed.get("meta")).get("n_ctx"))
        actual = next((value for value in given if isinstance(value, int) and value > 0), None)
        assumed = self._context or USUAL_CONTEXT
        if actual and actual < assumed:
            found = f"the model takes {actual} tokens, and agents would be told {assumed}"
            self._note("context", "fault", found, f"set the endpoint again, with --context {actual}")
        elif actual:
            self._note("context", "ok", f"the model takes {actual} tokens")
        else:
            found = "the server does not say how many tokens the model takes"
            self._findings["context"] = TrialFinding(check="context", verdict="not tried", found=found)


def _tool_request(api: str, model: str) -> tuple[str, Json]:
    request = {"model": model, "messages": [{"role": "user", "content": _PROMPT}], "max_tokens": _MOST_TOKENS}
    if api == "anthropic":
        return "/v1/messages", request | {"stream": True, "tools": [_TOOL | {"input_schema": _SCHEMA}]}
    tools = [{"type": "function", "function": _TOOL | {"parameters": _SCHEMA}}]
    return "/v1/chat/completions", request | {"stream": True, "stream_options": {"include_usage": True}, "tools": tools}
