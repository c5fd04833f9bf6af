"""Debian's Firefox, driven by Selenium: Playwright drives only a Firefox of its own making."""

import json
import tempfile
from contextlib import contextmanager, suppress

from selenium import webdriver
from selenium.common import exceptions
from selenium.webdriver.common.by import By

from hopd.system.programs import find_program
from tests.support.programs import program_from_conda
from tests.support.waiting import eventually


class Tab:
    def __init__(self, driver):
        self.driver = driver

    def _when_there(self, path, act):
        """A live page may replace the element at any moment."""

        def attempt():
            with suppress(
                exceptions.NoSuchElementException,
                exceptions.StaleElementReferenceException,
                exceptions.ElementNotInteractableException,
                exceptions.ElementClickInterceptedException,
            ):
                act(self.driver.find_element(By.XPATH, path))
                return True

        try:
            eventually(attempt, f"the page have {path}")
        except AssertionError as error:
            error.add_note(f"{self.driver.current_url} shows:\n{self.driver.find_element(By.TAG_NAME, 'body').text}")
            raise

    def see(self, words):
        self._when_there(f"//body[contains(., {json.dumps(words, ensure_ascii=False)})]", lambda _: None)

    def click(self, words):
        self._when_there(
            f"//*[normalize-space(text()) = {json.dumps(words, ensure_ascii=False)}]", lambda it: it.click()
        )

    def type(self, attribute, text):
        self._when_there(f"//*[@{attribute}]", lambda it: it.send_keys(text))


def geckodriver():
    return program_from_conda("geckodriver", "0.37")


@contextmanager
def firefox(driver_program):
    """Firefox calls its maker's servers by itself, so use this only in a network namespace of one's own."""
    options = webdriver.FirefoxOptions()
    options.binary_location, options.unhandled_prompt_behavior = find_program("firefox-esr"), "accept"
    options.add_argument("--headless")
    with tempfile.TemporaryDirectory() as home:
        service = webdriver.FirefoxService(str(driver_program), env={"HOME": home, "PATH": "/usr/bin:/bin"})
        with webdriver.Firefox(options, service) as driver:
            driver.set_window_size(390, 800)
            yield Tab(driver)
