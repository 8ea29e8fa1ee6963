"""Reports, opened from a file in a real browser."""

import re

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import onnxprof
from onnxprof.results.measurement import Kernel
from onnxprof.results.tune import Change, Outcome, Trial, TuneRequest, TuneResult
from tests import graphs
from tests.report import built
from tests.running import FIXTURES, recorded, timed

KINDS = ["profile", "compare", "tune", "ops", "run", "profile-load", "profile-overload"]
BUILT = {"generation": built.generation, "samples": built.with_samples}
ROWS = "#kernel-table tbody tr"
# Pairs of labels in one chart that touch, and labels that leave their chart.
CLASHES = """() => [...document.querySelectorAll("figure svg")].filter((svg) => svg.clientWidth).flatMap((svg) => {
  const frame = svg.getBoundingClientRect();
  const labels = [...svg.querySelectorAll("text")].map((t) => [t.textContent, t.getBoundingClientRect()]);
  return labels.flatMap(([text, a], index) => [
    ...(a.left < frame.left - 1 || a.right > frame.right + 1 || a.bottom > frame.bottom + 1 ? [text] : []),
    ...labels.slice(index + 1)
      .filter(([, b]) => a.left + 1 < b.right && b.left + 1 < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom)
      .map(([other]) => `${text} | ${other}`),
  ]);
})"""  # noqa: E501


OVERFULL = "all => all.filter((e) => e.scrollWidth > e.clientWidth + 1).map((e) => e.innerText)"


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    results = {kind: saved(kind) for kind in KINDS} | {kind: BUILT[kind]() for kind in BUILT}
    return {kind: result.save(folder / kind) for kind, result in results.items()}


def saved(kind):
    return onnxprof.load(min(FIXTURES.glob(f"format-*/{kind}.json")))


def column(page, number):
    return page.locator(f"{ROWS} td:nth-child({number})").all_text_contents()


def test_case_filter_sort_and_open_row_live_in_the_url(visit, reports, width):
    page, tables = visit(reports["profile"], width, "Layers"), saved("profile")._tables
    first, other = list(tables.timed)[:2]
    assert column(page, 1)[0] == str(tables.kernels_of[first]["time_ms"].idxmax() + 1)
    page.get_by_role("button", name="#").press("Enter")
    page.fill("#search", "CONV")
    positions = list(map(int, column(page, 1)))
    assert positions == sorted(positions) and 1 < len(positions) < len(tables.kernels_of[first])
    page.locator(f"{ROWS} > td > button").first.click()
    opened = page.inner_text("#kernel-table .chosen button")
    page.select_option("#case", str(other))
    for step in (lambda: None, page.reload):
        step()
        expect(page.locator("#kernel-table .chosen button")).to_have_text(opened)
        assert (page.input_value("#case"), page.input_value("#search")) == (str(other), "CONV")
        expect(page.locator("#kernel-table [aria-sort=ascending]")).to_have_text("#")
    page.evaluate("history.back()")
    expect(page.locator("#case")).to_have_value(str(first))
    page.evaluate("history.back()")
    expect(page.locator(".opened")).to_have_count(0)


@pytest.mark.parametrize("kind", [*KINDS, *BUILT])
def test_every_tab_of_every_kind_fits_and_has_content(kind, visit, reports, width):
    page = visit(reports[kind], width)
    expect(page.locator(".answer")).to_be_in_viewport()
    for link in page.locator("nav a").all():
        link.click()
        assert link.bounding_box()["height"] >= 44
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate(CLASHES) == [] and page.locator("td").evaluate_all(OVERFULL) == []
        # On a phone nothing is beyond a table's edge, where it would be cut in mid-number.
        assert width > 400 or page.locator(".scroll").evaluate_all(OVERFULL) == []
        content = {"Graph": ".box", "Layers": ROWS}.get(link.inner_text(), ".listing")
        expect(page.locator(f"{content}:visible").first).to_be_visible()
    assert page.locator("figure:not(:has(.mark))").count() == 0


@pytest.mark.parametrize("kind", [*KINDS, *BUILT])
def test_a_mark_of_each_opening_chart_leads_to_what_it_names(kind, visit, reports):
    page = visit(reports[kind])
    charts = page.locator("#overview figure:has(.mark:not([data-inert]))").all()
    assert charts or kind == "profile-overload"
    for chart in charts:
        page.get_by_role("link", name="Overview").click()
        chart.locator(".mark:not([data-inert])").first.focus()
        expect(page.locator("#tip")).to_contain_text(re.compile(r"\w.*: .*\d"))
        page.keyboard.press("Enter")
        expect(page.locator(".chosen:focus, #kernels:focus")).to_be_in_viewport()


def test_hovering_and_the_arrow_keys_show_a_tooltip_and_a_click_opens_its_row(
    visit, reports, width
):
    page = visit(reports["samples"], width, "Layers")
    box = page.locator(".icicle [data-kernel]", has_text="down")
    box.hover()
    expect(page.locator("#tip")).to_contain_text(re.compile(r"ff\.down: [\d.]+ ms, [\d.]+%"))
    box.click()
    expect(page.locator(".opened")).to_contain_text("Weights64×32")
    page.locator(".icicle [data-module=attention]").first.click()
    assert {name.split(".")[0] for name in column(page, 2)} == {"attention"}
    page.locator("#layers figure .mark").first.focus()
    before = page.inner_text("#tip")
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip")).not_to_have_text(before)


def test_a_resting_pointer_does_not_take_the_tip_from_the_keyboard(visit, reports):
    page = visit(reports["samples"], 390, "Layers")
    page.locator(".icicle [data-kernel]", has_text="down").hover()
    page.evaluate("addEventListener('pointerover', () => (window.slid = true))")
    (mark := page.locator("#layers figure .mark").first).focus()
    page.evaluate("scrollBy(0, 150)")
    page.wait_for_function("() => window.slid")
    expect(page.locator("#tip")).to_be_visible()
    expect(page.locator("#tip")).to_have_text(mark.get_attribute("aria-label"))


def test_a_types_mark_leads_to_that_type_alone_and_names_sort_by_their_numbers(visit):
    names = {"x.10": "Add", "Z": "Add", "x.9": "Add", "Add_fused": "BiasAdd"}
    kernels = [Kernel(name, op_type, [100.0], "cpu") for name, op_type in names.items()]
    page = visit(recorded(*(replace(timed([1.0], batch), kernels=kernels) for batch in (1, 2))))
    page.locator("#overview .mark[data-types=Add]").first.press("Enter")
    page.locator("#kernel-table").get_by_role("button", name="layer").click()
    assert column(page, 2) == ["x.9", "x.10", "Z"]
    page.get_by_role("button", name="Only Add").click()
    assert len(column(page, 2)) == len(names)


def test_a_first_tap_shows_the_tooltip_and_a_second_follows_the_link(visit, reports, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("a stock Firefox cannot be given a touch screen")
    page = visit(reports["samples"], 390, "Layers", has_touch=True)
    (box := page.locator(".icicle [data-kernel]", has_text="down")).tap()
    expect(page.locator("#tip")).to_be_visible()
    expect(page.locator(".opened")).to_have_count(0)
    box.tap()
    expect(page.locator(".opened")).to_have_count(1)


def test_a_long_table_sorts_and_filters_and_a_short_one_has_no_filter(visit, reports, width):
    page = visit(reports["generation"], width, "Details")
    page.select_option("#case", "0")
    expect(page.locator(".listing", has_text="Environment").locator("input")).to_be_hidden()
    table = page.locator(".listing", has_text="Generated tokens").first
    table.locator("th:not(.text) button").filter(has_text="ms").first.click()
    place = table.locator("[aria-sort=descending]").evaluate("cell => cell.cellIndex + 1")
    cells = table.locator(f"tbody tr:visible td:nth-child({place})").all_text_contents()
    times = [float(cell) for cell in cells if cell]
    assert times == sorted(times, reverse=True) and len(times) > 1
    table.locator("input").fill("no such row")
    page.reload()
    expect(table.locator("input")).to_have_value("no such row")
    expect(table.locator("tbody tr:visible")).to_have_count(0)
    expect(table).to_contain_text("No row matches “no such row”.")


def test_copying_printing_and_focus(visit, reports, width):
    page = visit(reports["tune"], width)
    page.evaluate("navigator.clipboard.writeText = async (text) => { window.copied = text }; 0")
    page.locator(".copy").first.click()
    assert page.evaluate("window.copied") == saved("tune").best["python"]
    page = visit(reports["generation"], width, "Details")
    page.select_option("#case", "0")
    steps = page.locator(".listing", has_text="Generated tokens").locator("tbody tr:visible")
    expect(steps).to_have_count(12)
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    expect(steps).to_have_count(30)
    assert page.locator("details:not([open])").count() == 0
    page.evaluate("dispatchEvent(new Event('afterprint'))")
    page.get_by_role("link", name="Layers").click()
    # Going backwards is what scrolls a target up under the sticky bar.
    page.select_option("#case", "1")
    page.click("#more")
    page.locator(f"{ROWS} button").nth(30).focus()
    for _ in range(25):
        page.keyboard.press("Shift+Tab")
    top = page.evaluate("document.activeElement.getBoundingClientRect().top")
    assert top >= page.evaluate("document.querySelector('.bar').getBoundingClientRect().bottom")


def test_long_names_neither_cover_nor_push_out_the_figures(visit):
    names = [f"/backbone/{'a_long_module_name/' * 5}MatMul_{index}" for index in "abc"]
    page = visit(
        recorded(*(built.with_layers(names, 100.0 * n, batch=n) for n in (1, 2))), tab="Layers"
    )
    assert page.locator(".scroll, td").evaluate_all(OVERFULL) == []
    page.set_viewport_size({"width": 390, "height": 700})
    assert page.locator("html, td").evaluate_all(OVERFULL) == []


def test_a_failed_case_shows_its_reason_and_the_summary_needs_no_script(visit, reports, browser):
    page = visit(reports["profile"], tab="Layers")
    page.select_option("#case", label="cuda, batch 1 (failed)")
    expect(page.locator("#about-case")).to_contain_text("no NVIDIA driver")
    if browser.browser_type.name == "chromium":
        plain = visit(reports["profile"], java_script_enabled=False)
        assert "is spent in conv" in plain.inner_text(".findings")
        assert "by module" in plain.inner_text("#modules")


def test_a_search_with_no_winner_says_so_and_shows_what_became_of_each_fix(visit):
    trials = [
        Trial(Change("fp16", "fp16"), Outcome.FAILED, "no kernel for <Sin>"),
        Trial(
            Change("int8_static", "int8_static"),
            Outcome.OVER_LIMIT,
            output_error=0.3,
            error_samples=9,
        ),
        Trial(
            Change("no_arena", "no_arena"),
            Outcome.INCONCLUSIVE,
            ratio=0.9,
            ratio_low=0.5,
            ratio_high=1.6,
        ),
    ]
    request, result = TuneRequest("latency", max_p95_ms=1), TuneResult(0, nearest_miss=0)
    page = visit(
        recorded(timed([10.0] * 8), kind="tune", request=request, log=trials, result=result)
    )
    expect(page.locator(".answer.bad")).to_contain_text(re.compile("^No configuration.*--max-p95"))
    rows = page.locator(".listing", has_text="Fixes that were tried").locator("tbody tr")
    expect(rows).to_contain_text(
        [
            re.compile("fp16.*failed: no kernel for <Sin>", re.S),
            re.compile("int8_static.*over the error limit", re.S),
            re.compile(r"no_arena.*1\.11× \(0\.625–2\.00\).*inconclusive", re.S),
        ]
    )
    assert "best.onnx" not in page.inner_text("main")


def test_names_stay_text_in_the_page_and_its_charts(visit):
    a = built.with_layers(graphs.HOSTILE_NAMES, 100.0, side="A")
    b = built.with_layers(graphs.HOSTILE_NAMES, 900.0, side="B")
    page = visit(recorded(a, b, kind="compare", pairs=[(0, 1)]))
    assert set(graphs.HOSTILE_NAMES) <= set(page.locator("svg text").all_text_contents())
    page.get_by_role("link", name="Graph").click()
    assert set(graphs.HOSTILE_NAMES) == set(page.locator(".box b").all_text_contents())
    page.get_by_role("link", name="Layers").click()
    assert set(graphs.HOSTILE_NAMES) <= set(column(page, 2))
    page.locator(".icicle [data-kernel]", has_text="script").click()
    page.reload()
    expect(page.locator(".opened")).to_contain_text(graphs.HOSTILE_NAMES[0])
    assert page.locator("b:not(.box > b)").count() == 0
