import itertools
from contextlib import ExitStack

import pytest

from tests.support.daemon import daemon_at_work
from tests.support.model_api import ModelApi

_numbers = itertools.count()


@pytest.fixture(scope="session")
def api():
    with ModelApi() as server:
        yield server


@pytest.fixture(scope="module")
def driver(request):
    """The fast one, unless the file sets DRIVER. One that needs both overrides this."""
    return getattr(request.module, "DRIVER", "container")


@pytest.fixture(scope="module")
def daemon(api, driver):
    """One for each file of tests."""
    with daemon_at_work(api.url, "--driver", driver) as it:
        yield it.start()


@pytest.fixture(scope="module")
def alice(daemon):
    return daemon.person("alice")


@pytest.fixture
def newcomer(daemon):
    """A user with no boxes and no secrets."""
    return daemon.person(f"user{next(_numbers)}")


@pytest.fixture
def own_daemon(api):
    """Makes daemons, not yet started, for a test that restarts one or needs its own settings."""
    with ExitStack() as stack:
        yield lambda *flags, **options: stack.enter_context(daemon_at_work(api.url, *flags, **options))
