"""Pointing anywhere in anything that a chart draws names that thing, in a real browser."""

import pytest

import onnxprof
from tests import graphs
from tests.report import built
from tests.running import FIXTURES, quick

# Points are taken from the shapes that are drawn, and not from the invisible marks over them.
# Gives how many were tried of each kind of shape, and those at which something else answered.
POINT_EVERYWHERE = """() => {
  const [tried, missed, named] = [{ bar: 0, point: 0, box: 0 }, [], []];
  const STEPS = [0.02, 0.26, 0.5, 0.74, 0.98];
  function hover(clientX, clientY) {
    const event = new PointerEvent("pointermove", { bubbles: true });
    Object.defineProperties(event, { clientX: { value: clientX }, clientY: { value: clientY } });
    document.elementFromPoint(clientX, clientY).dispatchEvent(event);
    return document.querySelector(".hovered");
  }
  function grid(shape, steps = STEPS) {
    const box = shape.getBoundingClientRect();
    return steps.flatMap((x) => steps.map((y) => [box.left + x * box.width, box.top + y * box.height]));
  }
  // How far a point is from what a mark stands for, which is the mark without its margin.
  function distance(mark, x, y) {
    const [box, margin] = [mark.getBBox(), 5];
    const at = new DOMPoint(x, y).matrixTransform(mark.getScreenCTM().inverse());
    const past = (value, start, size) => Math.max(Math.abs(value - start - size / 2) - size / 2 + margin, 0);
    return Math.hypot(past(at.x, box.x, box.width), past(at.y, box.y, box.height));
  }
  for (const figure of [...document.querySelectorAll("figure")].filter((figure) => figure.offsetHeight)) {
    figure.scrollIntoView({ block: "center" });
    const solid = (shape) => getComputedStyle(shape).fill !== "none" && getComputedStyle(shape).fillOpacity * getComputedStyle(shape).opacity > 0.4;
    for (const bar of [...figure.querySelectorAll("path[clip-path]")].filter(solid)) {
      const names = new Set();
      for (const [x, y] of bar.getBBox().width > 0.5 && bar.getBBox().height > 0.5 ? grid(bar) : []) {
        if (!bar.isPointInFill(new DOMPoint(x, y).matrixTransform(bar.getScreenCTM().inverse()))) continue;
        const mark = hover(x, y);
        tried.bar++;
        names.add(mark?.dataset.text);
        if (!mark || distance(mark, x, y) > 0.05) missed.push([figure.ariaLabel, mark?.dataset.text]);
      }
      named.push([figure.ariaLabel, [...names]]);
    }
    // Points can cover each other, so the one that answers must be drawn under the pointer.
    for (const point of [...figure.querySelectorAll("g[clip-path] use")].filter((use) => use.getBBox().width < 15)) {
      const radius = point.getBBox().width / 2;
      for (const [across, down] of [-0.6, 0, 0.6].flatMap((x) => [-0.6, 0, 0.6].map((y) => [x * radius, y * radius]))) {
        const { x, y } = new DOMPoint(point.x.baseVal.value + across, point.y.baseVal.value + down).matrixTransform(point.parentNode.getScreenCTM());
        const mark = hover(x, y);
        tried.point++;
        if (!mark || distance(mark, x, y) > radius) missed.push([figure.ariaLabel, mark?.dataset.text]);
      }
    }
  }
  for (const box of [...document.querySelectorAll("button.mark")].filter((box) => box.offsetWidth > 6)) {
    box.scrollIntoView({ block: "center" });
    for (const [x, y] of grid(box, [0.2, 0.5, 0.8])) {
      tried.box++;
      if (hover(x, y) !== box) missed.push(["box", box.textContent]);
    }
  }
  return { tried, missed, named };
}"""  # noqa: E501
SAVED = "format-4/compare format-4/tune format-2/tune-trials format-4/ops format-4/run"
SAVED += " format-4/tune_program format-2/profile-load"


def point_everywhere(page):
    tried, named = {}, []
    for link in page.locator("nav a").all():
        link.click()
        found = page.evaluate(POINT_EVERYWHERE)
        assert found["missed"] == []
        tried = {kind: tried.get(kind, 0) + count for kind, count in found["tried"].items()}
        named += found["named"]
    return tried, named


@pytest.mark.parametrize("name", [*SAVED.split(), "samples", "generation"])
def test_every_kind_of_result(name, visit):
    make = {"samples": built.with_samples, "generation": built.generation}.get(name)
    tried, _ = point_everywhere(visit(make() if make else onnxprof.load(FIXTURES / f"{name}.json")))
    assert tried["bar"] + tried["point"] > 20


@pytest.mark.e2e
def test_a_sweep(swept, visit):
    tried, _ = point_everywhere(visit(swept / "report.html"))
    assert min(tried.values()) > 40


@pytest.mark.e2e
@pytest.mark.parametrize(("count", "per_bar"), [(120, 1), (600, 3)])
def test_each_bar_of_a_kernel_names_its_own_layer(count, per_bar, visit):
    result = quick(graphs.chain(count, shape=(64, 64)))
    layers = list(result.kernels["layers"].str[0])
    _, named = point_everywhere(visit(result))
    for title in ("Kernels in execution order", "Activations during a call"):
        bars = [names for chart, names in named if title in chart]
        assert len(bars) == count // per_bar and any(bars)
        for bar, names in enumerate(bars):
            own = layers[bar * per_bar : (bar + 1) * per_bar]
            assert len(names) <= 1 and all(name.split()[0].rstrip(":") in own for name in names)
