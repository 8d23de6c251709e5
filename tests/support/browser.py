"""Real Chromium on local files, failing on any page error or network request."""

import shutil
from contextlib import contextmanager

import pytest

LAPTOP = {"width": 1280, "height": 800}
PHONE = {"width": 375, "height": 740}


@contextmanager
def chromium():
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if executable is None:
        pytest.skip("there is no chromium on PATH")
    playwright = pytest.importorskip("playwright.sync_api")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(
            executable_path=executable, args=["--disable-background-networking"]
        )
        yield browser
        browser.close()


@contextmanager
def opened(browser, file, viewport=LAPTOP, **options):
    """Yield the page. `options` go to the browser's context: color_scheme, has_touch and so on."""
    problems = []
    address = file.resolve().as_uri()
    context = browser.new_context(viewport=viewport, offline=True, **options)
    page = context.new_page()
    page.set_default_timeout(20_000)
    page.on("pageerror", lambda error: problems.append(f"error: {error}"))
    page.on("console", lambda entry: entry.type == "error" and problems.append(entry.text))
    page.on("request", lambda sent: sent.url != address and problems.append(f"request: {sent.url}"))
    try:
        page.goto(address)
        yield page
    finally:
        context.close()
        assert not problems, problems
