"""The same as `wrk`, in containers."""

from tests.bench.wrk import FLAGS, measure

__all__ = ["DRIVER", "FLAGS", "measure"]
DRIVER = "container"
