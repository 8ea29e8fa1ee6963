// The table of kernels, which draws a page of its rows at a time.
const PAGE_ROWS = 100;
const PRINTED_ROWS = 3000;
const digits = new Intl.NumberFormat("en", { maximumSignificantDigits: 3 });
const number = (value) => (value === null ? "" : digits.format(value));
const percent = (value) => (value === null ? "" : `${(100 * value).toFixed(1)}%`);
const withUnit = (value, unit, scale = 1) => (value === null ? "" : `${number(value / scale)} ${unit}`);
const shapes = (tensors) => tensors.map(([type, shape]) => `${type}[${shape.join("×")}]`).join(", ");

const COLUMNS = [
  { key: "position", heading: "#", show: String, ascending: true },
  { key: "title", heading: "layer", text: true },
  { key: "op_type", heading: "type", text: true, optional: true },
  { key: "kind", heading: "kind", text: true, optional: true },
  { key: "time_ms", heading: "ms", show: (value, row) => (row.resolved ? "" : "~") + number(value) },
  { key: "spread_ms", heading: "±", show: number, optional: true },
  { key: "share", heading: "share", show: percent },
  { key: "gflops_per_s", heading: "GFLOP/s", show: number, optional: true },
  { key: "gb_per_s", heading: "GB/s", show: number, optional: true },
  { key: "bound", heading: "bound by", text: true, optional: true },
  { key: "lost_ms", heading: "lost ms", show: number, optional: true },
  { key: "thread_speedup", heading: "thread speed-up", show: number, optional: true },
  { key: "provider", heading: "provider", text: true, optional: true },
];
function details(row, columns) {
  const layers = row.layers.map((name, index) => `${name} (${row.layer_types[index]})`);
  const none = row.origin === "inserted" ? "none: the runtime inserted it" : "unknown";
  const facts = {
    Layers: layers.join(", ") || none,
    Kernel: [row.kernel, row.provider].filter(Boolean).join(" · "),
    "Made necessary by": row.caused_by,
    Source: [row.source, row.source_code].filter(Boolean).join(": "),
    Shape: row.shape,
    Attributes: Object.entries(row.attributes).map(([key, value]) => `${key}=${value}`).join("  "),
    [row.implementation_inferred === false ? "Implementation" : "Implementation (inferred)"]:
      [row.implementation, row.implementation_note].filter(Boolean).join(": "),
    "On the device": row.device_kernels.join(", "),
    Module: row.module,
    Inside: row.within,
    Calls: row.calls === 1 ? "" : number(row.calls),
    Weights: shapes(row.weights),
    Inputs: shapes(row.inputs),
    Outputs: shapes(row.outputs),
    Uncorrected: withUnit(row.raw_time_ms, "ms"),
    "Launch (not cost)": withUnit(row.launch_ms, "ms"),
    Work: row.flops ? `${withUnit(row.flops, "MFLOP", 1e6)}, ${withUnit(row.macs, "M multiply-adds", 1e6)}` : "",
    Read: withUnit(row.read_bytes, "MB", 1e6),
    Written: withUnit(row.written_bytes, "MB", 1e6),
    Parameters: withUnit(row.parameter_bytes || null, "MB", 1e6),
    "Alive in memory": withUnit(row.live_mb, "MB"),
    Rates: [withUnit(row.gflops_per_s, "GFLOP/s"), withUnit(row.gb_per_s, "GB/s")].filter(Boolean).join(", "),
    Peak: row.bound && `${percent(row.ceiling_share)} of the ${row.bound === "neither" ? "nearer" : row.bound} peak`,
  };
  const items = Object.entries(facts).flatMap(([name, text]) =>
    text ? [element("dt", {}, name), element("dd", {}, text)] : []);
  const cell = element("td", { colSpan: columns.length, className: "text" }, element("dl", {}, ...items));
  return element("tr", { className: "opened" }, cell);
}


// A row's key is its name, and not its position, so that it stays open in another case.
function readRows(kernels) {
  const [keys, seen] = [Object.keys(kernels), new Map()];
  return (kernels.kernel ?? []).map((name, index) => {
    const row = { position: index + 1 };
    for (const key of keys) row[key] = kernels[key][index];
    row.title = row.layers[0] ?? name;
    seen.set(row.title, (seen.get(row.title) ?? 0) + 1);
    row.key = seen.get(row.title) > 1 ? `${row.title} #${seen.get(row.title)}` : row.title;
    const words = [name, row.op_type, row.module, row.block, row.origin, row.kind, row.source, ...row.layers, ...row.layer_types];
    row.words = words.join("\n");
    return row;
  });
}

const classes = (column) => `${column.text ? "text" : ""} ${column.optional ? "optional" : ""}`;

function drawRow(row, columns) {
  const open = row.key === state.get("open");
  const opener = element("button", { ariaExpanded: String(open) }, row.title);
  opener.dataset.key = row.key;
  opener.onclick = () => {
    state.set({ open: open ? "" : row.key, at: "kernels" });
    [...byId("kernel-table").querySelectorAll("td button")].find((b) => b.dataset.key === row.key)?.focus();
  };
  const line = element("tr", { className: open ? "chosen" : "" });
  for (const column of columns) {
    const value = row[column.key];
    const content = column.key === "title" ? opener : column.text ? (value ?? "") : column.show(value, row);
    line.append(element("td", { className: classes(column) }, content));
  }
  line.cells[1].dataset.with = state.get("find") && withMembers(row.title, row.layers, state.get("find"));
  return open ? [line, details(row, columns)] : [line];
}

// Returns a function that brings the table up to date with the state.
function livenKernels(rows, folded) {
  const table = byId("kernel-table");
  const columns = COLUMNS.filter((column) => rows.some((row) => row[column.key] !== null));
  const has = (key) => columns.some((column) => column.key === key);
  const usual = has("time_ms") ? "-time_ms" : "position";
  const sort = () => (has(state.get("sort").replace(/^-/, "")) ? state.get("sort") : usual);
  const headings = columns.map((column) => element("th", { scope: "col", className: classes(column) },
    sortButton(column.heading, column.key, "sort", sort, !column.text && !column.ascending, "kernels")));
  finders.set("kernels", { block: table, title: "Kernels", found: (find) => matching(rows, find, (row) => row.words) });
  table.tHead.replaceChildren(element("tr", {}, ...headings));
  let listed, kept, limit;

  // Why a search finds nothing.
  function nothing(find) {
    const names = matching(folded, find, String).slice(0, 3).join(", ");
    return names ? `No kernel ran ${names}: the runtime folded it into a constant, or dropped it as a repeat, a no-op or an untaken branch.` : `No kernel matches “${find}”.${elsewhere(find)}`;
  }

  function draw() {
    const [find, module, types, small] = ["find", "module", "types", "small"].map(state.get);
    if (listed !== (listed = JSON.stringify([find, module, types, small, sort()]))) {
      const key = sort().replace(/^-/, "");
      kept = rows.filter((row) => (small ? row.small_in === module : !module || `${row.module}.`.startsWith(`${module}.`)));
      kept = kept.filter((row) => !types || `, ${types}, `.includes(`, ${row.op_type}, `));
      kept = inOrder(matching(kept, find, (row) => row.words), (row) => row[key], sort()[0] === "-");
      limit = PAGE_ROWS;
    }
    const shown = kept.slice(0, printing ? PRINTED_ROWS : limit);
    const count = shown.length;
    // An open row that is further down is drawn first.
    const wanted = state.get("open");
    const open = wanted && kept.find((row) => row.key === wanted);
    if (open && !shown.includes(open)) shown.unshift(open);
    table.tBodies[0].replaceChildren(...shown.flatMap((row) => drawRow(row, columns)));
    headings.forEach((cell, index) => (cell.ariaSort = ariaSort(sort(), columns[index].key)));
    if (byId("search").value !== find) byId("search").value = find;
    const only = small ? `Small parts${module && ` of ${module}`}` : module ? `In ${module}` : types && `Only ${types}`;
    Object.assign(byId("module"), { hidden: !only, textContent: `${only} ✕` });
    byId("more").hidden = count === kept.length;
    const filtered = kept.length < rows.length ? ` that match${find && ` “${find}”`}, out of ${rows.length.toLocaleString("en")}` : "";
    const unresolved = has("time_ms") && shown.some((row) => !row.resolved);
    byId("count").textContent = !rows.length ? "This case has no kernel times."
      : find && !kept.length ? nothing(find)
      : `Showing ${count} of ${kept.length.toLocaleString("en")}${filtered}.${unresolved ? " ~ marks a time too short to resolve." : ""}`;
  }

  byId("search").oninput = () => state.set({ find: byId("search").value, at: "kernels" }, "kernels");
  byId("module").onclick = () => state.set({ module: "", types: "", small: "", at: "kernels" });
  byId("more").onclick = () => {
    limit += PAGE_ROWS;
    draw();
  };
  return draw;
}
