import pytest

from hopd.fleet.saves.check_files import files_behind_the_check

TESTS = ["tests/a.py", "src/a.test.ts", "pkg/a_test.go", "test_a.py", "test.js", "src/conftest.py", "src/ATest.java"]
OTHERS = ["src/latest.py", "src/contest.js", "Makefile", "package.json", "pyproject.toml", "ci/check.sh", "README.md"]


@pytest.mark.parametrize(
    ("check", "defining"),
    [
        ("true", []),
        ("make test", ["Makefile"]),
        ("cd web && CI=1 npm test", ["package.json"]),
        (".venv/bin/pytest -q", ["pyproject.toml"]),
        ("./ci/check.sh", ["ci/check.sh"]),
        ("bash 'ci/check.sh' --all", ["ci/check.sh"]),
        ("grep hopd README.md", []),
    ],
)
def test_the_tests_and_what_defines_the_check_are_picked(check, defining):
    assert files_behind_the_check(check, [*TESTS, *OTHERS]) == [*TESTS, *defining]
