"""The driver conformance suite: what every driver must do, through the protocol alone.

A file of tests imports it, and gives it a `bench` fixture. The real drivers have further tests of their Linux.
"""

import shutil
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from box_guest.protocol.wire import Kind
from hopd.drivers import BoxSpec, Cluster, DriverConfig
from hopd.link.connection import open_link, paused_link


class Bench:
    def __init__(self, make_driver, image, folder, options):
        self.make_driver = make_driver
        self.folder = folder
        self.options = options
        self.serving = AsyncExitStack()
        self.image = image
        self.specs = []
        self.machines = []

    async def new_driver(self):
        await self.serving.aclose()
        self.driver = self.make_driver(DriverConfig(folder=self.folder / "driver", **self.options))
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
async def bench_with(make_driver, image, **options):
    it = Bench(make_driver, image, Path(tempfile.mkdtemp(prefix="hopd-driver-")), options)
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


@asynccontextmanager
async def shell(machine):
    async with open_link(await machine.connect(), lambda stream: stream.close()) as link:

        async def run(command):
            with await link.open({"op": "command", "command": command, "env": {}}) as stream:
                return b"".join([data async for data in stdout_of(stream)]).decode()

        run.link = link
        yield run


async def stdout_of(stream):
    while (piece := await stream.read_any())[1]:
        if piece[0] is Kind.DATA:
            yield piece[1]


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
        await machine.save(saved, lambda: paused_link(run.link), True)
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
            assert await run("cat file /dev/shm/file") == disk + memory
        assert not bench.driver.has_memory(spec)
