import itertools
from contextlib import ExitStack

import pytest

from tests.support import stand_in
from tests.support.daemon import Daemon, daemon_at_work
from tests.support.laptop import Laptop
from tests.support.model_api import ModelApi
from tests.support.templates import SharedTemplates
from tests.support.web import PHONE, chromium, logged_in

_numbers = itertools.count()


@pytest.fixture(scope="module", autouse=True)
def forked_daemons():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Daemon, "may_fork", True)
        yield


@pytest.fixture(scope="session")
def api():
    with ModelApi() as server:
        yield server


@pytest.fixture(scope="session")
def templates(tmp_path_factory, worker_id):
    own = tmp_path_factory.getbasetemp()
    return SharedTemplates((own if worker_id == "master" else own.parent) / "templates")


@pytest.fixture(scope="module")
def driver(request):
    """The fast one, unless the file sets DRIVER. One that needs both overrides this."""
    return getattr(request.module, "DRIVER", "container")


@pytest.fixture(scope="module")
def daemon(api, driver, templates, request):
    """One for each file of tests, with that file's DAEMON_FLAGS."""
    with daemon_at_work(
        api.url, "--driver", driver, *getattr(request.module, "DAEMON_FLAGS", ()), templates=templates
    ) as it:
        yield it.start()


@pytest.fixture(scope="module")
def alice(daemon):
    return daemon.person("alice")


@pytest.fixture
def newcomer(daemon):
    """A user with no boxes and no secrets."""
    return daemon.person(f"user{next(_numbers)}")


@pytest.fixture
def with_a_stand_in(newcomer):
    """A user whose agent runs the text of its task as a command."""
    stand_in.install_everywhere(newcomer, stand_in.OBEY)
    yield newcomer
    newcomer.cli("rm --purge", *(box["name"] for box in newcomer.json("ps")))


@pytest.fixture
def project(tmp_path, with_a_stand_in):
    """That user's laptop. Its repository is in the box `source` too."""
    start = "git init -q; echo 0 > retries; git add .; git commit -qm Start"
    (it := Laptop(tmp_path, with_a_stand_in)).shell(f"{start}; git push -q ssh://source+claude@hopd/~/app main").ok()
    return it


@pytest.fixture
def own_daemon(api, templates):
    """Makes daemons, not yet started, for a test that restarts one or needs its own settings."""
    with ExitStack() as stack:

        def make(*flags, **options):
            options.setdefault("templates", templates)
            return stack.enter_context(daemon_at_work(api.url, *flags, **options))

        yield make


@pytest.fixture(scope="module")
def browser():
    with chromium() as it:
        yield it


@pytest.fixture
def page(browser, newcomer):
    with logged_in(browser, newcomer) as it:
        yield it


@pytest.fixture
def phone(browser, newcomer):
    """It says yes to each confirmation."""
    with logged_in(browser, newcomer, viewport=PHONE, has_touch=True) as it:
        it.on("dialog", lambda dialog: dialog.accept())
        yield it
