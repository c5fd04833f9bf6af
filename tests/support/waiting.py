import os
import time

PATIENCE = float(os.environ.get("TEST_PATIENCE", 240))


def eventually(probe, what, patience=PATIENCE):
    """Returns the probe's first true answer."""
    deadline, pause = time.monotonic() + patience, 0.02
    while not (answer := probe()):
        assert time.monotonic() < deadline, f"never saw {what}"
        time.sleep(pause)
        pause = min(pause * 1.2, 0.25)
    return answer
