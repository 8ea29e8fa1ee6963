"""The model's graph: its saved edges, its tree of boxes, and its drawing in a real browser."""

import itertools
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from onnx import helper
from playwright.sync_api import expect

import onnxprof
from onnxprof.graph.graph import module_of
from onnxprof.report.graph_tree import MAX_PARTS, graph_tree
from onnxprof.report.icicle import name_within
from onnxprof.results.measurement import Edge, Kernel
from tests import graphs
from tests.report import built
from tests.running import FIXTURES, quick, recorded, text_of, timed

# The boxes that overlap a sibling, and the edges that pass through a box.
COLLISIONS = """() => [...document.querySelectorAll(".level")].flatMap((level) => {
  const boxes = [...level.children].slice(1).filter((box) => !box.hidden).map((box) => [box.textContent, box.getBoundingClientRect()]);
  const overlap = (a, b) => a.left + 1 < b.right && b.left + 1 < a.right && a.top + 1 < b.bottom && b.top + 1 < a.bottom;
  const faults = boxes.flatMap(([name, a], index) => boxes.slice(index + 1).filter(([, b]) => overlap(a, b)).map(([other]) => `${name} | ${other}`));
  const frame = level.firstChild.getBoundingClientRect();
  const scale = frame.width / level.firstChild.getAttribute("width");
  for (const path of level.querySelectorAll(":scope > svg > path")) {
    for (let step = 1; step < 30; step++) {
      const at = path.getPointAtLength((path.getTotalLength() * step) / 30);
      const [x, y] = [frame.left + scale * at.x, frame.top + scale * at.y];
      faults.push(...boxes.filter(([, box]) => overlap(box, { left: x, right: x, top: y, bottom: y })).map(([name]) => `an edge crosses ${name}`));
    }
  }
  return faults;
})"""  # noqa: E501


def kernel(name, op_type="Conv", reads=(), time_us=100.0, **more):
    edges = [Edge(end, ("float", [1, 8])) for end in reads]
    module, more = name.rpartition(".")[0], {"outputs": [("float", [1, 8])]} | more
    return Kernel(
        name, op_type, [time_us] * 8, "cpu", "model", [name], [op_type], module, reads=edges, **more
    )


def tree_of(kernels):
    return graph_tree(kernels, [math.nan] * len(kernels))


def walk(box):
    return [box, *(inner for part in box.parts for inner in walk(part))]


def box(page, name):
    return page.locator(".box").filter(has=page.get_by_text(name, exact=True))


def open_all(page):
    while (closed := page.locator(".box[aria-expanded=false]")).count():
        closed.first.click()


def stack(blocks=6):
    """A model of residual blocks, which are alike."""
    net = graphs.Net()
    x = net.dense(net.input("x", [64, 32]), 32, 64, "embed")
    for block in range(blocks):
        y = net.add("Sin", net.dense(x, 64, 96, f"blocks.{block}.up"), name=f"blocks.{block}.act")
        y = net.dense(y, 96, 64, f"blocks.{block}.down")
        x = net.add("Max", x, y, name=f"blocks.{block}.merge")
    return net.model()


def edges_of(result):
    kernels = result._recording.measurements[0].kernels
    names = [[*k.layers, k.op_type][0] for k in kernels]
    return {
        (names[edge.end] if isinstance(edge.end, int) else edge.end, name): edge.tensor
        for name, k in zip(names, kernels, strict=True)
        for edge in k.reads
    }


@pytest.mark.e2e
def test_edges_follow_the_model_with_their_shapes():
    result = quick(stack(1))
    up, act, down, merge = (f"blocks.0.{name}" for name in ("up", "act", "down", "merge"))
    narrow, wide = ("float", [64, 64]), ("float", [64, 96])
    assert edges_of(result) == {
        ("x", "embed"): None,
        ("embed", up): narrow,
        (up, act): wide,
        (act, down): wide,
        (down, merge): narrow,
        ("embed", merge): narrow,
    }
    assert result._recording.measurements[0].kernels[-1].writes == [Edge("max4_out", narrow)]


@pytest.mark.e2e
def test_a_loops_body_leads_to_the_loop():
    edges = edges_of(quick(graphs.looping()))
    assert {("x", "repeat"), ("step", "body_sin2"), ("body_sin2", "repeat")} <= edges.keys()
    assert not any(source == "state" for source, _ in edges)


@pytest.mark.e2e
def test_the_note_on_an_if_names_the_branch_that_ran():
    assert "ran only then_branch of choose" in text_of(
        quick(graphs.branching(), value={"sr": 16000})
    )


@given(
    st.lists(
        st.tuples(st.lists(st.sampled_from("ab01"), max_size=3), st.sampled_from(["Conv", "Add"])),
        min_size=1,
        max_size=12,
    ),
    st.integers(1, 40),
    st.sampled_from([0.0, 0.5]),
)
def test_every_kernel_is_in_the_tree_once_and_no_box_is_crowded(block, repeats, share):
    names = ((".".join([*path, "n"]), op) for path, op in block * repeats)
    kernels = list(itertools.starmap(kernel, names))
    boxes = walk(graph_tree(kernels, [share] * len(kernels)))
    assert sorted(x.place for x in boxes if x.role == "kernel") == list(range(len(kernels)))
    assert max(len(x.parts) for x in boxes) <= MAX_PARTS


def test_repeats_are_folded_without_any_module_names():
    types = ["Gather", *["MatMul", "Add", "Softmax", "MatMul"] * 12, "Tanh"]
    parts = tree_of([kernel(f"n{i}", op) for i, op in enumerate(types)]).parts
    assert [(x.name, x.count) for x in parts] == [
        ("n0", 0),
        ("n1 … n4", 0),
        ("n5 … n48", 11),
        ("n49", 0),
    ]


@pytest.mark.parametrize(
    "differs", [lambda i: {"weights": [("float", [8, 8, i, i])]}, lambda i: {"outputs": []}]
)
def test_blocks_are_not_folded_unless_they_are_known_to_be_alike(differs):
    kernels = [kernel(f"stage.{i}.{name}", **differs(i)) for i in range(4) for name in "abc"]
    assert "repeats" not in {part.role for part in walk(tree_of(kernels))}


def test_a_module_that_is_called_all_over_the_model_gets_no_box():
    names = [name for i in range(6) for name in (f"net.fc{i}.a", f"net.fc{i}.b", f"net.relu.n{i}")]
    kernels = [kernel(name, f"Op{place}") for place, name in enumerate(names)]
    (net,) = tree_of(kernels).parts
    assert [part.name for part in net.parts[:4]] == ["fc0", "relu.n0", "fc1", "relu.n1"]


@pytest.mark.parametrize(
    ("name", "module"), [("Conv.3", ""), ("p2o.Conv.3", ""), ("stem.3", "stem"), ("a.Conv", "a")]
)
def test_a_numbered_operator_type_is_no_module(name, module):
    assert module_of(helper.make_node("Conv", [], []), name) == module


@pytest.mark.parametrize(
    ("name", "module", "shown"),
    [
        ("layer1.0.conv1", "layer1.0", "conv1"),
        ("/encoder/layer.0/output/MatMul", "encoder.layer.0.output", "MatMul"),
        ("encoder.layer.3", "encoder.layer", "layer.3"),
        ("layer10.conv", "layer1", "layer10.conv"),
        ("conv", "conv", "conv"),
    ],
)
def test_a_box_leaves_out_what_its_module_says(name, module, shown):
    assert name_within(name, module) == shown


@pytest.mark.e2e
def test_repeats_are_folded_and_open_in_place(visit, width):
    page = visit(quick(stack()), width, "Graph")
    page.click("#fold-all")
    assert page.locator(".box b").all_text_contents() == ["embed", "blocks"]
    box(page, "blocks").click()
    expect(page.locator(".box.repeats")).to_contain_text("5 more like blocks.0")
    open_all(page)
    page.reload()
    expect(page.locator(".box.kernel")).to_have_count(25)
    assert page.evaluate(COLLISIONS) == []
    assert {"64×32", "64×64", "64×96"} == {
        *page.locator(".level text").evaluate_all("all => all.map((text) => text.firstChild.data)")
    }


@pytest.mark.e2e
def test_fused_and_inserted_kernels_are_shown_and_the_slowest_is_darkest(swept, visit):
    result, page = onnxprof.load(swept), visit(swept / "report.html", tab="Graph")
    kernels = result.kernels.query("batch == 1")
    open_all(page)
    assert page.evaluate(COLLISIONS) == []
    expect(page.locator(".box.kernel")).to_have_count(len(kernels))
    expect(box(page, "conv1")).to_contain_text("Conv + BatchNorm + Relu")
    expect(page.locator(".box.inserted")).to_have_count(
        int((kernels["origin"] == "inserted").sum())
    )
    darkest = page.locator(".box[style*='--heat: 100%']").get_attribute("title")
    assert darkest.split("\n")[0] == kernels["layers"][kernels["time_ms"].idxmax()][0]
    module = result.modules.query("batch == 1 and module == 'block'")["time_ms"].item()
    assert float(box(page, "block").inner_text().split()[1]) == pytest.approx(module, rel=0.006)


@pytest.mark.e2e
def test_the_selection_is_shared_by_the_graph_the_module_chart_and_the_tables(swept, visit, width):
    page = visit(swept / "report.html", width)
    page.locator(".icicle [data-kernel]", has_text="conv2").press("Enter")
    expect(page.locator(".box.chosen")).to_be_in_viewport()
    expect(page.locator(".box.chosen b")).to_have_text("conv2")
    box(page, "conv1").click()
    for text in ("block.bn1 (BatchNormalization)", "1×16×64×64", "GFLOP/s and"):
        expect(page.locator("#inspector")).to_contain_text(text)
    expect(page.locator(".position .own")).to_have_count(1)
    expect(page.locator(".icicle .selected")).to_have_attribute(
        "aria-label", re.compile("^block.conv1")
    )
    page.get_by_role("link", name="Layers").click()
    expect(page.locator("#kernel-table .chosen button")).to_have_text("block.conv1")
    expect(page.locator("#layers rect.selected")).to_have_count(2)
    page.locator("#kernel-table").get_by_role("button", name="stem.conv").click()
    page.locator(".opened").get_by_role("button", name="Show in the graph").click()
    expect(page.locator("#inspector h2")).to_have_text("stem.conv")
    box(page, "block").click()
    page.get_by_role("link", name="Layers").click()
    expect(page.locator("#module")).to_contain_text("In block")


def test_a_kernel_shows_its_source_line(visit):
    line = replace(kernel("net.fc"), source_lines=(("net.py:7", "x = self.fc(x)"),))
    page = visit(recorded(replace(timed([1.0]), kernels=[line])), tab="Graph")
    page.click(".box")
    expect(page.locator("#inspector code")).to_have_text("net.py:7\nx = self.fc(x)")


def test_a_comparison_is_colored_by_change(visit):
    def side(name, *times_us):
        kernels = [kernel(x, time_us=us) for x, us in zip("pqr", times_us, strict=True)]
        return replace(timed([sum(times_us) / 1e3] * 8, side=name), kernels=kernels)

    result = recorded(
        side("A", 900, 500, 100), side("B", 300, 501, 400), kind="compare", pairs=[(0, 1)]
    )
    page = visit(result, tab="Graph")
    drawn = "(x) => ['--own', '--heat'].map((name) => x.style.getPropertyValue(name))"
    for case in "10":
        page.select_option("#case", case)
        assert page.locator(".box .figure").all_text_contents() == ["-0.600 ms", "", "+0.300 ms"]
        assert box(page, "p").evaluate(drawn) == ["var(--good)", "100%"]
        assert box(page, "q").evaluate(drawn)[1] == "0%"
        assert box(page, "r").evaluate(drawn)[0] == "var(--bad)"


def test_a_modules_change_is_the_same_from_both_sides(visit):
    def side(name, time_us, inserted, inserted_us):
        extra = Kernel("k", inserted, [inserted_us] * 8, "cpu", "inserted", caused_by="m.p")
        kernels = [kernel("m.p", time_us=time_us), kernel("m.q"), extra]
        return replace(timed([1.0] * 8, side=name), kernels=kernels)

    sides = side("A", 500, "ReorderInput", 700), side("B", 900, "Cast", 0.1)
    page = visit(recorded(*sides, kind="compare", pairs=[(0, 1)]), tab="Graph")
    for case, inserted in (("1", ""), ("0", "-0.700 ms")):
        page.select_option("#case", case)
        open_all(page)
        expect(box(page, "m").locator(".figure")).to_have_text("+0.400 ms")
        expect(page.locator(".box.inserted .figure")).to_have_text(inserted)


def test_a_module_that_another_model_lacks_is_no_longer_selected(visit):
    cases = (
        replace(
            timed([1.0], batch), kernels=[kernel(f"{name}.{x}") for x in "pq"] + [kernel("end")]
        )
        for batch, name in ((1, "one"), (2, "two"))
    )
    page = visit(recorded(*cases), tab="Graph")
    page.locator(".icicle [data-module=one]").click()
    expect(page.locator(".box.chosen b")).to_have_text("one")
    page.select_option("#case", "1")
    expect(page.locator("#inspector h2")).to_have_text("The whole model")


def test_modules_that_feed_each_other_are_drawn(visit):
    names = ["a.x", "b.x", "a.y", "b.y", "end"]
    kernels = [
        kernel(name, reads=[place - 1 if place else "x"]) for place, name in enumerate(names)
    ]
    page = visit(recorded(replace(timed([1.0]), kernels=kernels)), tab="Graph")
    open_all(page)
    expect(page.locator(".backwards")).to_have_count(1)
    assert page.evaluate(COLLISIONS) == []


def test_a_result_without_edges_says_so_and_keeps_the_order(visit):
    page = visit(onnxprof.load(FIXTURES / "format-1/profile.json"), tab="Graph")
    expect(page.locator("#graph-key")).to_contain_text("no edges saved")
    expect(page.locator(".level > svg > path")).to_have_count(0)
    assert page.evaluate(COLLISIONS) == []


def test_any_of_20000_kernels_can_be_reached(visit):
    types = (f"Op{int(1e4 * math.sin(place)) % 7}" for place in range(20_000))
    kernels = [
        kernel(f"n{i}", op, [max(i - 1, 0), i // 2][: min(i, 2)]) for i, op in enumerate(types)
    ]
    page = visit(recorded(replace(timed([1.0]), kernels=kernels)), tab="Layers")
    page.fill("#search", "n12345")
    page.get_by_role("button", name="n12345").click()
    page.get_by_role("link", name="Graph").click()
    expect(page.locator(".box.chosen")).to_be_in_viewport()
    assert page.locator(".box").count() < 4 * MAX_PARTS
    page.fill("#find-layer", "n777")
    page.keyboard.press("Enter")
    expect(page.locator(".box.chosen b")).to_have_text("n777")
    expect(page.locator(".box.chosen")).to_be_in_viewport()


@pytest.mark.e2e
def test_a_notebook_gets_the_graph_in_a_frame(swept, browser):
    page = browser.new_page()
    Path("cell.html").write_text(onnxprof.load(swept).graph("batch 8")._repr_html_(), "utf-8")
    page.goto(Path("cell.html").absolute().as_uri())
    frame = page.frame_locator("iframe")
    frame.locator(".icicle [data-kernel]", has_text="conv2").click()
    expect(frame.locator("#inspector")).to_contain_text(re.compile(r"block\.conv2.*8×16×64×64"))
    page.close()


def test_model_explorer_gets_each_layers_time(no_report):
    recorded(built.with_layers(["a", "b/c"], 250.0)).save("out", export="model-explorer")
    data = json.loads(Path("out/model-explorer.json").read_text())
    assert data["results"] == {"a": {"value": 0.25}, "b/c": {"value": 0.25}}
    assert [item["stop"] for item in data["gradient"]] == [0, 1]
