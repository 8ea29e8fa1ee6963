"""Pointing, searching, linking and printing, in a real browser."""

import io
from pathlib import Path

import numpy as np
import pypdf
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

import onnxprof
from onnxprof.results.measurement import Kernel
from onnxprof.results.recording import Machine
from onnxprof.results.storage import encode
from tests.running import recorded, timed

ROWS = "#kernel-table tbody tr"
MACHINE = Machine("Linux", "a CPU", [], 2, 2, 8000)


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
            kernels=kernels(batch) if batch in (1, 18) else [],
            peak_rss_mb=80 + batch,
            folded=[("twin", "Shape")],
        )
        for batch in (*range(1, 13), 18)
    )
    return recorded(*cases).save(tmp_path_factory.mktemp("crowded"))


def visible(table):
    return table.locator("tbody tr:visible td:first-child").all_text_contents()


def test_a_link_a_reload_and_back_keep_the_place_and_the_rows(visit, crowded):
    page = visit(crowded, tab="Layers")
    page.fill("#search", "conv")
    page.click("#more")
    page.evaluate("byId('kernels').scrollIntoView(); scrollBy(0, byId('kernels').offsetHeight / 2)")
    page.wait_for_function("() => Math.abs(state.get('by') - 0.5) < 0.001")
    place, link = page.evaluate("scrollY"), page.url

    def leave_and_go_back():
        page.evaluate("document.querySelector('nav a').click()")
        page.evaluate("history.back()")

    def follow_the_link():
        page.goto("about:blank")
        page.goto(link)

    for come_back in (page.reload, leave_and_go_back, follow_the_link):
        come_back()
        page.wait_for_function("(place) => Math.abs(scrollY - place) < 2", arg=place)
        expect(page.locator(ROWS)).to_have_count(120)
    page.goto("about:blank")
    page.goto(f"{link.partition('#')[0]}#kernels")
    expect(page.locator("#search")).to_be_in_viewport()


def test_a_filter_finds_just_what_was_asked_for(visit, crowded):
    page = visit(crowded)
    latency = page.locator(".listing").first
    for text in ("batch 8", "batch 1"):
        latency.locator("input").fill(text)
        assert visible(latency) == [text]
    latency.locator("input").fill("norm77")
    expect(latency).to_contain_text("No row matches “norm77”. It is in:")
    page.locator("#overview .mark[data-name='batch 18']").first.press("Enter")
    expect(latency.locator(".chosen td").first).to_have_text("batch 18")
    page.get_by_role("link", name="Layers").click()
    page.fill("#search", "norm7")
    expect(page.locator(f"{ROWS} td:nth-child(2)")).to_have_attribute("data-with", " (with norm7)")
    page.fill("#search", "twin")
    expect(page.locator("#count")).to_contain_text("No kernel ran twin")
    small = page.locator(".icicle [data-small][data-module=block1]")
    count = int(small.text_content().split()[0])
    small.press("Enter")
    assert 1 < count < 80
    expect(page.locator("#count")).to_contain_text(f" of {count} that match")


def test_a_comparison_finds_a_fused_layer_by_its_name(visit):
    sides = (replace(timed([9.0] * 8, side=side), kernels=kernels(1)) for side in "AB")
    page = visit(recorded(*sides, kind="compare", pairs=[(0, 1)]), tab="Layers")
    table = page.locator(".listing", has_text="Change by layer").first
    table.locator("input").fill("norm77")
    assert visible(table) == ["block0.conv77"]


def test_a_print_shows_its_filter_repeats_headings_and_has_no_blank_page(visit, crowded, browser):
    if browser.browser_type.name != "chromium":
        pytest.skip("only Chromium can be asked for a PDF")
    page = visit(crowded)
    page.locator(".listing input").first.fill("batch 8")
    page.get_by_role("link", name="Layers").click()
    page.fill("#search", "block")
    pages = [sheet.extract_text() for sheet in pypdf.PdfReader(io.BytesIO(page.pdf())).pages]
    assert "Only the 1 of 13 rows that match" in " ".join(" ".join(pages[:2]).split())
    assert min(len(text) for text in pages[:-1]) > 200
    of_kernels = [text for text in pages if text.count("Conv") > 30]
    assert len(of_kernels) > 2 and all("GFLOP/s" in text for text in of_kernels)


def test_a_history_is_charted_and_filtered_by_commit(visit):
    recording = recorded(timed([5.0] * 8), machines={"": MACHINE})._recording
    commits = [f"{'ab' * (day % 2)}{day:02}3456789cdef"[:12] for day in range(1, 15)]
    for day, commit in enumerate(commits, 1):
        saved = replace(recording, commit=commit, created=f"2026-01-{day:02}T00:00:00+00:00")
        Path(f"{day}.json").write_bytes(encode(saved))
    page = visit(onnxprof.history("."))
    assert commits[0][:7] in page.locator("figure text").all_text_contents()
    table = page.locator(".listing").first
    for prefix, result in (("ab033", "3.json"), ("1234", "12.json")):
        table.locator("input").fill(prefix)
        assert visible(table) == [result]
    page.locator("figure .mark").first.press("Enter")
    expect(page.locator("tr.chosen:focus")).to_be_in_viewport()
