"""Pointing, searching, linking and printing, in a real browser."""

import io

import numpy as np
import pypdf
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import onnxprof
from onnxprof.results.measurement import Kernel
from tests.running import FIXTURES, recorded, timed

ROWS = "#kernel-table tbody tr"
# Points at each mark's centre, and at a box's corners. Gives the marks that another answered for.
MISSED = """() => [...document.querySelectorAll("rect.mark")].flatMap((mark, _, all) => {
  mark.scrollIntoView({ block: "center" });
  const [box, scale] = [mark.getBoundingClientRect(), mark.getScreenCTM().a];
  const [across, down] = [box.width, box.height].map((size) => Math.max(size / 2 - 5.5 * scale, 0));
  const same = (other) => other.parentNode === mark.parentNode && ["x", "y", "width", "height"].every((key) => other.getAttribute(key) === mark.getAttribute(key));
  return [0, -1, 1].flatMap((side) => {
    const [clientX, clientY] = [box.left + box.width / 2 + side * across, box.top + box.height / 2 + side * down];
    const event = new PointerEvent("pointermove", { bubbles: true });
    Object.defineProperties(event, { clientX: { value: clientX }, clientY: { value: clientY } });
    document.elementFromPoint(clientX, clientY).dispatchEvent(event);
    const told = document.querySelector(".told");
    return told && same(told) ? [] : [mark.dataset.text ?? mark.textContent];
  });
})"""  # noqa: E501


def kernels(scale):
    """A crowd of 218, as in a real model. Every fourth is tiny, and each has a fused layer."""
    random = np.random.default_rng(0)
    return [
        Kernel(
            f"k{i}",
            "Conv",
            [scale * (random.uniform(150, 300) if i % 4 else 1 + i / 100)],
            "cpu",
            "model",
            [f"block{i // 80}.conv{i}", f"norm{i}"],
            ["Conv", "BatchNormalization"],
            f"block{i // 80}",
            flops=int(random.uniform(1e6, 2e6)),
            read_bytes=int(random.uniform(1e5, 2e5)),
            written_bytes=0,
        )
        for i in range(218)
    ]


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    cases = (
        replace(
            timed([37.0 * batch, 38.0 * batch], batch),
            kernels=kernels(batch),
            peak_rss_mb=80 + batch,
            folded=[("twin", "Shape")],
        )
        for batch in (1, 8, 18)
    )
    return recorded(*cases).save(tmp_path_factory.mktemp("crowded"))


def visible(table):
    return table.locator("tbody tr:visible td:first-child").all_text_contents()


def test_every_mark_answers_at_its_centre_and_a_bar_over_its_body(visit, crowded):
    page = visit(crowded)
    assert page.locator("rect.mark").count() > 400
    assert page.evaluate(MISSED) == []
    # The same with the real pointer, on a mark that a later one covers.
    mark = page.locator("figure .mark[data-kernel='5']").first
    mark.scroll_into_view_if_needed()
    box = mark.bounding_box()
    page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
    expect(page.locator("#kernel-table .chosen button")).to_have_text("block0.conv5")


def test_a_link_a_reload_and_back_keep_the_place(visit, crowded):
    page = visit(crowded)
    page.get_by_role("link", name="Kernels").click()
    expect(page.locator("#kernels")).to_be_focused()
    assert "kernels" in page.url.partition("#")[2]
    page.fill("#search", "conv")
    page.evaluate("scrollBy(0, 900)")
    place, link = page.evaluate("scrollY"), page.url
    page.reload()
    page.wait_for_function("(place) => Math.abs(scrollY - place) < 2", arg=place)
    page.evaluate("document.querySelector('nav a').click()")
    page.evaluate("history.back()")
    page.wait_for_function("(place) => Math.abs(scrollY - place) < 2", arg=place)
    for address in (link, f"{link.partition('#')[0]}#kernels"):
        page.goto("about:blank")
        page.goto(address)
        expect(page.locator("#search")).to_be_in_viewport()


def test_a_filter_finds_just_what_was_asked_for(visit, crowded):
    page = visit(crowded)
    expect(page.locator(".listing", has_text="Time per operator type").first).to_be_in_viewport()
    latency = page.locator(".listing").first
    page.locator("#charts .mark[data-name='batch 18']").first.press("Enter")
    for text in ("batch 8", "batch 1"):
        latency.locator("input").fill(text)
        assert visible(latency) == [text]
    latency.locator("input").fill("norm77")
    expect(latency).to_contain_text("No row matches “norm77”. It is in:")
    page.fill("#search", "norm7")
    expect(page.locator(f"{ROWS} td:nth-child(2)")).to_have_attribute("data-with", " (with norm7)")
    page.fill("#search", "twin")
    expect(page.locator("#count")).to_contain_text("No kernel ran twin")
    small = page.locator(".icicle [data-small][data-module=block1]")
    count = int(small.text_content().split()[0])
    small.press("Enter")
    assert 1 < count < 80
    expect(page.locator(ROWS)).to_have_count(count)


def test_a_comparison_finds_a_fused_layer_by_its_name(visit):
    result = onnxprof.load(FIXTURES / "format-2/compare.json")
    fused = next(layers for layers in result.kernels["layers"] if len(layers) > 1)
    table = visit(result).locator(".listing", has_text="All layers").first
    table.locator("input").fill(fused[1])
    assert visible(table) == [fused[0]]


def test_a_print_shows_its_filter_repeats_headings_and_has_no_blank_page(visit, crowded, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("only Chromium can be asked for a PDF")
    page = visit(crowded)
    page.locator(".listing input").first.fill("batch 8")
    page.fill("#search", "block")
    pages = [sheet.extract_text() for sheet in pypdf.PdfReader(io.BytesIO(page.pdf())).pages]
    assert "Only the 1 of 3 rows that match" in " ".join(pages[0].split())
    assert min(len(text) for text in pages[:-1]) > 200
    of_kernels = [text for text in pages if text.count("Conv") > 30]
    assert len(of_kernels) > 2 and all("GFLOP/s" in text for text in of_kernels)


def test_a_history_marks_its_results(visit):
    page = visit(onnxprof.history(FIXTURES))
    page.locator("figure .mark").first.press("Enter")
    expect(page.locator("tr.chosen:focus")).to_be_in_viewport()
