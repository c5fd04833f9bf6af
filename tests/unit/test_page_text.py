"""What the dashboard makes of a box's Markdown and patches."""

import pytest

from hopd.doors.web.markdown import to_html
from hopd.doors.web.patches import files_in, first_lines_of, more_lines_of

LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">{}</a>'


@pytest.mark.parametrize(
    ("reply", "html"),
    [
        ("<img src=x onerror=alert(1)>", "&lt;img src=x onerror=alert(1)&gt;"),
        ("[a](javascript:alert(1))", "[a](javascript:alert(1))"),
        ("[a](/logout) [b](//evil.test)", "[a](/logout) [b](//evil.test)"),
        ("see setup.py", "see setup.py"),
        ("https://a.test/b", LINK.format("https://a.test/b", "https://a.test/b")),
        ("[bank.test](http://evil.test)", LINK.format("http://evil.test", "bank.test") + " (evil.test)"),
        ("<http://a.test@evil.test>", LINK.format(*["http://a.test@evil.test"] * 2) + " (evil.test)"),
        ("![chart](http://a.test/c.png)", LINK.format("http://a.test/c.png", "chart") + " (a.test)"),
        ("[![c](http://a.test/c)](http://b.test)", LINK.format("http://b.test", "c") + " (b.test)"),
        ("[a <http://a.test>](http://b.test)", LINK.format("http://b.test", "a http://a.test") + " (b.test)"),
        ("[a]() ![b]()", "a b"),
    ],
)
def test_a_reply_loads_nothing_and_shows_where_its_links_lead(reply, html):
    assert to_html(reply) == f"<p>{html}</p>\n"


def test_an_entity_cannot_spell_a_character_that_turns_text_round():
    assert "\u202e" not in to_html("a&#x202e;b")


def test_lines_are_numbered_on_their_own_side_and_paths_are_unquoted():
    patch = (
        b'diff --git "a/M\\303\\274 \\"x" "b/M\\303\\274 \\"x"\n--- a\n+++ b\n'
        b"@@ -7,3 +9,3 @@\n a\r\n-b\n+c\n\\ No newline at end of file\n@@ -20 +30 @@\n+d\n"
    )
    (file,) = first_lines_of(files_in(patch))
    assert (file.path, file.added, file.removed) == ('Mü "x', 2, 1)
    assert [it for it in file.lines if it.number] == [
        ("same", 9, " a"),
        ("removed", 8, "-b"),
        ("added", 10, "+c"),
        ("added", 30, "+d"),
    ]
    assert more_lines_of(files_in(patch), 0, "", 6).lines == file.lines[6:]
