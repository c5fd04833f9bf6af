"""The conformance suite: what every driver must do, through the protocol alone."""

import shutil
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import pytest

from hopd.catalog.builds import Catalog
from hopd.drivers import BoxSpec, Cluster, DriverConfig
from hopd.drivers.registry import driver_names, load_driver
from hopd.link.connection import hushed, open_link
from tests.support.daemon import IMAGE_DIR
from tests.support.scenarios import COUNT_WHAT_IS_NOT_ZERO, ZERO_A_FILE

pytestmark = pytest.mark.anyio


class Bench:
    def __init__(self, name, folder, options):
        self.name = name
        self.folder = folder
        self.options = options
        self.serving = AsyncExitStack()
        catalog = Catalog(IMAGE_DIR)
        self.image = catalog.require(catalog.recipe("base"))
        self.specs = []
        self.machines = []

    async def new_driver(self):
        await self.serving.aclose()
        self.driver = load_driver(self.name, DriverConfig(folder=self.folder / "driver", **self.options))
        self.driver.check_host()
        if isinstance(self.driver, Cluster):
            await self.serving.enter_async_context(self.driver.serving())
        await self.driver.prepare(self.image)

    def spec(self):
        # Longer than a socket's address, and awkward for option strings.
        folder = self.folder / f"box, {len(self.specs)}: {'x' * 100}"
        folder.mkdir()
        self.specs.append(BoxSpec(folder=folder, image=self.image, cpus=1, memory_mb=512))
        return self.specs[-1]

    def keep(self, machine):
        self.machines.append(machine)
        return machine


@asynccontextmanager
async def bench_for(name, **options):
    it = Bench(name, Path(tempfile.mkdtemp(prefix="hopd-driver-")), options)
    async with it.serving:
        await it.new_driver()
        yield it
        for machine in it.machines:
            await machine.kill()
            await machine.release()
        for spec in it.specs:
            await it.driver.destroy(spec)
    assert str(it.folder) not in Path("/proc/mounts").read_text()
    shutil.rmtree(it.folder)


# tests/cluster runs these same tests against nomad.
@pytest.fixture(params=[name for name in driver_names() if name != "nomad"])
async def bench(request):
    async with bench_for(request.param) as it:
        yield it


@asynccontextmanager
async def shell(machine):
    async with open_link(await machine.connect(), lambda stream: stream.close()) as link:

        async def run(command):
            with await link.open({"op": "command", "command": command, "env": {}}) as stream:
                return b"".join([data async for data in chunks(stream)]).decode()

        run.link = link
        yield run


async def chunks(stream):
    while data := await stream.read():
        yield data


async def test_a_machine_outlives_its_daemon_and_its_disk_outlives_it(bench):
    spec = bench.spec()
    assert await bench.driver.adopt(spec) is None
    first = bench.keep(await bench.driver.start(spec))
    async with shell(first) as run:
        await run("echo disk > file; echo memory > /dev/shm/file; sync -f /")
    await first.release()

    await bench.new_driver()
    adopted = bench.keep(await bench.driver.adopt(spec))
    async with shell(adopted) as run:
        assert await run("cat file /dev/shm/file") == "disk\nmemory\n"
    await adopted.kill()
    await adopted.kill()
    assert "killed" in await adopted.wait()
    assert await bench.driver.adopt(spec) is None

    again = bench.keep(await bench.driver.start(spec))
    async with shell(again) as run:
        assert await run("cat file; ls /dev/shm") == "disk\n"
        with suppress(ConnectionError):
            await run("sudo poweroff")
    assert await again.wait() == "the box was powered off"


async def test_a_saved_copy_stands_alone_and_keeps_what_the_driver_declares(bench):
    memory = "memory\n" if bench.driver.capabilities.keeps_memory else ""
    source, copy = bench.spec(), bench.spec()
    machine = bench.keep(await bench.driver.start(source))
    (saved := bench.folder / "saved").mkdir()
    async with shell(machine) as run:
        await run("echo disk > file; echo memory > /dev/shm/file")
        await machine.save(saved, lambda: hushed(run.link), True)
        assert await run("echo later >> file; cat file; sync -f /") == "disk\nlater\n"
    await machine.suspend()
    await machine.wait()
    await bench.driver.clone(saved, copy)
    if isinstance(bench.driver, Cluster):
        await bench.driver.discard(saved)
    shutil.rmtree(saved)

    for spec, disk in ((source, "disk\nlater\n"), (copy, "disk\n")):
        assert bench.driver.has_memory(spec) == bool(memory)
        async with shell(bench.keep(await (bench.driver.restore if memory else bench.driver.start)(spec))) as run:
            assert await run("cat file /dev/shm/file 2>/dev/null") == disk + memory
        assert not bench.driver.has_memory(spec)


async def test_a_saved_copy_has_the_zeros_that_were_written_over_the_images_files(bench):
    machine, copy = bench.keep(await bench.driver.start(bench.spec())), bench.spec()
    (saved := bench.folder / "saved").mkdir()
    async with shell(machine) as run:
        await run(f"{ZERO_A_FILE}; sync -f /")
        await machine.save(saved, lambda: hushed(run.link), True)
    await bench.driver.clone(saved, copy)
    async with shell(bench.keep(await bench.driver.start(copy))) as run:
        assert await run(COUNT_WHAT_IS_NOT_ZERO) == "0\n"


async def test_a_box_has_root_but_no_network_card_and_no_more_memory_than_its_size(bench):
    async with shell(bench.keep(await bench.driver.start(bench.spec()))) as run:
        assert await run("sudo id -u; ls /sys/class/net") == "0\nlo\n"
        assert (await run("python3 -c 'kept = [b\"x\" * 2**24 for _ in range(60)]'; echo $?")).endswith("137\n")
        assert await run("echo alive") == "alive\n"
