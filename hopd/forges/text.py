"""Makes Markdown safe to pass between a forge and an agent, in each direction."""

import hashlib
import re
from bisect import bisect_right
from typing import Any

from markdown_it import MarkdownIt

from box_guest.protocol.text import block, well_formed

LONGEST_TITLE = 240
LONGEST_BODY = 60_000
"""The most characters that are sent or read of one text. GitHub takes 65,536."""

_BREAK = "\N{ZERO WIDTH SPACE}"
_TRIGGERS = re.compile(
    r"""
      @ (?= [^\s\u200b] )                                       # A mention.
    | [#!] (?= [\d*_~`<\[\\] )                                  # A reference such as #12, perhaps split by markup.
    | \b GH (?= -\d )                                           # GitHub's other way to write one.
    | & (?= \# | (?: commat | num | excl | sol ) ; )            # Any of these, written as an HTML entity.
    | < (?= !-- | img | image | picture | source | video | audio )  # Hidden text, or something that is fetched unasked.
    | ^ [^\S\n]* (?= / [a-z] )                                  # A slash command.
    """,
    re.IGNORECASE | re.MULTILINE | re.VERBOSE,
)
"""Matches what comes just before each place where `defused` puts a break."""
_CLOSING_WORD = re.compile(
    r"""
    (?<! [a-z] ) (?= clos | fix | resolv | implement | reopen ) [a-z]
    (?= [\s\S]{0,300}? / (?: issues | pulls? | work_items | merge_requests ) / | [a-z]* \W+ (?: issues? \W+ )? \w+-\d )
    """,
    re.IGNORECASE | re.VERBOSE,
)
"""Matches the first letter of a word that could close the issue whose URL, or key in another tracker, follows it."""

_MARKDOWN = MarkdownIt("commonmark").enable("table")
_HIDDEN_START = re.compile(r"<!--|<\?|<![A-Za-z\[]")
_INVISIBLE = re.compile("[\U000e0000-\U000e0fff]")
_MARKER = re.compile(r"\A<!-- hopd:[0-9a-f]{32} -->\s*")


def defused(text: str) -> str:
    """Returns the text so that it reads the same, but cannot ping anyone, close an issue or run a slash command.

    It cannot hide words or load an image either. A space of no width is put into each such construct, in code blocks
    too, since bots read the raw text. Mask secrets first, because a break inside one would hide it from the mask.
    """
    text = block(text)
    for pattern in (_TRIGGERS, _CLOSING_WORD):
        text = pattern.sub(rf"\g<0>{_BREAK}", text)
    return text


def shortened(text: str, longest: int = LONGEST_BODY) -> str:
    text = well_formed(text)
    return text if len(text) <= longest else text[: longest - 1] + "…"


def marker(key: str) -> str:
    """Returns the hidden first line by which hopd finds what it has already posted under this key."""
    return f"<!-- hopd:{hashlib.sha256(key.encode()).hexdigest()[:32]} -->"


def marked(text: str, key: str) -> str:
    return f"{marker(key)}\n\n{shortened(text)}"


def unmarked(text: str | None) -> str:
    return _MARKER.sub("", text or "")


def as_shown(text: str | None) -> str:
    """Returns Markdown without its HTML comments, unused link definitions and invisible tag characters.

    An HTML comment in a code block or a code span is kept, because the forge shows it.
    """
    text = re.sub(r"\r\n?", "\n", shortened(text or ""))
    if _HIDDEN_START.search(text):
        text = _without_html_comments(text)
    if "]:" in text:
        text = _without_unused_definitions(text)
    return _INVISIBLE.sub("", text).strip()


def _without_html_comments(text: str) -> str:
    literal_lines = _literal_lines(text)
    line_ends = [match.start() for match in re.finditer("\n", text)]
    kept = []
    position = 0
    for start in _HIDDEN_START.finditer(text):
        if start.start() < position or bisect_right(line_ends, start.start()) in literal_lines:
            continue
        is_comment = start[0] == "<!--"
        closer = "-->" if is_comment else ">"
        end = text.find(closer, start.end())
        kept.append(text[position : start.start()])
        position = len(text) if end < 0 else end + len(closer)
    return "".join([*kept, text[position:]])


def _literal_lines(text: str) -> set[int]:
    """Returns the numbers of the lines on which anything that looks like an HTML comment is code, and so is shown."""
    literal: set[int] = set()
    hiding: set[int] = set()
    for token in _MARKDOWN.parse(text):
        if token.map is None:
            continue
        first, end = token.map
        if token.type == "fence":
            literal.update(range(first + 1, end))  # The rest of the fence's own line is not shown.
        elif token.type == "code_block":
            literal.update(range(first, end))
        elif token.type == "inline":
            code = " ".join(child.content for child in token.children or [] if child.type == "code_inline")
            in_code = len(_HIDDEN_START.findall(code))
            if in_code < len(_HIDDEN_START.findall(token.content)):
                hiding.update(range(first, end))
            elif in_code:
                literal.update(range(first, end))
    return literal - hiding  # The cells of a table's row share a line.


def _without_unused_definitions(text: str) -> str:
    """Removes lines such as `[//]: # (words)`, which are the other usual way to write a comment in Markdown."""
    found: dict[str, Any] = {}
    tokens = _MARKDOWN.parse(text, found)
    children = [child for token in tokens for child in token.children or []]
    targets = {child.attrs.get("href") or child.attrs.get("src") for child in children}
    unused = [definition for definition in found.get("references", {}).values() if definition["href"] not in targets]
    dropped = {line for definition in [*unused, *found.get("duplicate_refs", [])] for line in range(*definition["map"])}
    return "\n".join(line for number, line in enumerate(text.split("\n")) if number not in dropped)
