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

_LINES = 12
_WIDTH = 200
_PROMPT_LINES = 3


def tell_trace(page: Page, expected: int, rest: str = "; --json has them") -> str:
    """Returns a page of a trace as text.

    `expected` is the line that the reader should have come to next. `rest` follows each count of lines left out, to
    say where they can be read.
    """
    events = (fields_of(load_json(line)) for line in page.lines)
    story = []
    for is_tool, group in groupby(events, lambda event: event.get("type") == "tool"):
        if is_tool:
            names = ", ".join(text_of(tool.get("name")) for tool in group)
            story.append(text.line(f"tools: {names}", 2000))
        else:
            for event in group:
                story.extend(_tell(event, cut_hint=rest))
    return narration.gap(page, expected) + "".join(f"{line}\n" for line in story)


def _tell(event: Event, cut_hint: str) -> Iterator[str]:
    words = text_of(event.get("text"))
    speaker = text.line(text_of(event.get("role")), 40)
    if speaker == "assistant":  # The box may put words in the model's mouth, which must not pass for a reply.
        speaker = "model" if event.get("from") == "model" else "model (by the box's account)"
    match event.get("type"):
        case "request":
            about = (f"{event.get('at')}", f"{event.get('model')}", f"conversation {event.get('conversation')}")
            yield text.line(f"── request {event.get('request')}: {', '.join(about)}", _WIDTH)
        case "system":
            yield f"system:\n{_excerpt(words, _PROMPT_LINES, cut_hint)}"
        case "text":
            yield f"{speaker}:\n{_indented(text.block(words.strip()))}"
        case "thinking" if words:
            yield f"{speaker} thinks:\n{_excerpt(words, _LINES, cut_hint)}"
        case "tool_call":
            tool_input = event.get("input")
            shown = tool_input if isinstance(tool_input, str) else json.dumps(tool_input, ensure_ascii=False)
            yield text.line(f"{speaker} calls {text_of(event.get('name'))}: {shown}", 10 * _WIDTH)
        case "tool_result":
            heading = "failure" if event.get("failed") else "result"
            yield f"{heading}:\n{_excerpt(words, _LINES, cut_hint)}"
        case "end" if event.get("error"):
            yield text.line(
                f"✗ request {event.get('request')} ended with {event.get('status')}: {event['error']}", 3 * _WIDTH
            )
        case "end" | "thinking":
            pass
        case _:
            yield text.line(f"{speaker}: {json.dumps(event.get('content', event), ensure_ascii=False)}", _WIDTH)


def _excerpt(words: str, max_lines: int, cut_hint: str) -> str:
    """Returns the first lines of the text, indented, and says how many were left out."""
    lines = words.strip().split("\n")
    shown = [text.line(line.expandtabs(4), _WIDTH) for line in lines[:max_lines]]
    if len(lines) > max_lines:
        shown.append(f"[{len(lines) - max_lines} more lines{cut_hint}]")
    return _indented("\n".join(shown))


def _indented(words: str) -> str:
    """Indents every line, so that none can pass for one of the story's own."""
    return textwrap.indent(words, "    ", lambda _: True)
