import re

import pytest

from hopd.doors.cli import help
from hopd.host import main
from tests.support import reference, sdk_options

ROOT = reference.PAGE.parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def test_the_command_reference_is_current():
    assert reference.PAGE.read_text() == reference.render(), "run make format"


def test_the_options_of_the_sdk_are_current():
    assert sdk_options.MODULE.read_text() == sdk_options.render(), "run make format"


def test_the_lists_of_commands_fit_80_columns():
    assert [line for line in (help.overview() + main.overview()).splitlines() if len(line) > 80] == []


def test_every_promise_names_a_test_that_exists_or_is_marked_untested():
    tests = "".join(f"{path.relative_to(ROOT)}\n{path.read_text()}" for path in ROOT.glob("tests/*/*.py"))
    promises = re.findall(r"^\| \d+ \|.*\| (.*) \|$", (ROOT / "docs/security.md").read_text(), re.MULTILINE)
    assert len(promises) > 20
    for proof in promises:
        names = re.findall("`(.*?)`", proof)
        assert proof == "Untested" or (
            names and all(f"def {it}(" in tests or f"tests/{it}\n" in tests for it in names)
        ), proof


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", it.lower().replace(" ", "-")) for it in headings], (path, anchor)
