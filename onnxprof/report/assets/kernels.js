// The table of kernels, which draws a page of its rows at a time.
const [FIRST_KERNELS, MORE_KERNELS, PRINTED_ROWS] = [20, 100, 3000];
const digits = new Intl.NumberFormat("en", { minimumSignificantDigits: 3, maximumSignificantDigits: 3 });
// These two give the same text as their namesakes in Python.
const number = (value) => (value === null ? "" : !value ? "0" : Math.abs(value) >= 1000 ? Math.round(value).toLocaleString("en") : Math.abs(value) < 0.01 ? value.toFixed(4) : digits.format(value));
const percent = (value) => (value === null ? "" : `${(100 * value).toFixed(value < 0.1 ? 1 : 0)}%`);
const signed = (value) => (value > 0 ? "+" : "") + number(value);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const withUnit = (value, unit, scale = 1) => (value === null ? "" : `${number(value / scale)} ${unit}`);
const tensorText = ([type, shape]) => (shape.join("×") || "scalar") + (/^float(32)?$/.test(type) ? "" : ` ${type}`);
const shapes = (tensors) => tensors.map(tensorText).join(", ");
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const totalMs = (rows) => sum(rows, (row) => row.time_ms);
const slowestFirst = (rows) => rows.toSorted((a, b) => b.time_ms - a.time_ms);

const COLUMNS = [
  { key: "position", heading: "#", show: String, ascending: true, term: "# is the execution order." },
  { key: "title", heading: "layer", text: true, term: "A kernel is what the runtime ran for one or more of your layers." },
  { key: "op_type", heading: "type", text: true, optional: true },
  { key: "kind", heading: "kind", text: true, optional: true },
  { key: "time_ms", heading: "ms", show: (value, row) => (row.resolved ? "" : "~") + number(value) },
  { key: "change_ms", heading: "change", show: (value) => (value ? signed(value) : ""), term: "Change is from A to B, in ms, where it exceeds the noise." },
  { key: "spread_ms", heading: "±", show: number, optional: true, term: "± is half the interquartile range of its time." },
  { key: "share", heading: "share", show: percent },
  { key: "gflops_per_s", heading: "GFLOP/s", show: number, optional: true },
  { key: "gb_per_s", heading: "GB/s", show: number, optional: true },
  { key: "ceiling_share", heading: "of peak", show: percent, optional: true, term: "Of peak is its rate as a share of this machine's peak compute or peak bandwidth, whichever limits it." },
  { key: "lost_ms", heading: "ms it could save", show: number, optional: true },
  { key: "thread_speedup", heading: "thread speed-up", show: number, optional: true, term: "Thread speed-up is over the fewest threads that were measured." },
  { key: "provider", heading: "provider", text: true, optional: true, ifMixed: true },
];

function peakText(row) {
  const peak = { compute: "peak compute", memory: "peak bandwidth" }[row.bound];
  return peak ? `${percent(row.ceiling_share)} of ${peak}` : `far below both peaks, at ${percent(row.ceiling_share)} of the nearer one`;
}

// What is known of a kernel. `brief` leaves out the finer figures.
function kernelFacts(row, brief) {
  const layers = row.layers.map((name, index) => `${name} (${row.layer_types[index]})`);
  const facts = {
    "From A to B": row.change_ms && `${signed(row.change_ms)} ms`,
    Kernel: [row.op_type, row.kernel === row.title ? "" : row.kernel, row.provider].filter(Boolean).join(" · "),
    [layers.length > 1 ? "Fused layers" : "Layer"]: layers.join(", ") || (row.origin === "inserted" ? "none: the runtime inserted this kernel" : "unknown"),
    "Inserted for": row.caused_by,
    Source: row.source && element("code", {}, [row.source, row.source_code].filter(Boolean).join("\n")),
    Shape: row.shape,
    [row.implementation_inferred === false ? "Implementation" : "Likely implementation"]: [row.implementation, row.implementation_note].filter(Boolean).join(": "),
    "On the device": row.device_kernels.join(", "),
    Inside: row.within,
    Calls: row.calls === 1 ? "" : number(row.calls),
    ...(brief ? {} : {
      Module: row.origin === "inserted" ? "" : row.module,
      Attributes: Object.entries(row.attributes).map(([key, value]) => `${key}=${value}`).join("  "),
      Weights: shapes(row.weights),
      Inputs: shapes(row.inputs),
      Outputs: shapes(row.outputs),
      "With the timer's overhead": withUnit(row.raw_time_ms, "ms"),
      "Launch time only": withUnit(row.launch_ms, "ms"),
      Work: row.flops ? `${withUnit(row.flops, "MFLOP", 1e6)}, ${withUnit(row.macs, "M multiply-adds", 1e6)}` : "",
      Read: withUnit(row.read_bytes, "MB", 1e6),
      Written: withUnit(row.written_bytes, "MB", 1e6),
      Parameters: withUnit(row.parameter_bytes || null, "MB", 1e6),
      "Activations in memory": withUnit(row.live_mb, "MB"),
      Rate: row.bound && peakText(row),
    }),
  };
  return element("dl", { className: "about" }, ...Object.entries(facts).flatMap(([name, text]) => (text ? [element("dt", {}, name), element("dd", {}, text)] : [])));
}

function details(row, columns) {
  const toGraph = element("button", { className: "link", hidden: !byId("graph"), onclick: () => show("graph") }, "Show in the graph");
  return element("tr", { className: "opened" }, element("td", { colSpan: columns.length, className: "text" }, kernelFacts(row, false), toGraph));
}

// A row's key is its name, and not its position, so that it stays open in another case.
function readRows(kernels) {
  // The rows read from the columns, since copying 50,000 of them would take a second.
  const columns = Object.fromEntries(Object.entries(kernels).map(([key, values]) => [key, { get() { return values[this.position - 1]; } }]));
  const [reader, seen] = [Object.create(null, columns), new Map()];
  return (kernels.kernel ?? []).map((name, index) => {
    const title = kernels.layers[index][0] ?? name;
    const count = seen.set(title, (seen.get(title) ?? 0) + 1).get(title);
    return Object.assign(Object.create(reader), { position: index + 1, title, key: count > 1 ? `${title} #${count}` : title });
  });
}

const wordsOf = (row) => (row.words ??= [row.kernel, row.op_type, row.module, row.block, row.origin, row.kind, row.source, ...row.layers, ...row.layer_types].join("\n"));

// Whether a row is in the part of the module chart that is selected. With none, all rows are.
function isSelected(row) {
  const { module, small } = current.selection;
  return small ? row.small_in === module : !module || `${row.module}.`.startsWith(`${module}.`);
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
function setUpKernels() {
  const [table, { rows, folded }] = [byId("kernel-table"), current];
  const columns = COLUMNS.filter(({ key, ifMixed }) => rows.some((row) => (row[key] ?? null) !== (ifMixed ? rows[0][key] : null)));
  byId("kernel-legend").textContent = columns.flatMap((column) => column.term ?? []).join(" ");
  const has = (key) => columns.some((column) => column.key === key);
  const usual = has("time_ms") ? "-time_ms" : "position";
  const sort = () => (has(state.get("sort").replace(/^-/, "")) ? state.get("sort") : usual);
  const headings = columns.map((column) => element("th", { scope: "col", className: classes(column) },
    sortButton(column.heading, column.key, "sort", sort, !column.text && !column.ascending, "kernels")));
  table.tHead.replaceChildren(element("tr", {}, ...headings));
  let listed, kept;

  // Why a search finds nothing.
  function nothing(find) {
    const names = matching(folded, find, String).slice(0, 3).join(", ");
    return names ? `No kernel ran ${names}: the runtime folded it into a constant, or dropped it as a repeat, a no-op or an untaken branch.` : `No kernel matches “${find}”.${elsewhere(find)}`;
  }

  function draw() {
    const [find, module, types, small] = ["find", "module", "types", "small"].map(state.get);
    if (listed !== (listed = JSON.stringify([find, module, types, small, sort()]))) {
      const key = sort().replace(/^-/, "");
      kept = rows.filter(isSelected);
      kept = kept.filter((row) => !types || `, ${types}, `.includes(`, ${row.op_type}, `));
      kept = inOrder(matching(kept, find, wordsOf), (row) => row[key], sort()[0] === "-");
    }
    const limit = Number(state.get("rows")) || FIRST_KERNELS;
    const shown = kept.slice(0, printing ? PRINTED_ROWS : limit);
    const count = shown.length;
    // An open row that is further down is drawn first.
    const wanted = state.get("open");
    const open = wanted && kept.find((row) => row.key === wanted);
    if (open && !shown.includes(open)) shown.unshift(open);
    table.tBodies[0].replaceChildren(...shown.flatMap((row) => drawRow(row, columns)));
    headings.forEach((cell, index) => (cell.ariaSort = ariaSort(sort(), columns[index].key)));
    if (byId("search").value !== find) byId("search").value = find;
    const only = small ? `Small kernels${module && ` of ${module}`}` : module ? `In ${module}` : types && `Only ${types}`;
    Object.assign(byId("module"), { hidden: !only, textContent: `${only} ✕` });
    byId("more").hidden = count === kept.length;
    byId("more").onclick = () => state.set({ rows: limit + MORE_KERNELS, at: "kernels" });
    const filtered = kept.length < rows.length ? ` that match${find && ` “${find}”`}, out of ${rows.length.toLocaleString("en")}` : "";
    const unresolved = has("time_ms") && shown.some((row) => !row.resolved);
    byId("count").textContent = !rows.length ? "This configuration has no kernel times."
      : find && !kept.length ? nothing(find)
      : `Showing ${count} of ${kept.length.toLocaleString("en")}${filtered}.${unresolved ? " ~ marks a time too short to measure reliably." : ""}`;
  }

  byId("search").oninput = () => state.set({ find: byId("search").value, at: "kernels" }, "kernels");
  byId("module").onclick = () => state.set({ module: "", types: "", small: "", at: "kernels" });
  return draw;
}
