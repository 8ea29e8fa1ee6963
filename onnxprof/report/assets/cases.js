// Unpacks a result's cases, and shows the chosen one. Gives a kernel's key from its position.
async function livenCases() {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const cases = await new Response(unpacked).json();
  const first = byId("case").value;
  let shown, rows, ofCase;

  state.listeners.push(() => {
    const wanted = Object.hasOwn(cases, state.get("case")) && state.get("case") !== "length" ? state.get("case") : first;
    if (wanted !== shown) {
      // It was escaped when the page was written.
      if (shown !== undefined || wanted !== first) byId("case-view").innerHTML = cases[wanted].html;
      byId("case").value = shown = wanted;
      rows = readRows(cases[wanted].kernels);
      ofCase = [livenKernels(rows, cases[wanted].folded), ...livenTables(byId("case-view"), true)];
    }
    for (const draw of ofCase) draw();
  });
  byId("case").onchange = () => state.set({ case: byId("case").value, at: byId("kernels").getBoundingClientRect().top < innerHeight / 2 ? "kernels" : "cases" });
  return (position) => rows[position].key;
}
