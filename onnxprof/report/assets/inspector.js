// The panel beside the graph, which describes the selected kernel or module.
const INSPECTED_ROWS = 8;
const MAX_DOTS = 400;

function drawInspector(row) {
  const module = state.get("module");
  const rows = row ? [row] : current.rows.filter(isSelected);
  const isTimed = rows[0]?.time_ms !== null;
  const time = isTimed ? `${number(totalMs(rows))} ms, ${percent(sum(rows, (row) => row.share))} of the kernel time` : "";
  const close = element("button", { className: "close", ariaLabel: "Clear the selection", hidden: !row && !module, onclick: () => state.set(NO_SELECTION) }, "✕");
  const parts = [
    element("div", { className: "top" }, element("h2", {}, row?.title ?? (module || "The whole model")), close),
    element("p", {}, row || (module && isTimed) ? time : counted(rows.length, "kernel") + (isTimed ? `, which take ${number(totalMs(rows))} ms together` : "")),
  ];
  if (row) parts.push(kernelFacts(row, true));
  else if (isTimed) {
    const changed = rows.filter((row) => row.change_ms).sort((a, b) => Math.abs(b.change_ms) - Math.abs(a.change_ms));
    parts.push(...ranking("Largest changes from A to B", changed, (row) => signed(row.change_ms)));
    parts.push(...ranking("Slowest kernels", slowestFirst(rows), (row) => number(row.time_ms)));
  }
  parts.push(...rooflinePosition(rows));
  if (byId("kernels")) parts.push(element("button", { className: "link", onclick: () => show("kernels") }, "Show in the table of kernels"));
  byId("inspector").replaceChildren(...parts);
  byId("inspector").classList.toggle("filled", Boolean(row));
}

function ranking(heading, rows, figure) {
  const lines = rows.slice(0, INSPECTED_ROWS).map((row) => {
    const onclick = () => show("graph", { ...NO_SELECTION, open: row.key });
    return element("li", {}, element("button", { className: "link", title: row.title, onclick }, element("bdi", {}, row.title)), `${figure(row)} ms`);
  });
  return lines.length ? [element("h3", {}, heading), element("ol", { className: "slowest" }, ...lines)] : [];
}

// A small roofline, on which the `chosen` kernels stand out from the others.
function rooflinePosition(chosen) {
  const isRated = (row) => row.gflops_per_s > 0 && row.gb_per_s > 0;
  const [own, every] = [chosen, current.rows].map((rows) => slowestFirst(rows.filter(isRated)).slice(0, MAX_DOTS));
  const compute = current.peak?.gflops_per_s[own[0]?.arithmetic];
  if (!compute) return [];
  const [bandwidth, intensity] = [current.peak.gb_per_s, (row) => row.gflops_per_s / row.gb_per_s];
  const ridge = compute / bandwidth;
  function scale(values, from, to) {
    const [low, high] = [Math.min(...values) / 1.6, Math.max(...values) * 1.6].map(Math.log);
    return (value) => from + ((to - from) * (Math.log(value) - low)) / (high - low);
  }
  const intensities = [ridge / 4, ridge * 4, ...[...own, ...every].map(intensity)];
  const [least, most] = [Math.min(...intensities), Math.max(...intensities)];
  const x = scale(intensities, 20, 316);
  const y = scale([compute, least * bandwidth, ...[...own, ...every].map((row) => row.gflops_per_s)], 132, 14);
  const dot = (r, className) => (row) => svgElement("circle", { cx: x(intensity(row)), cy: y(row.gflops_per_s), r, class: className }, svgElement("title", {}, `${row.title}: ${number(row.gflops_per_s)} GFLOP/s`));
  const label = (text, x, y, more = {}) => svgElement("text", { x, y, ...more }, text);
  const chart = svgElement("svg", { viewBox: "0 0 320 152", class: "position", role: "img", "aria-label": "Position on the roofline" },
    svgElement("path", { d: "M18,4V134H318", class: "axes" }),
    svgElement("path", { d: `M${x(least)},${y(least * bandwidth)}L${x(ridge)},${y(compute)}H${x(most)}` }),
    ...every.map(dot(2, "other")), ...own.map(dot(own.length > 1 ? 2.6 : 5, "own")),
    label(`peaks: ${number(bandwidth)} GB/s (slope), ${number(compute)} GFLOP/s (top)`, 316, 10, { "text-anchor": "end" }),
    label("FLOPs per byte (log scale)", 168, 148, { "text-anchor": "middle" }),
    label("GFLOP/s (log scale)", -70, 11, { transform: "rotate(-90)", "text-anchor": "middle" }));
  const [row] = chosen;
  const caption = chosen.length === 1 && row.bound ? `${number(row.gflops_per_s)} GFLOP/s and ${number(row.gb_per_s)} GB/s: ${peakText(row)}.` : "A kernel on the line runs as fast as this machine allows.";
  return [element("h3", {}, "Position on the roofline"), chart, element("p", { className: "quiet" }, caption)];
}
