from contextlib import ExitStack

import pytest

from tests.support.fakes.daemon import fake_daemon


@pytest.fixture
def own_daemon(tmp_path, monkeypatch):
    """Makes a daemon, not yet started, with settings of its own."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(fake_daemon(tmp_path, monkeypatch, **options))


@pytest.fixture
def daemon(request, own_daemon):
    """A test chooses its settings with `@pytest.mark.daemon(...)`."""
    marker = request.node.get_closest_marker("daemon")
    return own_daemon(**marker.kwargs if marker else {}).start()


@pytest.fixture
def alice(daemon):
    return daemon.person("alice")


@pytest.fixture
def me(alice):
    """Alice, with an agent credential."""
    alice.set_secret("ANTHROPIC_API_KEY", "sk-ant-made-up")
    return alice


@pytest.fixture
def newcomer(daemon):
    return daemon.person("newcomer")


@pytest.fixture
def notices(alice, daemon):
    """Gives the bodies of all the notices that Alice's webhook has had, once none is waiting."""
    alice.cli("notify set https://ntfy.example/topic").ok()

    def delivered():
        daemon.sleep(30)
        return daemon.webhooks.posts

    return delivered
