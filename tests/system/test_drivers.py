"""The conformance suite on the real drivers, and what their Linux must be like."""

from dataclasses import replace
from functools import partial

import anyio
import pytest

from hopd.catalog.builds import Catalog
from hopd.drivers.registry import driver_names, load_driver
from hopd.link.connection import paused_link
from tests.support.conformance import (  # noqa: F401  pytest collects the tests among them.
    bench_with,
    shell,
    test_a_machine_outlives_its_daemon_and_its_disk_outlives_it,
    test_a_saved_copy_stands_alone_and_keeps_what_the_driver_declares,
)
from tests.support.daemon import IMAGE_DIR
from tests.support.scenarios import COUNT_WHAT_IS_NOT_ZERO, ZERO_A_FILE
from tests.support.waiting import PATIENCE

pytestmark = pytest.mark.anyio


def bench_for(name, **options):
    catalog = Catalog(IMAGE_DIR)
    return bench_with(partial(load_driver, name), catalog.require(catalog.recipe("base")), **options)


# tests/cluster runs these same tests against nomad.
@pytest.fixture(params=[name for name in driver_names() if name != "nomad"])
async def bench(request):
    async with bench_for(request.param) as it:
        yield it


async def test_a_saved_copy_has_the_zeros_that_were_written_over_the_images_files(bench):
    machine, copy = bench.keep(await bench.driver.start(bench.spec())), bench.spec()
    (saved := bench.folder / "saved").mkdir()
    async with shell(machine) as run:
        await run(f"{ZERO_A_FILE}; sync -f /")
        await machine.save(saved, lambda: paused_link(run.link), True)
    await bench.driver.clone(saved, copy)
    async with shell(bench.keep(await bench.driver.start(copy))) as run:
        assert await run(COUNT_WHAT_IS_NOT_ZERO) == "0\n"


async def test_a_box_has_root_but_no_network_card_and_no_more_memory_than_its_size(bench):
    async with shell(bench.keep(await bench.driver.start(bench.spec()))) as run:
        assert await run("sudo id -u; ls /sys/class/net") == "0\nlo\n"
        assert (await run("python3 -c 'kept = [b\"x\" * 2**24 for _ in range(60)]'; echo $?")).endswith("137\n")
        assert await run("echo alive") == "alive\n"


async def test_a_guest_answers_each_of_many_daemons_at_its_first_greeting(bench, monkeypatch):
    """With two CPUs, a VM's supervisor can read a greeting before Linux has noted that the port is connected."""
    monkeypatch.setattr("hopd.link.connection._GREETING_TIMEOUT", 3600)
    machine = bench.keep(await bench.driver.start(replace(bench.spec(), cpus=2)))
    for _ in range(150):
        with anyio.fail_after(PATIENCE):
            async with shell(machine) as run:
                assert "error" in await run.link.call({"op": "unknown"})
