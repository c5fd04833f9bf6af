"""`make test-all` runs test_*.py. `make test-cluster` runs long_*.py too."""

from contextlib import contextmanager

import anyio
import pytest

from tests.cluster.nomad import HUB, cluster_at_work
from tests.support.daemon import daemon_at_work
from tests.support.model_api import ModelApi
from tests.system.test_drivers import bench_for


@pytest.fixture(scope="module")
def cluster():
    with cluster_at_work() as it:
        yield it


@pytest.fixture(scope="module")
def api(cluster):
    with ModelApi() as server:
        yield server


@pytest.fixture(scope="module")
def node_driver(request):
    return getattr(request.module, "NODE_DRIVER", "container")


@pytest.fixture(scope="module")
def controller(cluster, api, node_driver):
    """Makes a daemon for the cluster, not yet started."""

    @contextmanager
    def make(port, *flags):
        nomad = ("--driver", "nomad", "--node-driver", node_driver, "--node-listen", f"{HUB}:{port}")
        with daemon_at_work(api.url, *nomad, *flags) as it:
            it.env |= cluster.variables | {"HOPD_SSH_LISTEN": f"127.0.0.1:{port + 1000}"}
            yield it

    return make


@pytest.fixture(scope="module")
def daemon(controller):
    with controller(8423) as it:
        yield it.start()


@pytest.fixture(scope="module")
def alice(daemon):
    return daemon.person("alice")


@pytest.fixture
def me(alice, cluster):
    """Afterwards her boxes are removed, and nothing of them may be left in the cluster."""
    yield alice
    if names := [box["name"] for box in alice.json("ps")]:
        alice.cli("rm --purge", *names).ok()
    cluster.await_nothing_left()


@pytest.fixture
async def bench(cluster, node_driver, monkeypatch):
    """The conformance suite's."""
    for name, value in cluster.variables.items():
        monkeypatch.setenv(name, value)
    async with bench_for("nomad", node_driver=node_driver, node_listen=(HUB, 8424)) as it:
        yield it
        for machine in it.machines:
            await machine.kill()
        for spec in it.specs:
            await it.driver.destroy(spec)
        await anyio.to_thread.run_sync(cluster.await_nothing_left)
