"""Runs the real `ui` command, and works its pages as a user would."""

import re
import subprocess
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

from playwright.sync_api import expect

from support.running import program

expect.set_options(timeout=60_000)


@dataclass
class App:
    process: subprocess.Popen
    address: str
    mlflow: str | None
    token: str

    def link(self, page="", **settings):
        return f"{self.address}/{page}?{urlencode(settings | {'token': self.token})}"


@contextmanager
def serving(folder, *flags, **options):
    command = program("ui", "--port", 0, "--mlflow_port", 0, *flags)
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True, **options) as ui:
        try:
            said = ""
            while "Ctrl-C" not in said:
                assert (line := ui.stdout.readline()), said
                said += line
            (address, token), *others = re.findall(r"(http://\S+)/\?token=(\w+)", said)
            yield App(ui, address, others[0][0] if others else None, token)
        finally:
            ui.terminate()


def settle(page):
    """Waits until the page has been drawn for what was last done to it."""
    expect(page.get_by_text("Tuneyard", exact=True)).to_be_visible()
    page.wait_for_timeout(150)
    expect(page.get_by_test_id("stApp")).to_have_attribute("data-test-script-state", "notRunning")


def visit(page, address):
    page.goto(address)
    settle(page)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def box(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def write(page, label, text):
    box(page, label).fill(str(text))
    box(page, label).press("Enter")
    settle(page)


def pick(page, label, option):
    page.get_by_role("combobox", name=label).click()
    page.get_by_role("option", name=option).first.click()
    settle(page)


def take(page, label, option):
    """From the list beside a text box."""
    row = page.get_by_test_id("stHorizontalBlock").filter(has=box(page, label)).last
    row.get_by_role("button", name="List").click()
    page.get_by_role("menuitem", name=option, exact=True).click()
    settle(page)


def upload(page, label, name, content):
    file = {"name": name, "mimeType": "text/csv", "buffer": content}
    page.get_by_label(f"Upload the {label.lower()}").locator("input").set_input_files(file)
    expect(box(page, label)).to_have_value(re.compile("^uploads/"))
    settle(page)
    return box(page, label).input_value()


def mode(page, group, name):
    page.get_by_role("radiogroup", name=group, exact=True).get_by_text(name, exact=True).click()
    settle(page)


def mlflow_link(page):
    visit(page, page.url)
    return page.get_by_role("link", name="MLflow run").get_attribute("href")


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def state(page):
    return page.locator(".ty-title + .ty-pill")
