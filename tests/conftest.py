import signal
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# A shell starts a background job with SIGINT ignored. The programs that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def anyio_backend():
    return "asyncio", {"use_uvloop": True}


# A worker takes a whole file at a time. If a long one came last, the other workers would have nothing to do meanwhile.
# `make test ARGS=--durations=50` shows which are long.
LONG_FILES = (
    "cluster/test_cluster.py",
    "system/test_images_in_vms.py",
    "system/test_install.py",
    "system/test_debian_13.py",
    "system/test_upgrade.py",
    "system/test_image_builds.py",
    "system/test_agent_conformance.py",
    "system/test_steering.py",
    "system/test_task_model.py",
    "system/test_reviewing.py",
    "system/test_phone.py",
    "system/test_clean_check.py",
    "system/test_pushing.py",
    "system/test_building_on.py",
    "system/test_pull_requests.py",
    "system/test_qemu.py",
    "system/test_mcp.py",
    "system/test_limits.py",
    "system/test_upkeep.py",
    "system/test_keeping_work.py",
    "system/test_copies.py",
    "system/test_idleness.py",
    "system/test_boxes.py",
    "system/test_apps.py",
    "system/test_suspend.py",
    "system/test_drivers.py",
    "system/test_images.py",
    "system/test_saving.py",
    "system/test_browse.py",
)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Puts the long files first, then the other system tests, and the quick tests last."""

    def rank(item):
        name = item.path.relative_to(Path(__file__).parent).as_posix()
        if name in LONG_FILES:
            return LONG_FILES.index(name)
        return len(LONG_FILES) if name.startswith("system/") else len(LONG_FILES) + 1

    items.sort(key=rank)
