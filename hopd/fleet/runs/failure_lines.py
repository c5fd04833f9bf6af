"""Picks from a failed command's output the lines that say what failed.

A test runner ends with its totals, and make or npm then adds a line of its own, so the last line seldom does.
"""

import re

MOST_FAILURES = 3
LINES_SEARCHED = 2000
_LONGEST_LINE = 300
_LINES_NEAR_THE_END = 20

_TERMINAL_CODE = re.compile(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]{0,2000}(\x07|\x1b\\)|\([0-B])")

# Each pattern matches one failure, and its groups are the words to show. The first pattern that matches anything wins.
_OF_KNOWN_TOOLS = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (
        r"^(?:FAILED|ERROR) (\S+(?:\[.*\])?) - (.*[^.\n]\.{0,2})$",  # pytest's summary, unless that is cut short
        r"(?<!\n)\n(?:[^E\n].*)?\nE {3,}(\S.*)",  # pytest's first line about an exception
        r"^(?:FAIL|ERROR): (\w+) \(.*\n(?:.*\n){1,60}?([\w.]*(?:Error|Exception)\b.*)",  # unittest
        r"^ *● (?!Console$)(.+)\n\n +(\S.*)(?:\n\n +(Expected.*)\n +(Received.*))?",  # jest
        # TAP, as tape and node --test print it
        r"^ *not ok \d+ (?:- )?(?!.*# TODO)(.+)(?:\n(?: .*\n){1,30}? +(?:at|location): .*/([^/\s]+:\d+):\d+)?",
        r"^ *--- FAIL: (\S+).*\n(?: +(\S+\.go:\d+:.*)|(panic: .*))",  # go test
        r"^ *--- FAIL: (\S+)",
        r"^thread '(.*?)'.* panicked at (.*):\n(.*)(?:\n +(left: .*)\n +(right: .*))?",  # cargo test
        r"^(error(?:\[E\d+\])?: .*)\n +--> (.*)",  # rustc
        r"^(\S+(?:\(\d+,\d+\):|:\d+:\d+ -) error TS\d+: .*)",  # tsc
        r"^(\S+:\d+(?::\d+)?: (?:fatal )?error: .*)",  # gcc, clang, javac and mypy
        r"^(\S+\.go:\d+:\d+: .*)",  # go build
        r"^  throw .*\n +\^\n\n(\w*Error\b.*)",  # node, for an exception that nothing caught
        r"^npm (?:error|ERR!) code (?!ELIFECYCLE)(E\w+)\nnpm (?:error|ERR!) (.+)",  # npm install
    )
]
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)( \[\w+\])?: ")
_EPILOGUE = re.compile(
    r"g?make(\[\d+\])?: (\*\*\* \[|Leaving directory)|npm (error|ERR!|notice)"
    r"|error Command failed|info Visit|ELIFECYCLE|[-=|+]{10,}$"
)


def without_colour(text: str) -> str:
    """Removes the codes with which a program colours its output, or moves about in it."""
    return _TERMINAL_CODE.sub("", text)


def _as_seen(line: str) -> str:
    """Returns what a terminal would be left showing of a line, which a progress bar may have written many times."""
    return without_colour(line[-20_000:]).rstrip().rpartition("\r")[2][:_LONGEST_LINE]


def known_failures(output: list[str]) -> list[str]:
    """Returns a line for each of the first few failures, if the output is that of a tool which hopd knows."""
    text = "\n".join(map(_as_seen, output))
    for pattern in _OF_KNOWN_TOOLS:
        failures = dict.fromkeys(" · ".join(filter(None, match.groups())) for match in pattern.finditer(text))
        if failures:
            return [failure[:_LONGEST_LINE] for failure in failures][:MOST_FAILURES]
    return []


def failure_lines(output: list[str]) -> list[str]:
    """Returns a line for each of the first few failures in the output, or else the line with which it ends."""
    if failures := known_failures(output):
        return failures
    last_lines = [line.strip() for line in map(_as_seen, output) if line][-_LINES_NEAR_THE_END:]
    exceptions = [line for line in last_lines if _EXCEPTION.match(line)]
    programs_own = [line for line in last_lines if not _EPILOGUE.match(line)]
    return (exceptions or programs_own or last_lines)[-1:]


def last_words(output: list[str], count: int) -> list[str]:
    """Returns the last lines that are not blank, joined into one. It is for output that has no failures to pick."""
    lines = [line for line in (_as_seen(line).strip() for line in output) if line]
    return ["; ".join(lines[-count:])] if lines else []
