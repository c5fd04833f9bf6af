import re

import pytest

from hopd.forges.logs import MOST_CHARACTERS, end_of_actions_step
from hopd.forges.text import as_shown, defused, marker

BREAK = "\N{ZERO WIDTH SPACE}"


@pytest.mark.parametrize(
    "broken",
    [
        "Thanks @|alice and @|org/team, _@|bob_",
        "```\n@|dependabot merge\n```",
        "&|#|64;alice &|commat;alice &|#x40;alice",
        "Fixes #|12, closes me/app#|3, resolves GH|-4 and !|5, fixes #|**6**",
        "F|ixes https://github.com/me/app/issues/12",
        "c|loses\n[this](https://gitlab.com/me/app/-/work_items/12)",
        "I|mplements: PROJ-12",
        "|/merge\ntext\n  |/approve\n|/CLOSE",
        "<|!-- hidden --> !|[](https://example.org/?data) <|img src=x>",
    ],
)
def test_what_would_act_on_a_forge_gets_a_break(broken):
    safe = defused(broken.replace("|", ""))
    assert safe == broken.replace("|", BREAK)
    assert defused(safe) == safe


@pytest.mark.parametrize(
    "text",
    ["# Title\n\nI fixed the retry in a/b.py!", "#!/bin/sh\n#include <x>\na && b @ c", "https://example.org/a#part"],
)
def test_other_text_is_left_alone(text):
    assert defused(text) == text


def test_a_carriage_return_hides_no_command_and_a_marker_cannot_be_forged():
    # GitLab removes carriage returns before it looks for commands.
    assert not re.search("^/", defused("a\r\n/close\n\r/merge").replace("\r", ""), re.MULTILINE)
    assert marker("key") not in defused(marker("key"))


@pytest.mark.parametrize(
    "text",
    [
        "Shown<!-- HIDDEN -->",
        "Shown\r\n\r\n<!--\r\nHIDDEN\r\n\r\nHIDDEN\r\n-->",
        "Shown\n\n<!-- never closed\n\nHIDDEN",
        "Shown\n\n<div>\n<!--\n\n```\nHIDDEN\n```\n-->",
        'Shown <a title="`"><!-- HIDDEN -->`',
        "Shown `code` <!-- HIDDEN --> `<!-- code -->`",
        "Shown | b\n-|-\n`a | <!-- HIDDEN --> `",
        "Shown\n```text <!-- HIDDEN -->\n```",
        "Shown <?HIDDEN ?> <![CDATA[HIDDEN]]> <!HIDDEN>",
        "Shown\n\n[//]: # (HIDDEN)\n[//]: # (HIDDEN again)",
    ],
)
def test_what_a_forge_hides_is_removed(text):
    assert as_shown(text).startswith("Shown") and "HIDDEN" not in as_shown(text)


def test_invisible_tag_characters_are_removed():
    assert as_shown("Shown" + "".join(chr(0xE0000 + ord(letter)) for letter in "hidden")) == "Shown"


@pytest.mark.parametrize(
    "text",
    ["Write `<!-- this -->` there.", "```html\n<!-- this -->\n<?php\n```", "See [it].\n\n[it]: https://example.org"],
)
def test_what_a_forge_shows_is_kept(text):
    assert as_shown(text) == text


def test_the_end_of_a_log_is_short_plain_text():
    log = "\n".join(["x" * 100_000] * 50 + ["10%\r50%\r100%\r", "\x1b[1mbold\x1b[0m \x07"])
    end = end_of_actions_step(log, None, None)
    assert len(end) <= MOST_CHARACTERS and end.endswith("x\n100%\nbold \\x07")
