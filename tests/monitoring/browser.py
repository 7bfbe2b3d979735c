"""Drives the live page in headless Chromium."""

import os
from contextlib import contextmanager, suppress

from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys

from tests.monitoring.tools import tool
from tests.support.server import wait_for

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
# The page's timers run five times as fast, so that a test does not wait a second for each poll.
HURRY = "{ const wait = setTimeout; window.setTimeout = (then, ms = 0) => wait(then, ms / 5); }"


class Page:
    def __init__(self, driver):
        self.driver = driver

    def open(self, url, width=1280, scheme="light"):
        screen = {"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": False}
        self.driver.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", screen)
        features = [{"name": "prefers-color-scheme", "value": scheme}]
        self.driver.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
        self.driver.get(url)

    def evaluate(self, expression, *arguments):
        return self.driver.execute_script(f"return {expression}", *arguments)

    def texts(self, selector):
        """The text of each visible match, read in one go because the page redraws as it polls."""
        visible = "[...document.querySelectorAll(arguments[0])].filter((node) => node.checkVisibility())"
        return self.evaluate(f"{visible}.map((node) => node.innerText)", selector)

    def shows(self, selector, text=""):
        return wait_for(lambda: [found for found in self.texts(selector) if found and text in found], 60)[0]

    def reads(self, selector, *texts):
        """Waits until the visible matches have exactly these texts."""
        with suppress(AssertionError):  # the next one says what they have instead
            wait_for(lambda: self.texts(selector) == list(texts), 30)
            return
        assert self.texts(selector) == list(texts)

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def has_focus(self, selector):
        return self.evaluate("document.activeElement.matches(arguments[0])", selector)

    def fits(self, selector):
        """Whether all of it can be seen without scrolling sideways."""
        node = self.find(selector)
        return node.get_property("scrollWidth") <= node.get_property("clientWidth")

    def click(self, selector):
        self.find(selector).click()

    def double_click(self, selector):
        """Both clicks land on the same spot, whatever is there by the second."""
        ActionChains(self.driver, duration=0).double_click(self.find(selector)).perform()

    def tap(self, selector, across=0.5):
        node = self.find(selector)
        self.evaluate("arguments[0].scrollIntoView({block: 'center'})", node)
        box = self.evaluate("arguments[0].getBoundingClientRect()", node)
        point = {"x": box["x"] + across * box["width"], "y": box["y"] + box["height"] / 2}
        for kind, points in (("touchStart", [point]), ("touchEnd", [])):
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    def press(self, selector, *keys):
        self.find(selector).send_keys(*keys)

    def enter(self, selector, text=""):
        self.press(selector, text, Keys.ENTER)

    def complaints(self):
        """Script errors, failed loads and breaches of the content security policy since the last call."""
        return [entry["message"] for entry in self.driver.get_log("browser")]


@contextmanager
def chromium(profile):
    options = webdriver.ChromeOptions()
    options.binary_location = tool("chromium")
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    for flag in (*FLAGS, *as_root, f"--user-data-dir={profile}"):
        options.add_argument(flag)
    with webdriver.Chrome(options, webdriver.ChromeService(tool("chromedriver"))) as driver:
        driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": HURRY})
        yield Page(driver)
