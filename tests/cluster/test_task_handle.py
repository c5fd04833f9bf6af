"""What the daemon makes of the way in which a task closes a stream."""

import pytest

from hopd.drivers import DriverError, OutOfReachError
from hopd.drivers.nomad.task_server import TaskHandle
from tests.support.links import stream_pair

pytestmark = pytest.mark.anyio


async def answer_to(*closing):
    near, far = await stream_pair()
    far.close(*closing)
    return await TaskHandle("job", "allocation", "north").answer(near)


async def test_work_that_was_cut_short_does_not_pass_for_done():
    assert (await answer_to({"done": True, "running": True})).running
    with pytest.raises(OutOfReachError, match="north is out of touch"):
        await answer_to()
    with pytest.raises(DriverError, match="on the node north, no space"):
        await answer_to({"error": {"message": "no space"}})
