"""The messages that docs/troubleshooting.md quotes are still the ones in the source."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
HEADINGS = re.findall("^### (.*)", (ROOT / "docs/troubleshooting.md").read_text(), re.MULTILINE)
MESSAGES = [heading.strip("`") for heading in HEADINGS if "`" in heading]


def strings_in(path: Path) -> list[str]:
    """Returns a module's string literals, with adjacent ones joined. Docstrings are left out, as no user sees them."""
    nodes = list(ast.walk(ast.parse(path.read_bytes())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = (node.value for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [value for value in constants if isinstance(value, str)]


@pytest.fixture(scope="module")
def strings_by_module() -> list[str]:
    return ["\n".join(strings_in(path)) for folder in ("hopd", "guest") for path in (ROOT / folder).rglob("*.py")]


def test_the_page_quotes_messages_in_its_headings():
    assert len(MESSAGES) >= 17


@pytest.mark.parametrize("message", MESSAGES)
def test_one_module_has_every_fixed_piece_of_a_message(message, strings_by_module):
    pieces = [piece.strip() for piece in message.split("…")]
    assert any(all(piece in strings for piece in pieces) for strings in strings_by_module), (
        "update docs/troubleshooting.md"
    )
