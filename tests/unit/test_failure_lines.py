"""The reason for a failure, from what each tool really printed. The files differ from that only in their paths."""

from pathlib import Path

import pytest

from hopd.fleet.runs.failure_lines import failure_lines

OUTPUTS = Path(__file__).parents[1] / "fixtures/failures"
TYPE_ERROR = "error TS2322: Type 'string' is not assignable to type 'number'."
EXPECTED = {
    "pytest": [
        "test_retry.py::test_retries_three_times · AssertionError: it gave up too early",
        "test_retry.py::test_names · KeyError: 'b'",
    ],
    "pytest-import": ["ModuleNotFoundError: No module named 'missing_module'"],
    "unittest": ["test_tries · AssertionError: 1 != 3"],
    "traceback": ["AssertionError: three tries were expected"],
    "jest": [
        "retry › tries three times · expect(received).toBe(expected) // Object.is equality · Expected: 3 · Received: 1"  # noqa: RUF001
    ],
    "tape": ["should be deeply equivalent · num.js:15", "should be deeply equivalent · num.js:27"],
    "nyc-import": ["Error: Cannot find module 'just-camel-case'"],
    "npm-ci": ["E404 · 404 File not found - GET http://pkgs.test/npm/nyc"],
    "go-test": ["TestTries · retry_test.go:3: got 1 tries, want 3"],
    "go-build": ["retry/retry.go:2:23: undefined: missing"],
    "cargo-test": ["tries_three_times · src/lib.rs:2:42 · assertion `left == right` failed · left: 1 · right: 3"],
    "cargo-build": ["error[E0308]: mismatched types · src/lib.rs:1:24"],
    "tsc": [f"retry.ts(1,7): {TYPE_ERROR}", "retry.ts(2,1): error TS2304: Cannot find name 'missing'."],
    "tsc-pretty": [f"retry.ts:1:7 - {TYPE_ERROR}", "retry.ts:2:1 - error TS2304: Cannot find name 'missing'."],
    "make-cc": ["retry.c:1:21: error: ‘tries’ undeclared (first use in this function)"],  # noqa: RUF001
    "make-target": ["make: *** No rule to make target 'nothing'.  Stop."],
}


@pytest.mark.parametrize("tool", EXPECTED)
@pytest.mark.parametrize("line_end", ["", "\r"])
def test_the_lines_that_say_what_failed_are_picked(tool, line_end):
    output = (OUTPUTS / f"{tool}.txt").read_text().split("\n")
    assert failure_lines([line + line_end for line in output]) == EXPECTED[tool]


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("\x1b[31mAssertionError: 1 != 2\x1b[0m\nmake: *** [test] Error 1", ["AssertionError: 1 != 2"]),
        ("10%\r50%\rno space left\nnpm error code 1\nmake[1]: Leaving directory '/a'", ["no space left"]),
        ("make: *** [Makefile:2: test] Error 1", ["make: *** [Makefile:2: test] Error 1"]),
        (
            "x\n\nE   ValueError: the whole reason\nFAILED a.py::test_b - ValueError: the wh...",
            ["ValueError: the whole reason"],
        ),
        ("\n \n", []),
    ],
)
def test_other_output_gives_its_own_last_line(output, expected):
    assert failure_lines(output.split("\n")) == expected
