"""The copy of a guest's RAM is exact, whatever the guest writes or frees between the passes."""

import ctypes
import os
from contextlib import closing

from hypothesis import given
from hypothesis import strategies as st

from hopd.drivers.qemu.ram_copy import RamCopy, SparseFile

PAGE, PAGES = 4096, 300
PUNCH_HOLE = 3
fallocate = ctypes.CDLL(None).fallocate
fallocate.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)
changes = st.lists(st.tuples(st.integers(0, PAGES - 1), st.integers(1, 100), st.integers(0, 255) | st.none()))


@given(changes, changes, changes)
def test_the_copy_equals_the_ram_after_the_last_pass(first, second, third):
    with open(os.memfd_create("ram"), "rb") as ram, open(os.memfd_create("copy"), "rb") as target:
        os.ftruncate(ram.fileno(), PAGE * PAGES)
        with closing(RamCopy(SparseFile(ram.fileno(), PAGE * PAGES), target.fileno(), PAGE * PAGES)) as copy:
            for made, step in ((first, copy.start), (second, copy.catch_up), (third, copy.catch_up)):
                for page, count, byte in made:
                    size = PAGE * min(count, PAGES - page)
                    if byte is None:
                        assert fallocate(ram.fileno(), PUNCH_HOLE, PAGE * page, size) == 0
                    else:
                        os.pwrite(ram.fileno(), bytes([byte]) * (size - PAGE + 1), PAGE * page + PAGE - 1)
                step()
        assert os.pread(target.fileno(), PAGE * PAGES, 0) == os.pread(ram.fileno(), PAGE * PAGES, 0)
