// A mark is a clickable area of a chart or of the icicle. It has a tooltip, and links to its row.
// A chart's marks reach this far past what is drawn, and a pointer reaches this far, in points.
const [MARK_PT, REACH_PT] = [5, 10];

// Marks overlap, so the one on top is often a neighbor of the one that is pointed at.
function nearestMark(svg, { clientX, clientY }) {
  const { x, y } = new DOMPoint(clientX, clientY).matrixTransform(svg.getScreenCTM().inverse());
  const past = (at, start, size) => Math.max(Math.abs(at - start.baseVal.value - size.baseVal.value / 2) - size.baseVal.value / 2 + MARK_PT, 0);
  let [nearest, least] = [null, REACH_PT];
  for (const mark of svg.querySelectorAll(".mark")) {
    const distance = Math.hypot(past(x, mark.x, mark.width), past(y, mark.y, mark.height));
    if (distance < least) [nearest, least] = [mark, distance];
  }
  return nearest;
}

function setUpMarks() {
  const tip = byId("tip");
  let hovered = null;
  let hoveredBefore = false;

  function showTip(mark) {
    hovered?.classList.remove("hovered");
    tip.hidden = !(hovered = mark);
    if (!mark) return;
    mark.classList.add("hovered");
    // The browser's own tooltips, which work without a script, would cover this one.
    for (const sibling of mark.dataset.text ? [] : mark.closest(".marks").querySelectorAll(".mark")) {
      sibling.dataset.text = sibling.getAttribute("title") ?? sibling.textContent;
      sibling.setAttribute("aria-label", sibling.dataset.text);
      sibling.removeAttribute("title");
      sibling.querySelector("title")?.remove();
    }
    tip.textContent = mark.dataset.text;
    const box = mark.getBoundingClientRect();
    const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
    tip.style.left = `${scrollX + Math.max(8, Math.min(box.left, room))}px`;
    tip.style.top = `${scrollY + box.bottom + 6}px`;
  }

  function follow({ dataset: to }) {
    if (to.inert !== undefined) return;
    showTip(null);
    // A filter could hide the row that it leads to.
    const filters = Object.fromEntries(state.keys().filter((key) => key.startsWith("find ")).map((key) => [key, ""]));
    if (to.case !== undefined && to.case !== current.index) state.set({ case: to.case, groups: "" });
    if (to.name) {
      const row = all(".listing tbody tr").find((row) => row.cells[0].textContent === to.name);
      if (row) show(row.closest(".listing").id, { ...filters, row: to.name });
    } else if ((to.kernel ?? to.types ?? to.module) !== undefined) {
      const selection = { open: current.rows[to.kernel]?.key ?? "", module: to.module ?? "", types: to.types ?? "", small: to.small ?? "" };
      const inTable = byId("kernels") && (to.types || to.small || to.module?.startsWith("(inserted)") || currentTab() === "layers" || !byId("graph"));
      show(inTable ? "kernels" : "graph", { ...NO_SELECTION, ...selection, ...(to.sort && { sort: to.sort }), groups: "" });
    }
  }

  const focused = (event) => event.target.closest?.(".mark") ?? null;
  const markOf = (event) => {
    const svg = event.target.closest?.("figure.marks svg");
    return svg ? nearestMark(svg, event) : focused(event);
  };
  // Only a pointer that moves counts. Scrolling to a focused mark slides others under a resting one.
  document.addEventListener("pointermove", (event) => event.pointerType === "touch" || showTip(markOf(event)));
  document.addEventListener("focusin", (event) => showTip(focused(event)));
  // The focus would go to the mark on top.
  document.addEventListener("mousedown", (event) => event.target.matches("rect.mark") && event.preventDefault());
  // A finger cannot hover, so its first tap shows the tooltip and its second follows the link.
  document.addEventListener("pointerdown", (event) => {
    hoveredBefore = event.pointerType !== "touch" || hovered === markOf(event);
    showTip(markOf(event));
  });
  // A click's position is rounded to whole pixels, so it follows the mark that the pointer is over.
  document.addEventListener("click", (event) => {
    const mark = event.detail ? hoveredBefore && hovered : focused(event);
    if (mark) follow(mark);
  });
  document.addEventListener("keydown", (event) => {
    const mark = focused(event);
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") showTip(null);
    if (!mark || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const marks = [...mark.closest(".marks").querySelectorAll(".mark")];
    if (step) marks.at((marks.indexOf(mark) + step) % marks.length).focus();
    else follow(mark);
  });
}
