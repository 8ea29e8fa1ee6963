// A mark of a chart or of the icicle says what it is, and leads to its row.
// A chart's marks reach this far past what is drawn, and a pointer reaches this far, in points.
const [MARK_PT, REACH_PT] = [5, 10];

// Marks overlap, so the one on top is often a neighbour of the one that is pointed at.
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

function livenMarks(kernelKey) {
  const tip = byId("tip");
  let told = null;
  let toldBefore = false;

  function tell(mark) {
    told?.classList.remove("told");
    tip.hidden = !(told = mark);
    if (!mark) return;
    mark.classList.add("told");
    // The browser's own tips, which serve without a script, would cover this one.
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
    if (to.still !== undefined) return;
    const changes = to.case === undefined ? {} : { case: to.case };
    const inKernels = [to.kernel, to.types, to.module].some((key) => key !== undefined);
    if (inKernels) Object.assign(changes, { find: "", module: to.module ?? "", types: to.types ?? "", small: to.small ?? "" });
    // A filter could hide the row that it leads to.
    for (const key of state.keys()) if (key.startsWith("find ")) changes[key] = "";
    if (to.sort) changes.sort = to.sort;
    if (to.kernel !== undefined) changes.open = kernelKey(to.kernel);
    state.set({ ...changes, row: to.name ?? "", at: inKernels ? "kernels" : to.name ? "" : "cases" });
    goTo(placeInAddress() ?? byId("cases"));
    tell(null);
  }

  const focused = (event) => event.target.closest?.(".mark") ?? null;
  const markOf = (event) => {
    const svg = event.target.closest?.(".marks svg");
    return svg ? nearestMark(svg, event) : focused(event);
  };
  // Only a pointer that moves counts. Scrolling to a focused mark slides others under a resting one.
  document.addEventListener("pointermove", (event) => event.pointerType === "touch" || tell(markOf(event)));
  document.addEventListener("focusin", (event) => tell(focused(event)));
  // The focus would go to the mark on top.
  document.addEventListener("mousedown", (event) => event.target.matches("rect.mark") && event.preventDefault());
  // A finger cannot hover, so its first tap tells and its second leads on.
  document.addEventListener("pointerdown", (event) => {
    toldBefore = event.pointerType !== "touch" || told === markOf(event);
    tell(markOf(event));
  });
  // A click's position is rounded to whole pixels, so it follows the mark that the pointer told.
  document.addEventListener("click", (event) => {
    const mark = event.detail ? toldBefore && told : focused(event);
    if (mark) follow(mark);
  });
  document.addEventListener("keydown", (event) => {
    const mark = focused(event);
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") tell(null);
    if (!mark || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const marks = [...mark.closest(".marks").querySelectorAll(".mark")];
    if (step) marks.at((marks.indexOf(mark) + step) % marks.length).focus();
    else follow(mark);
  });
}
