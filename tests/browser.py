"""Pages in a real browser."""

import contextlib
import shutil

import pytest
from playwright.sync_api import sync_playwright

SCREENS = {
    False: {"viewport": {"width": 1400, "height": 900}},
    True: {"viewport": {"width": 390, "height": 844}, "has_touch": True},
}
MISFITS = """() => {
  const width = document.documentElement.clientWidth, found = [];
  if (document.documentElement.scrollWidth > width) found.push("the page scrolls sideways");
  for (const each of document.querySelectorAll("td, video, .chart, .picture, .findings li")) {
    const box = each.getBoundingClientRect();
    const least = each.matches("video") ? 250 : each.matches("td:not(.text)") ? 0 : 90;
    if (box.width && (box.right > width || box.width < least)) found.push(each.outerHTML.slice(0, 80));
    if (each.matches("video:not([controls])")) found.push("a video has no controls");
  }
  return found;
}"""


@contextlib.contextmanager
def visitor():
    """Gives a function that opens a page offline, with a list of the errors that it logs and all that it asks for."""
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)

        def visit(file, phone=False):
            page, trouble = browser.new_page(offline=True, **SCREENS[phone]), []
            page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("request", lambda request: request.url != file.as_uri() and trouble.append(request.url))
            page.goto(file.as_uri())
            assert page.locator(".chart.js-plotly-plot").count() == page.locator(".chart").count()
            assert page.locator(".chart, .picture").count()
            return page, trouble

        yield visit


def misfits(page):
    """Lists what is off the screen, or too narrow to read."""
    return page.evaluate(MISFITS)
