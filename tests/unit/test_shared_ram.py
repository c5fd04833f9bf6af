"""A private mapping of a sealed memory is saved exactly, whatever is written to it."""

import gc
import mmap
import os
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hopd.drivers.qemu import shared_ram
from hopd.drivers.qemu.changed_pages import apply_changes
from hopd.drivers.qemu.shared_ram import Origins, SharedRam

PAGE, PAGES = 4096, 200
SIZE = PAGE * PAGES
writes = st.lists(st.tuples(st.integers(0, PAGES - 1), st.integers(1, 100), st.sampled_from((0, 1, 2))), max_size=6)


def write(memory, made):
    for page, count, byte in made:
        memory.seek(page * PAGE)
        memory.write(bytes([byte]) * PAGE * min(count, PAGES - page))


@given(writes, writes, writes)
def test_a_fork_and_a_suspend_both_have_all_of_it(saved, before, during):
    with tempfile.TemporaryDirectory() as name:
        (box := Path(name, "box")).mkdir()
        with open(box / "memory", "wb") as file:
            file.truncate(SIZE)
            write(file, saved)
        with open(shared_ram._sealed_copy(box / "memory"), "rb") as origin:
            with mmap.mmap(origin.fileno(), SIZE, mmap.MAP_PRIVATE) as guest:
                ram = SharedRam(box, os.getpid(), SIZE)
                write(guest, before)
                with ram.copying_to(Path(name)) as copy:
                    copy.start()
                    write(guest, during)
                    copy.catch_up()
                ram.save()
                expected = guest[:]
        assert Path(name, "memory").read_bytes() == expected
        with open(box / "memory", "r+b") as woken:
            apply_changes(box / "changes", woken.fileno(), SIZE)
            assert woken.read() == expected
            os.truncate(box / "changes", (box / "changes").stat().st_size - 16)
            with pytest.raises(ValueError, match="cut short"):
                apply_changes(box / "changes", woken.fileno(), SIZE)


@pytest.mark.anyio
async def test_a_memory_is_shared_once_it_has_two_copies_and_freed_with_the_last(tmp_path, monkeypatch):
    (tmp_path / "memory").write_bytes(b"x" * SIZE)
    origins = Origins()
    assert origins.of(tmp_path) is None
    monkeypatch.setattr(shared_ram, "_SHARE_FROM", SIZE)
    first = origins.of(tmp_path)
    assert not first.has_copies
    assert origins.of(tmp_path) is first and first.has_copies
    memfd = await first.sealed(tmp_path / "memory")
    with pytest.raises(PermissionError):
        os.pwrite(memfd, b"y", 0)
    del first
    gc.collect()
    assert not Path(f"/proc/self/fd/{memfd}").exists() and not origins.of(tmp_path).has_copies
