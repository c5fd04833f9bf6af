"""A real terminal emulator, with a shell in it. Each has a tmux server of its own."""

import shlex
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import run
from tests.support.waiting import eventually


class Terminal:
    def __init__(self, folder):
        self._folder = Path(folder)

    def tmux(self, *words):
        env = {"PATH": "/usr/bin:/bin", "HOME": str(self._folder), "LANG": "C.UTF-8", "PS1": "$ "}
        return run("tmux", "-u", "-f", "/dev/null", "-S", self._folder / "socket", *map(str, words), env=env).ok()

    @property
    def screen(self):
        return self.tmux("capture-pane", "-p")

    def _screen_with(self, phrases):
        screen = self.screen
        return screen if all(phrase in screen for phrase in phrases) else None

    def see(self, *phrases):
        try:
            return eventually(lambda: self._screen_with(phrases), phrases)
        except AssertionError as error:
            error.add_note(self.screen)
            raise

    def press(self, *keys):
        self.tmux("send-keys", *keys)

    def enter(self, text):
        self.tmux("send-keys", "-l", text)
        self.press("Enter")

    def run(self, argv):
        (self._folder / "command").write_text(shlex.join(map(str, argv)))
        self.enter('. ~/command; echo "it exited $?"')

    def record(self):
        """Returns the file that gets every byte which the terminal is sent from now on."""
        path = self._folder / "sent"
        path.touch()
        self.tmux("pipe-pane", f"cat > {path}")
        return path


@contextmanager
def terminal(columns=80, rows=24):
    with tempfile.TemporaryDirectory() as folder:
        emulator = Terminal(folder)
        emulator.tmux("new-session", "-d", "-x", columns, "-y", rows, "sh")
        try:
            yield emulator
        finally:
            emulator.tmux("kill-server")
