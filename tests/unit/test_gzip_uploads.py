import gzip

import pytest

from hopd.doors.e2b.errors import EnvdError
from hopd.doors.e2b.files import _decompressed

pytestmark = pytest.mark.anyio
FIRST, SECOND = bytes(3_000_000), b"second"


async def unpacked(data, size):
    async def pieces():
        for start in range(0, len(data), size):
            yield data[start : start + size]

    return b"".join([it async for it in _decompressed(pieces())])


@pytest.mark.parametrize("size", [1, 100, 10**6])
async def test_every_member_is_read_and_anything_else_is_refused(size):
    whole = gzip.compress(FIRST) + gzip.compress(b"") + gzip.compress(SECOND)
    assert await unpacked(whole, size) == FIRST + SECOND
    for bad in (whole[:-1], whole + b"trailing bytes"):
        with pytest.raises(EnvdError):
            await unpacked(bad, size)
