"""A trace, told for a person. All of it comes from a box or a model, so all of it is escaped."""

import json
import textwrap
from collections.abc import Iterator
from itertools import groupby

from box_guest.agents.adapter import Event, fields_of, text_of
from box_guest.protocol import text
from hopd.doors import narration
from hopd.link.results import load_json
from hopd.store.transcripts import Page

_LINES, _WIDTH = 12, 200
_PROMPT_LINES = 3


def tell_trace(page: Page, expected: int, rest: str = "; --json has them") -> str:
    """`expected` is the line that the reader should have come to next. `rest` follows each count of lines cut."""
    told = []
    for is_tool, events in groupby(
        (fields_of(load_json(line)) for line in page.lines), lambda it: it.get("type") == "tool"
    ):
        if is_tool:
            told.append(text.line(f"tools: {', '.join(text_of(it.get('name')) for it in events)}", 2000))
        else:
            told += [line for event in events for line in _tell(event, rest)]
    return narration.gap(page, expected) + "".join(f"{line}\n" for line in told)


def _tell(event: Event, rest: str) -> Iterator[str]:
    words = text_of(event.get("text"))
    speaker = text.line(text_of(event.get("role")), 40)
    if speaker == "assistant":  # The box may put words in the model's mouth, which must not pass for a reply.
        speaker = "model" if event.get("from") == "model" else "model (by the box's account)"
    match event.get("type"):
        case "request":
            about = (f"{event.get('at')}", f"{event.get('model')}", f"conversation {event.get('conversation')}")
            yield text.line(f"── request {event.get('request')}: {', '.join(about)}", _WIDTH)
        case "system":
            yield f"system:\n{_excerpt(words, _PROMPT_LINES, rest)}"
        case "text":
            yield f"{speaker}:\n{_indented(text.block(words.strip()))}"
        case "thinking" if words:
            yield f"{speaker} thinks:\n{_excerpt(words, _LINES, rest)}"
        case "tool_call":
            given = event.get("input")
            shown = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            yield text.line(f"{speaker} calls {text_of(event.get('name'))}: {shown}", 10 * _WIDTH)
        case "tool_result":
            yield f"{'failure' if event.get('failed') else 'result'}:\n{_excerpt(words, _LINES, rest)}"
        case "end" if event.get("error"):
            yield text.line(
                f"✗ request {event.get('request')} ended with {event.get('status')}: {event['error']}", 3 * _WIDTH
            )
        case "end" | "thinking":
            pass
        case _:
            yield text.line(f"{speaker}: {json.dumps(event.get('content', event), ensure_ascii=False)}", _WIDTH)


def _excerpt(words: str, most: int, rest: str) -> str:
    lines = words.strip().split("\n")
    shown = [text.line(line.expandtabs(4), _WIDTH) for line in lines[:most]]
    return _indented("\n".join(shown + [f"[{len(lines) - most} more lines{rest}]"] * (len(lines) > most)))


def _indented(words: str) -> str:
    """So that no line of it can pass for one of the story's own."""
    return textwrap.indent(words, "    ", lambda _: True)
