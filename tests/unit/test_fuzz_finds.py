from pathlib import Path

import pytest

from tests.fuzz import targets

BY_NAME = {target.__name__: target for target in targets.TARGETS}
FOUND = [
    (BY_NAME[it.name.partition("-")[0]], it.read_bytes())
    for it in sorted(Path(targets.__file__).parent.glob("found/*"))
]
SEEDS = [(target, seed) for target, seeds in targets.TARGETS.items() for seed in seeds]


@pytest.mark.parametrize(("target", "data"), FOUND + SEEDS, ids=range(len(FOUND + SEEDS)))
def test_what_once_broke_a_parser_passes_its_fuzz_target(target, data):
    target(data)
