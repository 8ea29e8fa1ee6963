// Unpacks the cases, and keeps the page in step with the state.
(async () => {
  const bytes = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const cases = await new Response(unpacked).json();
  const first = byId("case").value;
  const tables = livenTables(document, false);
  let shown, rows, ofCase;

  state.listeners.push(() => {
    const wanted = Object.hasOwn(cases, state.get("case")) && state.get("case") !== "length" ? state.get("case") : first;
    if (wanted !== shown) {
      // It was escaped when the page was written.
      if (shown !== undefined || wanted !== first) byId("case-view").innerHTML = cases[wanted].html;
      byId("case").value = shown = wanted;
      rows = readRows(cases[wanted].kernels);
      ofCase = [livenKernels(rows), ...livenTables(byId("case-view"), true)];
    }
    for (const draw of [...tables, ...ofCase]) draw();
  });
  byId("case").onchange = () => state.set({ case: byId("case").value });
  addEventListener("popstate", () => {
    state.lastTyped = null;
    state.changed();
  });
  livenMarks((position) => rows[position].key);

  // A link to a section must not replace the state in the URL.
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      byId(link.hash.slice(1)).scrollIntoView();
    };
  }

  for (const code of document.querySelectorAll("pre, code.command")) {
    const button = element("button", { className: "copy" }, "Copy");
    button.onclick = async () => {
      getSelection().selectAllChildren(code);
      const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
      button.textContent = copied ? "Copied" : "Selected";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    };
    code.after(button);
  }

  let closed = [];
  for (const [name, starts] of [["beforeprint", true], ["afterprint", false]]) {
    addEventListener(name, () => {
      if (starts) closed = [...document.querySelectorAll("details:not([open])")];
      for (const each of closed) each.open = starts;
      printing = starts;
      state.changed();
    });
  }

  state.changed();
  byId("kernel-table").querySelector(".chosen")?.scrollIntoView({ block: "center" });
})();
