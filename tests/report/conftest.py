"""Real browsers, and results of every kind to open in them."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.running import need


@pytest.fixture(scope="module", params=["chromium", "firefox"])
def browser(request):
    name = request.param
    path = need(shutil.which(name) or shutil.which(f"{name}-esr"), name)
    with sync_playwright() as playwright:
        # This channel drives a stock Firefox, through WebDriver BiDi.
        options = {"channel": "moz-firefox"} if name == "firefox" else {}
        yield (opened := getattr(playwright, name).launch(executable_path=path, **options))
        opened.close()


@pytest.fixture(params=[390, 1300])
def width(request):
    return request.param


@pytest.fixture
def visit(browser):
    """Opens a report once its script has run. Any request or error fails the test."""
    faults, pages = [], []

    def open_report(report, width=1300, tab=None, **options):
        url = (report.save("out") if hasattr(report, "save") else report).absolute().as_uri()
        pages.append(page := browser.new_page(viewport={"width": width, "height": 700}, **options))
        page.on(
            "request", lambda r: r.url.startswith((url, "data:", "about:")) or faults.append(r.url)
        )
        page.on("console", lambda line: line.type != "error" or faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        if options.get("java_script_enabled", True):
            expect(page.locator("body.ready")).to_be_attached()
        if tab:
            page.get_by_role("link", name=tab).click()
        return page

    yield open_report
    for page in pages:
        page.close()
    assert faults == []
