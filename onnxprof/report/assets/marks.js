// A mark of a chart or of the icicle says what it is, and leads to its row.
function livenMarks(kernelKey) {
  const tip = byId("tip");
  let told = null;
  let toldBefore = false;

  function tell(mark) {
    tip.hidden = !(told = mark);
    if (!mark) return;
    // The browser's own tip, which serves without a script, would cover this one.
    if (!mark.dataset.text) {
      mark.dataset.text = mark.getAttribute("title") ?? mark.textContent;
      mark.setAttribute("aria-label", mark.dataset.text);
      mark.removeAttribute("title");
      mark.querySelector("title")?.remove();
    }
    tip.textContent = mark.dataset.text;
    const box = mark.getBoundingClientRect();
    const room = document.documentElement.clientWidth - tip.offsetWidth - 8;
    tip.style.left = `${scrollX + Math.max(8, Math.min(box.left, room))}px`;
    tip.style.top = `${scrollY + box.bottom + 6}px`;
  }

  function follow({ dataset: to }) {
    const changes = to.case === undefined ? {} : { case: to.case };
    const inKernels = [to.kernel, to.types, to.module].some((each) => each !== undefined);
    if (inKernels) Object.assign(changes, { find: "", module: to.module ?? "", types: to.types ?? "" });
    if (to.sort) changes.sort = to.sort;
    if (to.kernel !== undefined) changes.open = kernelKey(to.kernel);
    state.set({ ...changes, row: to.name ?? "" });
    const rows = [...document.querySelectorAll(inKernels ? "#kernel-table .chosen" : ".listing .chosen")];
    const target = rows[0] ?? byId(inKernels ? "kernels" : "cases");
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView({ block: rows.length ? "center" : "start" });
    tell(null);
  }

  const markOf = (event) => event.target.closest?.(".mark") ?? null;
  // Only a pointer that moves counts. Scrolling to a focused mark slides others under a resting one.
  document.addEventListener("pointermove", (event) => event.pointerType === "touch" || tell(markOf(event)));
  document.addEventListener("focusin", (event) => tell(markOf(event)));
  // A finger cannot hover, so its first tap tells and its second leads on.
  document.addEventListener("pointerdown", (event) => {
    toldBefore = event.pointerType !== "touch" || told === markOf(event);
    tell(markOf(event));
  });
  document.addEventListener("click", (event) => markOf(event) && (toldBefore || !event.detail) && follow(markOf(event)));
  document.addEventListener("keydown", (event) => {
    const mark = markOf(event);
    const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") tell(null);
    if (!mark || !(step || event.key === "Enter")) return;
    event.preventDefault();
    const marks = [...mark.closest(".marks").querySelectorAll(".mark")];
    if (step) marks.at((marks.indexOf(mark) + step) % marks.length).focus();
    else follow(mark);
  });
}
