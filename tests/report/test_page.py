"""Reports, opened from a file in a real browser."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

import onnxprof
from tests import graphs
from tests.running import FIXTURES, need, quick

KINDS = ["profile", "compare", "tune", "ops"]
ROWS = "#kernel-table tbody tr"
# Pairs of labels in one chart that touch, and labels that leave their chart.
CLASHES = """() => [...document.querySelectorAll("svg")].flatMap((svg) => {
  const frame = svg.getBoundingClientRect();
  const labels = [...svg.querySelectorAll("text")].map((t) => [t.textContent, t.getBoundingClientRect()]);
  return labels.flatMap(([text, a], index) => [
    ...(a.left < frame.left - 1 || a.right > frame.right + 1 || a.bottom > frame.bottom + 1 ? [text] : []),
    ...labels.slice(index + 1)
      .filter(([, b]) => a.left + 1 < b.right && b.left + 1 < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom)
      .map(([other]) => `${text} | ${other}`),
  ]);
})"""  # noqa: E501


@pytest.fixture(scope="module")
def browser():
    path = need(shutil.which("chromium") or shutil.which("google-chrome"), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a result's report. Any request or error fails the test."""
    faults, pages = [], []

    def open_report(result, **options):
        url = result.save("out").absolute().as_uri()
        pages.append(page := browser.new_page(**options))
        page.on("request", lambda request: request.url == url or faults.append(request.url))
        page.on("console", lambda line: line.type != "error" or faults.append(line.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(url)
        return page

    yield open_report
    for page in pages:
        page.close()
    assert faults == []


def saved(kind):
    return onnxprof.load(FIXTURES / "format-1" / f"{kind}.json")


def column(page, number):
    return page.locator(f"{ROWS} td:nth-child({number})").all_inner_texts()


@pytest.mark.parametrize("kind", KINDS)
def test_switch_case_sort_search_and_open_a_row(kind, visit):
    result = saved(kind)
    page = visit(result)
    expect(page.locator("#count")).to_contain_text("Showing")
    traced = list(result._tables.timed)
    other = next(index for index in traced if str(index) != page.input_value("#case"))
    before = page.inner_text("#case-view")
    page.select_option("#case", str(other))
    kernels = result._tables.kernels_of[other]
    assert page.inner_text("#case-view") != before
    expect(page.locator(ROWS)).to_have_count(len(kernels))
    assert column(page, 1)[0] == str(kernels["time_ms"].idxmax() + 1)

    heading = page.get_by_role("button", name="#")
    heading.press("Enter")
    assert column(page, 1) == [str(position + 1) for position in range(len(kernels))]
    heading.click()
    assert column(page, 1)[0] == str(len(kernels))

    layer = kernels["layers"][kernels["time_ms"].idxmax()][0]
    page.fill("#search", "no such layer")
    expect(page.locator(ROWS)).to_have_count(0)
    page.fill("#search", layer.upper())
    page.locator(f"{ROWS} button").first.click()
    expect(page.locator(".opened")).to_contain_text(layer)
    expect(page.locator(".opened")).to_contain_text("Outputs")


@pytest.mark.parametrize("kind", KINDS)
def test_nothing_overflows_or_overlaps_on_a_phone(kind, visit):
    page = visit(saved(kind), viewport={"width": 375, "height": 700}, color_scheme="dark")
    expect(page.locator("#count")).to_contain_text("Showing")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert page.locator("svg").count() > 1
    assert page.evaluate(CLASHES) == []


def test_long_names_neither_cover_nor_push_out_the_figures(visit):
    names = [f"/backbone/{'a_long_module_name/' * 5}MatMul_{index}" for index in range(3)]
    page = visit(quick(graphs.mlp(names, 256), batch=[1, 2]))
    expect(page.locator("#count")).to_contain_text("Showing")
    overfull = "all => all.filter((e) => e.scrollWidth > e.clientWidth).map((e) => e.innerText)"
    assert page.locator(".scroll, td").evaluate_all(overfull) == []
    page.set_viewport_size({"width": 375, "height": 700})
    assert page.locator("html, td").evaluate_all(overfull) == []


def test_a_failed_case_shows_its_reason_and_the_summary_needs_no_script(visit):
    result = saved("profile")
    page = visit(result)
    expect(page.locator("#count")).to_contain_text("Showing")
    page.select_option("#case", label="cuda, batch 1 (failed)")
    expect(page.locator("#case-view")).to_contain_text("no NVIDIA driver")
    plain = visit(result, java_script_enabled=False)
    assert "Conv takes" in plain.inner_text(".findings")
    assert "Time per module" in plain.inner_text("#case-view")


def test_a_module_opens_to_show_its_parts(visit):
    page = visit(quick(graphs.mlp(["/block/left/MatMul", "/block/right/MatMul"], 512)))
    part = page.locator(".modules .name", has_text="right")
    expect(part).to_be_hidden()
    page.locator(".modules summary", has_text="block").press("Enter")
    expect(part).to_be_visible()


def test_names_stay_text_in_the_page_and_its_charts(visit):
    a, b = (quick(graphs.mlp(graphs.HOSTILE_NAMES, width), runs=20) for width in (64, 1024))
    page = visit(onnxprof.compare(a, b))
    expect(page.locator("#count")).to_contain_text("Showing")
    page.select_option("#case", "1")
    assert set(graphs.HOSTILE_NAMES) <= set(column(page, 2))
    assert set(graphs.HOSTILE_NAMES) <= set(page.locator("svg text").all_text_contents())
    assert page.locator("b").count() == 0
