"""Headless Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest

# Without these, Chromium calls Google's servers at every start.
_QUIET = [
    *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
    *("--disable-quic", "--no-first-run", "--disable-gpu"),
]


@contextmanager
def browser():
    """Playwright's handle on the Chromium on PATH. Skips the test if there is none."""
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("No chromium on PATH. On Debian: apt-get install chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=_QUIET)
        try:
            yield chromium
        finally:
            chromium.close()


@contextmanager
def browser_page(width=1280, height=900):
    with browser() as chromium:
        yield chromium.new_page(viewport={"width": width, "height": height})
