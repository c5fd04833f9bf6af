import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from hopd.fleet.accounts.redaction import Redactor
from hopd.fleet.runs.transcript_lines import LineCutter, prepare_line
from hopd.store.transcripts import TranscriptWriter, read_page

CAP = 4096
batches = st.lists(st.lists(st.integers(0, 600) | st.just(CAP - 10), max_size=8), max_size=12)


@given(batches, st.integers(0, 100), st.booleans())
def test_a_transcript_is_the_newest_lines_of_a_simple_list(batches, start, reopen):
    with tempfile.TemporaryDirectory() as name:
        folder, model = Path(name), []
        writer = TranscriptWriter(folder, CAP)
        for sizes in batches:
            lines = [f"{len(model) + at}:{'x' * size}" for at, size in enumerate(sizes)]
            model += lines
            writer = TranscriptWriter(folder, CAP) if reopen else writer
            writer.append("".join(f"{line}\n" for line in lines).encode(), len(model))
        page, later = read_page(folder), read_page(folder, start)
        assert page.lines == model[page.first :] and page.next == later.next == len(model)
        assert later.lines == model[max(start, page.first) :]
        assert page.truncated == (sum(len(line) + 1 for line in model) > CAP)
        assert sum(path.stat().st_size for path in folder.glob("*.jsonl")) <= CAP


def test_appending_rewrites_nothing(tmp_path):
    writer = TranscriptWriter(tmp_path, CAP)
    writer.append(b"first\n", 6)
    (segment,) = tmp_path.glob("*.jsonl")
    with open(segment, "rb") as reader:
        assert reader.read() == b"first\n"
        writer.append(b"second\n", 13)
        assert reader.read() == b"second\n"


@pytest.mark.parametrize("unmarked", [b"two\n", b"x" * 1000 + b"\n"])
def test_lines_written_just_before_a_crash_are_not_repeated(tmp_path, unmarked):
    writer = TranscriptWriter(tmp_path, CAP)
    writer.append(b"one\n", 4)
    mark = (tmp_path / "mark").read_bytes()
    writer.append(unmarked, 8)
    (tmp_path / "mark").write_bytes(mark)

    assert read_page(tmp_path).lines == ["one"]
    writer = TranscriptWriter(tmp_path, CAP)
    assert writer.position == (4, False)
    writer.append(b"again\n", 10)
    assert read_page(tmp_path).lines == ["one", "again"]


@given(st.text("ab\n", max_size=60), st.integers(1, 20), st.booleans())
def test_lines_are_the_same_however_the_output_is_split_or_rejoined(text, size, rejoin):
    data, cutter, got = text.encode(), LineCutter(0, False, longest=8), []
    for end in range(size, len(data) + size, size):
        if rejoin:
            cutter = LineCutter(cutter.offset, cutter.mid_line, longest=8)
        got += cutter.feed(data[cutter.offset if rejoin else end - size : end] or b"") if data[cutter.offset :] else []
    got += cutter.feed(b"")
    assert got == [(line[:8], len(line) <= 8) for line in data.splitlines()]
    assert cutter.offset == len(data)


@pytest.mark.parametrize(
    "line",
    [
        json.dumps({"type": "user", "text": "é\n" * 100_000}),
        json.dumps({"type": "user", "many": list(range(100_000))}),
        json.dumps({str(key): 1 for key in range(100_000)}),
        '{"a":' * 50_000,
        "\U0001f600\x1b" * 100_000,
    ],
    ids=range(5),
)
def test_a_line_over_the_cap_becomes_small_marked_json(line):
    stored, _ = prepare_line(line.encode(), True, Redactor(), 64 * 1024)
    assert len(stored) <= 4096 and json.loads(stored)["hopd_clipped"] == {"bytes": len(line.encode())}


def test_a_line_that_fits_is_kept_exactly():
    line = b'{"b": 1.50,  "a":"\\u00e9"}'
    assert prepare_line(line, True, Redactor([("KEY", b"hunter2")]), CAP) == (line + b"\n", {"a": "é", "b": 1.5})


@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12),
    st.integers(0, 2),
    st.booleans(),
    st.integers(1, 30),
)
@example('"\\/\né', 2, True, 1)
def test_a_secret_is_masked_at_every_split_and_depth_of_escaping(middle, depth, ascii_only, size):
    secret = f"HEADHEAD{middle}TAILTAIL"
    text = f"before {secret} after"
    for _ in range(depth):
        text = json.dumps({"text": text}, ensure_ascii=ascii_only)
    data, cutter, redactor = f"{text}\n".encode(), LineCutter(0, False), Redactor([("KEY", secret.encode())])
    lines = [line for at in range(0, len(data), size) for line in cutter.feed(data[at : at + size])]
    stored = b"".join(prepare_line(raw, whole, redactor, CAP)[0] for raw, whole in lines).decode()
    assert "HEAD" not in stored and "TAIL" not in stored and "before [secret:KEY]" in stored


@pytest.mark.parametrize(
    ("raw", "whole"),
    [
        (b'{"a":"\\u0068unter2-\\u0068unter2"}', True),
        (b'{"a":"hunter2-hunter2","a":"later"}', True),
        (b'{"hunter2-hunter2":1}', True),
        (b"short line cut in hunter2-hun", False),
    ],
)
def test_a_secret_cannot_slip_through_odd_json_or_a_cut(raw, whole):
    assert b"unter2" not in prepare_line(raw, whole, Redactor([("KEY", b"hunter2-hunter2")]), 1 << 20)[0]


def test_masking_keeps_json_valid_and_covers_overlaps():
    redactor = Redactor([("FLAG", b"true"), ("WORD", b"text"), ("A", b"abcdef"), ("B", b"defghi")])
    stored, _ = prepare_line(b'{"ok":true,"text":"true abcdefghi"}', True, redactor, CAP)
    assert json.loads(stored) == {"ok": True, "text": "[secret:FLAG] [secret:A]"}
