"""For tests that run on both drivers."""

import pytest

BOTH_DRIVERS = ("container", pytest.param("vm", marks=pytest.mark.extended))
"""`make test` uses containers, which are many times quicker. `make test-all` repeats the test on VMs."""

always_on_both_drivers = pytest.mark.parametrize("driver", ["container", "vm"], indirect=True)
"""Marks the one test of a feature that `make test` runs on VMs too."""
