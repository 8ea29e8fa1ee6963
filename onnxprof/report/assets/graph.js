// The model's graph: boxes for kernels, nested in boxes for modules that open in place.
const [BOX_WIDTH, BOX_HEIGHT, HEAD, PAD] = [256, 44, 30, 12];
// At first, each level's largest module is open, while it has this share and so few boxes show.
const [OPEN_SHARE, FIRST_BOXES] = [0.1, 40];
// More inputs or outputs than this share one box.
const MAX_ENDS = 3;
const MIN_SCALE = 0.7;
// Arithmetic on shapes is drawn if it takes this share of its module's time, or is selected.
const NOTABLE_SHAPES = 0.05;

function svgElement(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Turns the saved tree into boxes that know their parent and their kernels. Returns the groups.
function readTree(tree, rows) {
  const groups = [];
  function read(part, parent) {
    const depth = parent ? parent.depth + 1 : 0;
    const row = Array.isArray(part) && rows[part[0]];
    if (row) return (row.box = { parent, depth, row, rows: [row], name: part[1], shapes: parent.shapes });
    const box = { ...part, parent, depth, id: groups.length };
    box.shapes = parent?.shapes ?? (box.role === "shapes" ? box : undefined);
    groups.push(box);
    box.parts = part.parts.map((inner) => read(inner, box));
    box.rows = box.parts.flatMap((inner) => inner.rows);
    return box;
  }
  read(tree, null);
  return groups;
}

const ancestors = (box) => (box?.parent ? [box.parent, ...ancestors(box.parent)] : []);
// As in the module chart, a module's time leaves out the kernels that the runtime inserted.
const ownRows = (box) => (box.row ? box.rows : box.rows.filter((row) => row.origin !== "inserted"));
const boxMs = (box) => (box.ms ??= totalMs(ownRows(box)));

function firstOpen(root, size) {
  const least = OPEN_SHARE * sum(root.parts, size);
  const open = [root];
  for (let count = root.parts.length; ; ) {
    const groups = open.at(-1).parts.filter((box) => ["module", "run"].includes(box.role));
    const [largest] = groups.sort((a, b) => size(b) - size(a));
    if (!largest || size(largest) < least || (count += largest.parts.length) > FIRST_BOXES) return open;
    open.push(largest);
  }
}

// Returns the edges between a group's parts. What comes from outside it, or goes there, has an end
// that `outer(name, isInput)` gives. Shapes are read all over a model, so their edges are left out.
function edgesIn(group, outer) {
  const edges = new Map();
  const partOf = (box) => (box.depth > group.depth + 1 ? partOf(box.parent) : box.parent === group ? box : null);
  function add(from, to, tensor) {
    if (from === to) return;
    const targets = edges.get(from) ?? edges.set(from, new Map()).get(from);
    const edge = targets.get(to) ?? targets.set(to, { from, to, tensors: new Set() }).get(to);
    if (tensor?.[1]) edge.tensors.add(tensorText(tensor));
  }
  for (const row of group.rows) {
    if (row.box.shapes !== group.shapes) continue;
    const own = partOf(row.box);
    for (const [end, tensor] of row.reads) {
      const source = current.rows[typeof end === "number" ? end : -1]?.box;
      if (!source) add(outer(end, true), own, tensor ?? current.inputs[end]);
      else if (source.shapes === group.shapes) add(partOf(source) ?? outer("", true), own, tensor);
    }
    for (const [name, tensor] of row.writes) add(own, outer(name, false), tensor);
    if (row.readers.some((reader) => reader.box.shapes === group.shapes && !partOf(reader.box))) add(own, outer("", false));
  }
  return [...edges.values()].flatMap((targets) => [...targets.values()]);
}

// Returns a group's nodes and edges, with a node for each input and output, or one port for all.
function levelOf(group, chosen) {
  const isMinor = (box) => !group.shapes && box.rows.every((row) => row.box.shapes) && totalMs(box.rows) < NOTABLE_SHAPES * totalMs(group.rows);
  const parts = group.parts.filter((box) => !isMinor(box) || box === chosen || ancestors(chosen).includes(box));
  const names = (key) => new Set(group.parent ? [] : group.rows.flatMap((row) => row[key].map(([end]) => end).filter((end) => typeof end === "string")));
  const [counts, ends] = [[names("writes").size, names("reads").size], [new Map(), new Map()]];
  function outer(name, isInput) {
    const [count, known] = [counts[Number(isInput)], ends[Number(isInput)]];
    const label = group.parent ? "" : count > MAX_ENDS ? `${count} ${isInput ? "inputs" : "outputs"}` : `${isInput ? "input" : "output"} ${name}`;
    const size = group.parent ? { width: 0, height: 0, isPort: true, isLast: !isInput } : { width: Math.min(40 + 7 * label.length, BOX_WIDTH), height: 24 };
    return known.get(label) ?? known.set(label, { label, ...size }).get(label);
  }
  const edges = edgesIn(group, outer);
  // Without saved edges, the boxes are stacked in execution order.
  if (!current.hasEdges) edges.push(...parts.slice(1).map((to, index) => ({ from: parts[index], to, isHidden: true })));
  for (const part of parts) part.firstRank = 1;
  return { nodes: [...ends[1].values(), ...parts, ...ends[0].values()], edges };
}

function drawEdges(nodes, edges, { width, height }) {
  const shown = edges.filter((edge) => !edge.isHidden);
  const paths = shown.map((edge) => svgElement("path", { d: edgePath(edge), class: edge.backwards ? "backwards" : edge.to.isPort ? "" : "arrow" }));
  const labels = [...Map.groupBy(shown.filter((edge) => !edge.backwards), (edge) => edge.from)].flatMap(([from, own]) => {
    const tensors = [...new Set(own.flatMap((edge) => (edge.to.isPort ? [] : [...edge.tensors])))];
    if (from.isPort || !tensors.length) return [];
    const text = tensors[0] + (tensors.length > 1 ? ` and ${tensors.length - 1} more` : "");
    // The label keeps to the side that no edge turns to.
    const side = own.some((edge) => (edge.via[0] ?? edge.to).x > from.x + 1) ? -1 : 1;
    return svgElement("text", { "text-anchor": side < 0 ? "end" : "start", x: from.x + 7 * side, y: from.y + from.height + 13 }, text, svgElement("title", {}, tensors.join("\n")));
  });
  const head = svgElement("marker", { id: "arrow", viewBox: "0 0 6 6", refX: 5.5, refY: 3, markerWidth: 5, markerHeight: 5, orient: "auto-start-reverse" }, svgElement("path", { d: "M0,0L6,3L0,6z" }));
  return svgElement("svg", { width, height, "aria-hidden": true }, head, ...paths, ...labels);
}

function fusion(row) {
  const types = [...new Set(row.layer_types)];
  return (row.op_type.endsWith(types[0]) ? "" : `${row.op_type}: `) + types.join(" + ").replace("BatchNormalization", "BatchNorm");
}

function boxSubtitle(box) {
  const { row } = box;
  if (row?.origin === "inserted") return "inserted by the runtime";
  if (row) return row.layers.length > 1 ? fusion(row) : row.op_type;
  if (box.role === "repeats") return `${box.count} more like ${box.like}`;
  const inserted = box.rows.length - ownRows(box).length;
  return counted(box.rows.length - inserted, "kernel") + (inserted ? `, and ${inserted} inserted` : "");
}

function setUpGraph() {
  const [canvas, { rows }] = [byId("canvas"), current];
  if (!rows.length) return () => (byId("graph").hidden = true);
  for (const row of rows) row.readers = [];
  for (const row of rows) for (const [end] of row.reads) if (typeof end === "number") rows[end]?.readers.push(row);
  current.hasEdges = rows.some((row) => row.reads.length);
  const groups = readTree(current.tree, rows);
  const [isTimed, isChange] = [rows[0].time_ms !== null, "change_ms" in current.kernels];
  const value = (box) => (isChange ? sum(ownRows(box), (row) => row.change_ms) : boxMs(box));
  const size = (box) => Math.abs(value(box));
  let open, chosen, closed, drawn;

  function choose(box) {
    const isClosing = open.has(box);
    const kept = isClosing ? [...open].filter((other) => other !== box && !ancestors(other).includes(box)) : [...open, ...(box.row ? [] : [box])];
    const selection = box.row ? { open: box === chosen ? "" : box.row.key } : { module: box.module };
    const before = box.button.getBoundingClientRect().top;
    state.set({ ...NO_SELECTION, ...selection, groups: kept.map((group) => group.id).join("."), at: "graph" });
    scrollBy(0, box.button.getBoundingClientRect().top - before);
    box.button.focus({ preventScroll: true });
    box.button.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  function drawButton(box) {
    const figure = !isTimed ? "" : isChange ? (value(box) ? `${signed(value(box))} ms` : "") : `${number(boxMs(box))} ms`;
    const aside = !isTimed || isChange ? "" : percent(sum(ownRows(box), (row) => row.share));
    const both = open.has(box) && aside ? `${figure} · ${aside}` : figure;
    const cells = [element("b", {}, element("bdi", {}, box.name)), element("span", { className: "figure" }, both)];
    if (!open.has(box)) cells.push(element("small", {}, element("span", {}, boxSubtitle(box)), aside));
    const kind = box.row ? `kernel ${box.row.origin}${box.row.layers.length > 1 ? " fused" : ""}` : `group ${box.role}`;
    const properties = { className: `box ${kind}${box === chosen ? " chosen" : ""}`, title: `${box.row?.title ?? (box.module || box.name)}\n${boxSubtitle(box)}`, onclick: () => choose(box) };
    return (box.button = element("button", { ...properties, ariaExpanded: box.row ? null : String(open.has(box)) }, ...cells));
  }

  // Returns the element of a box, and sets the box's size.
  function drawBox(box) {
    if (!box.rows) return element("div", { className: "end", title: box.label, hidden: box.isPort }, box.label);
    if (!open.has(box)) {
      closed.push(Object.assign(box, { width: BOX_WIDTH, height: BOX_HEIGHT }));
      return drawButton(box);
    }
    const { nodes, edges } = levelOf(box, chosen);
    const parts = nodes.map(drawBox);
    const level = layOut(nodes, edges);
    // The edges from outside meet the middle of the frame, so both ports go there.
    const ports = nodes.filter((node) => node.isPort);
    const middle = ports[0]?.x ?? level.width / 2;
    for (const port of ports) port.x = middle;
    nodes.forEach((node, index) => setBox(parts[index], node.x - node.width / 2, node.y, node.width, node.height));
    const inside = element("div", { className: "level" }, drawEdges(nodes, edges, level), ...parts);
    const [above, below] = [nodes[0].isPort && !nodes[0].isLast, nodes.at(-1).isLast].map((isPort) => (isPort ? 0 : PAD));
    const head = box.parent ? HEAD : 0;
    const half = Math.max(middle, level.width - middle) + PAD;
    Object.assign(box, { width: 2 * half, height: head + above + level.height + below });
    setBox(inside, half - middle, head + above, level.width, level.height);
    return element("div", { className: box.parent ? "frame" : "whole" }, ...(box.parent ? [drawButton(box)] : []), inside);
  }

  function drawKey() {
    const sample = (className, text) => element("span", { className }, text);
    const scale = isChange ? [sample("faster", "faster in B"), sample("slower", "slower in B"), sample("plain", "no change beyond the noise")]
      : isTimed ? [sample("heat", "more time")] : [];
    const help = current.hasEdges ? "Edges show tensor shapes. Minor arithmetic on shapes is left out." : "This result has no edges saved, so the boxes are in execution order.";
    byId("graph-key").replaceChildren(...scale, sample("fused", "several layers fused into one kernel"), sample("inserted", "inserted by the runtime"), element("i", {}, `Click a module to open it. ${help}${isChange ? " A module's figure adds up those changes of its layers that exceed the noise." : ""}`));
  }

  byId("find-layer").onkeydown = (event) => {
    const { target } = event;
    target.setCustomValidity("");
    if (event.key !== "Enter") return;
    // The focus moves to the kernel's box, which the same key would then press.
    event.preventDefault();
    const [found] = slowestFirst(matching(rows, target.value, wordsOf));
    target.setCustomValidity(found ? "" : "No kernel matches that.");
    if (target.reportValidity() && target.value.trim()) show("graph", { ...NO_SELECTION, open: found.key });
  };
  byId("fold-all").onclick = () => show("graph", { ...NO_SELECTION, groups: "0" });
  return () => {
    byId("graph").hidden = false;
    const [row, module, ids] = [selectedRow(), state.get("module"), state.get("groups")];
    if (drawn === (drawn = JSON.stringify([row?.key, module, ids, state.get("small"), canvas.clientWidth]))) return;
    chosen = row?.box ?? (module ? groups.find((group) => `${group.module}.`.startsWith(`${module}.`)) : null);
    const asked = ids ? ids.split(".").flatMap((id) => groups[Number(id)] ?? []) : chosen ? [chosen] : firstOpen(groups[0], size);
    [open, closed] = [new Set([groups[0], ...asked.filter((box) => box.parts), ...ancestors(chosen)]), []];
    const whole = drawBox(groups[0]);
    // A stack of repeats would leave all other boxes pale.
    const most = Math.max(...closed.filter((box) => box.role !== "repeats").map(size));
    for (const box of closed) {
      box.button.style.setProperty("--heat", `${100 * Math.min(size(box) / (most || 1), 1)}%`);
      if (isChange) box.button.style.setProperty("--own", value(box) < 0 ? "var(--good)" : "var(--bad)");
    }
    const { width, height } = groups[0];
    setBox(whole, 0, 0, width, height);
    whole.style.zoom = Math.max(Math.min(canvas.clientWidth / width, 1), MIN_SCALE);
    const isNew = !canvas.firstChild;
    canvas.replaceChildren(whole);
    if (isNew) canvas.scrollLeft = (canvas.scrollWidth - canvas.clientWidth) / 2;
    drawKey();
    drawInspector(row);
  };
}

function setBox(part, left, top, width, height) {
  Object.assign(part.style, { left: `${left}px`, top: `${top}px`, width: `${width}px`, height: `${height}px` });
}
