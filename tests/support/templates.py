"""Shares VM templates among the daemons of one test run, so that each image and size is booted once, not per test."""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path


class SharedTemplates:
    """A template is never written to, so links will do. A daemon removes those that do not fit it."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir(exist_ok=True)

    def give_to(self, state):
        if not (state / "hopd.db").exists() and self._is_beside(state):
            state.mkdir(mode=0o700, exist_ok=True)
            shutil.copytree(self._folder, state / "templates", copy_function=os.link, dirs_exist_ok=True)

    def take_from(self, state):
        for template in state.glob("templates/*") if self._is_beside(state) else ():
            if not template.name.startswith("draft."):
                with tempfile.TemporaryDirectory(dir=self._folder.parent) as scratch, suppress(OSError):
                    Path(shutil.copytree(template, f"{scratch}/copy", copy_function=os.link)).rename(
                        self._folder / template.name
                    )

    def _is_beside(self, state):
        return (state if state.exists() else state.parent).stat().st_dev == self._folder.stat().st_dev
