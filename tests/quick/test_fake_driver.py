"""The fake driver passes the suite that the real ones do, both as a VM and as a container."""

from functools import partial

import pytest

from tests.support.conformance import (  # noqa: F401  pytest collects the tests among them.
    bench_with,
    test_a_machine_outlives_its_daemon_and_its_disk_outlives_it,
    test_a_saved_copy_stands_alone_and_keeps_what_the_driver_declares,
)
from tests.support.fakes.driver import FakeDriver, FakeHost

pytestmark = pytest.mark.anyio


@pytest.fixture(params=[True, False], ids=["keeps memory", "keeps only the disk"])
async def bench(request):
    host = FakeHost()
    async with bench_with(partial(FakeDriver, host=host, keeps_memory=request.param), None) as it:
        yield it
    await host.close()
