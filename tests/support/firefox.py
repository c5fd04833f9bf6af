"""Debian's Firefox, driven over Marionette: Playwright drives only a Firefox of its own making."""

import json
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from marionette_driver import By, errors
from marionette_driver.marionette import Marionette

from hopd.programs import find_program
from tests.support.waiting import PATIENCE, eventually

_PREFERENCES = {"network.proxy.type": 0, "browser.shell.checkDefaultBrowser": False}


class Tab:
    def __init__(self, driver):
        self.driver = driver

    def _when_there(self, path, act):
        """A live page may replace the element at any moment."""

        def attempt():
            with suppress(
                errors.NoSuchElementException,
                errors.StaleElementException,
                errors.ElementNotInteractableException,
                errors.ElementClickInterceptedException,
            ):
                act(self.driver.find_element(By.XPATH, path))
                return True

        eventually(attempt, f"the page have {path}")

    def see(self, words):
        self._when_there(f"//body[contains(., {json.dumps(words)})]", lambda _: None)

    def click(self, words):
        self._when_there(f"//*[normalize-space(text()) = {json.dumps(words)}]", lambda it: it.click())

    def type(self, attribute, text):
        self._when_there(f"//*[@{attribute}]", lambda it: it.send_keys(text))


@contextmanager
def firefox():
    """Firefox calls its maker's servers by itself, so use this only in a network namespace of one's own."""
    with tempfile.TemporaryDirectory() as home:
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _PREFERENCES.items())
        Path(home, "user.js").write_text("".join(lines))
        argv = [find_program("firefox-esr"), "--headless", "--marionette", "--no-remote", "--profile", home]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(argv, env={"HOME": home, "PATH": "/usr/bin:/bin"}, **quiet) as process:
            try:
                driver = Marionette("127.0.0.1", startup_timeout=PATIENCE)
                driver.raise_for_port(PATIENCE)
                driver.start_session({"unhandledPromptBehavior": "accept"})
                driver.set_window_rect(width=390, height=800)
                yield Tab(driver)
                driver.delete_session()
            finally:
                process.terminate()
