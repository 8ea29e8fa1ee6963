// Unpacks a result's cases, and shows the chosen one.
// The chosen case: its data, and its kernels as `rows`, which are only built once they are needed.
let current = null;

async function setUpCases() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const cases = await new Response(unpacked).json();
  const chooser = byId("case");
  const first = chooser?.value ?? "0";
  let shown = first;
  let drawers;

  if (!cases.length) return;
  state.listeners.push(() => {
    const wanted = /^\d+$/.test(state.get("case")) && cases[state.get("case")] ? state.get("case") : first;
    if (wanted !== shown || !current) {
      // The slots were escaped when the page was written.
      for (const slot of wanted === shown ? [] : all("[data-slot]")) slot.innerHTML = cases[wanted].slots[slot.dataset.slot];
      shown = wanted;
      if (chooser) chooser.value = wanted;
      current = { ...cases[wanted], index: wanted, get rows() { return (this.read ??= readRows(this.kernels)); } };
      if (byId("kernels")) finders.set("kernels", { block: byId("kernels"), title: "All kernels", found: (find) => matching(current.rows, find, wordsOf) });
      drawers = [whenShown("kernels", setUpKernels), whenShown("graph", setUpGraph), ...setUpTables(true), markSelection];
    }
    current.selection = { module: state.get("module"), small: state.get("small") };
    // Another model may not have the module that was selected.
    if (current.selection.module && !current.rows.some(isSelected)) {
      state.write({ module: "", small: "" }, true);
      current.selection = {};
    }
    for (const draw of drawers) draw();
  });
  if (chooser) chooser.onchange = () => state.set({ case: chooser.value, groups: "" });
}

// Sets a section up when its tab is first shown, and keeps it up to date while that is.
function whenShown(id, setUp) {
  let draw;
  return () => isShown(byId(id)) && (draw ??= setUp())();
}

const selectedRow = () => (state.get("open") && current.rows.find((row) => row.key === state.get("open"))) || null;
const NO_SELECTION = { open: "", module: "", small: "", types: "", find: "", row: "" };

// Shows the selected kernel or module in every chart and table that has it.
function markSelection() {
  const [row, module, small] = [selectedRow(), state.get("module"), state.get("small")];
  for (const mark of all(".mark[data-kernel], .mark[data-module]")) {
    const to = mark.dataset;
    const isOwn = to.kernel !== undefined ? Number(to.kernel) + 1 === row?.position
      : row ? to.small && to.module === row.small_in
      : Boolean(module || small) && to.module === module && Boolean(to.small) === Boolean(small);
    mark.classList.toggle("selected", Boolean(isOwn) && (to.case ?? current.index) === current.index);
  }
  for (const line of all("tr[data-members]")) line.classList.toggle("selected", line.dataset.members.split("\n").includes(row?.layers[0]));
}

// Selects the kernel that computes one of these layers, and shows it in the graph.
function showLayer(names, inCase) {
  if (inCase !== undefined && inCase !== current.index) state.set({ case: inCase, groups: "" });
  const wanted = new Set(names);
  const rows = current.rows.filter((row) => wanted.has(row.kernel) || row.layers.some((name) => wanted.has(name)));
  show("graph", { ...NO_SELECTION, open: slowestFirst(rows)[0]?.key ?? "" });
}
