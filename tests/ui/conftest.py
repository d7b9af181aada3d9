import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.processes import PATIENCE

expect.set_options(timeout=1000 * PATIENCE)


@pytest.fixture(scope="module")  # Playwright keeps an event loop running, which other tests must not meet
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), timeout=1000 * PATIENCE)


@pytest.fixture
def address_of(cli):
    def address_of(folder):
        ui = cli.start("ui", folder)
        return ui.until(lambda: re.search(r"(http://\S+)\n", ui.output))[1]

    return address_of


@pytest.fixture
def page(browser):
    """The test fails if a page runs into an error, opens a dialog or asks another host for something."""
    page = browser.new_page(viewport={"width": 1200, "height": 700})
    page.set_default_timeout(1000 * PATIENCE)
    troubles = []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("dialog", lambda dialog: (troubles.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda sent: sent.url.startswith("http://127.0.0.1:") or troubles.append(sent.url))
    yield page
    page.close()
    assert troubles == []


@pytest.fixture
def look(page, tmp_path):
    """Checks that the page fits a phone and a desk, and leaves a picture of each in the test's folder."""

    def look(name):
        for width in (375, 1200):
            page.set_viewport_size({"width": width, "height": 500})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            page.screenshot(path=tmp_path / f"{name}-{width}.png", full_page=True)

    return look
