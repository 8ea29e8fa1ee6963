"use strict";
// The case selector and the kernel table. Names reach the page as text nodes, never as markup.
(async () => {
  const PAGE_ROWS = 100;
  const byId = (id) => document.getElementById(id);
  const bytes = Uint8Array.from(atob(byId("data").textContent), (c) => c.charCodeAt(0));
  const unpacked = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const cases = await new Response(unpacked).json();
  const table = byId("kernel-table");

  const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
  const number = (value) => (value === null ? "" : digits.format(value));
  const percent = (value) => (value === null ? "" : `${(100 * value).toFixed(1)}%`);
  const withUnit = (value, unit, scale = 1) => (value === null ? "" : `${number(value / scale)} ${unit}`);
  const shapes = (tensors) => tensors.map(([type, shape]) => `${type}[${shape.join("×")}]`).join(", ");

  const COLUMNS = [
    { key: "position", heading: "#", show: String, ascending: true },
    { key: "title", heading: "layer", text: true },
    { key: "op_type", heading: "type", text: true },
    { key: "time_ms", heading: "ms", show: (value, row) => (row.resolved ? "" : "~") + number(value) },
    { key: "spread_ms", heading: "±", show: number, optional: true },
    { key: "share", heading: "share", show: percent },
    { key: "gflops_per_s", heading: "GFLOP/s", show: number, optional: true },
    { key: "gb_per_s", heading: "GB/s", show: number, optional: true },
    { key: "bound", heading: "bound by", text: true, optional: true },
    { key: "lost_ms", heading: "lost ms", show: number, optional: true },
    { key: "provider", heading: "provider", text: true, optional: true },
  ];
  let rows, columns, matching, shown, sortKey, descending;

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function readRows(kernels) {
    const keys = Object.keys(kernels);
    return (kernels.kernel ?? []).map((name, index) => {
      const row = { position: index + 1 };
      for (const key of keys) row[key] = kernels[key][index];
      row.title = row.layers[0] ?? name;
      const words = [name, row.op_type, row.module, row.origin, ...row.layers, ...row.layer_types];
      row.words = words.join("\n").toLowerCase();
      return row;
    });
  }

  function details(row) {
    const layers = row.layers.map((name, index) => `${name} (${row.layer_types[index]})`);
    const none = row.origin === "inserted" ? "none: the runtime inserted it" : "unknown";
    const facts = {
      Layers: layers.join(", ") || none,
      Kernel: [row.kernel, row.implementation, row.provider].filter(Boolean).join(" · "),
      "On the device": row.device_kernels.join(", "),
      Module: row.module,
      Inside: row.within,
      Calls: row.calls === 1 ? "" : number(row.calls),
      Inputs: shapes(row.inputs),
      Outputs: shapes(row.outputs),
      Uncorrected: withUnit(row.raw_time_ms, "ms"),
      "Launch (not cost)": withUnit(row.launch_ms, "ms"),
      Work: row.flops ? `${withUnit(row.flops, "MFLOP", 1e6)}, ${withUnit(row.macs, "M multiply-adds", 1e6)}` : "",
      Read: withUnit(row.read_bytes, "MB", 1e6),
      Written: withUnit(row.written_bytes, "MB", 1e6),
      Parameters: withUnit(row.parameter_bytes || null, "MB", 1e6),
      Rates: [withUnit(row.gflops_per_s, "GFLOP/s"), withUnit(row.gb_per_s, "GB/s")].filter(Boolean).join(", "),
      Ceiling: row.bound && `${percent(row.ceiling_share)} of the ${row.bound} ceiling`,
    };
    const items = Object.entries(facts).flatMap(([name, text]) =>
      text ? [element("dt", {}, name), element("dd", {}, text)] : []);
    const cell = element("td", { colSpan: columns.length, className: "text" }, element("dl", {}, ...items));
    return element("tr", { className: "opened" }, cell);
  }

  const classes = (column) => `${column.text ? "text" : ""} ${column.optional ? "optional" : ""}`;

  function drawRow(row) {
    const line = element("tr", {});
    const opener = element("button", { ariaExpanded: "false" }, row.title);
    opener.onclick = () => {
      const open = opener.ariaExpanded === "true";
      if (open) line.nextSibling.remove();
      else line.after(details(row));
      opener.ariaExpanded = String(!open);
    };
    for (const column of columns) {
      const value = row[column.key];
      const content = column.key === "title" ? opener : column.text ? (value ?? "") : column.show(value, row);
      line.append(element("td", { className: classes(column) }, content));
    }
    return line;
  }

  function showMore() {
    table.tBodies[0].append(...matching.slice(shown, shown + PAGE_ROWS).map(drawRow));
    shown = Math.min(shown + PAGE_ROWS, matching.length);
    byId("more").hidden = shown === matching.length;
    const total = matching.length.toLocaleString("en");
    const unresolved = columns.some((c) => c.key === "time_ms") && matching.some((row) => !row.resolved);
    byId("count").textContent = !rows.length ? "This case has no kernel times."
      : `Showing ${shown} of ${total}.${unresolved ? " ~ marks a time too short to resolve." : ""}`;
  }

  function refresh() {
    const words = byId("search").value.toLowerCase().split(/\s+/);
    matching = rows.filter((row) => words.every((word) => row.words.includes(word)));
    matching.sort((first, second) => {
      const [a, b] = [first[sortKey], second[sortKey]];
      // Unknown values go last, whichever way the column is sorted.
      if (a === null || b === null) return (a === null) - (b === null);
      return ((a > b) - (a < b)) * (descending ? -1 : 1);
    });
    columns.forEach((column, index) => {
      const order = descending ? "descending" : "ascending";
      table.tHead.rows[0].cells[index].ariaSort = column.key === sortKey ? order : null;
    });
    table.tBodies[0].replaceChildren();
    shown = 0;
    showMore();
  }

  function heading(column) {
    const button = element("button", {}, column.heading);
    button.onclick = () => {
      descending = column.key === sortKey ? !descending : !column.text && !column.ascending;
      sortKey = column.key;
      refresh();
    };
    return element("th", { scope: "col", className: classes(column) }, button);
  }

  function showKernels() {
    rows = readRows(cases[byId("case").value].kernels);
    columns = COLUMNS.filter((column) => rows.some((row) => row[column.key] !== null));
    descending = columns.some((column) => column.key === "time_ms");
    sortKey = descending ? "time_ms" : "position";
    table.tHead.replaceChildren(element("tr", {}, ...columns.map(heading)));
    refresh();
  }

  byId("case").onchange = () => {
    // Escaped when the page was written.
    byId("case-view").innerHTML = cases[byId("case").value].html;
    showKernels();
  };
  byId("search").oninput = refresh;
  byId("more").onclick = showMore;
  showKernels();
})();
