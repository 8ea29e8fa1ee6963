// A layered layout, from top to bottom, of one level of the graph.
// It runs in the page, because a box's size depends on which boxes inside it are open.
const [GAP_X, GAP_Y, LANE] = [20, 26, 6];
const SWEEPS = 8;

// Takes nodes with a `width` and a `height`, and edges with `from` and `to`. Gives each node an `x`
// (its middle) and a `y` (its top), and each edge the points that it passes, as `via`.
function layOut(nodes, edges) {
  const ranks = ranked(nodes, edges);
  routeLongEdges(ranks, edges);
  for (let sweep = 0; sweep < SWEEPS; sweep++) {
    const [side, order] = sweep % 2 ? ["below", ranks.toReversed()] : ["above", ranks];
    for (const rank of order) place(rank, side, sweep < SWEEPS - 3);
  }
  for (const rank of ranks) place(rank, "above", false);
  const every = ranks.flat();
  const left = Math.min(...every.map((node) => node.x - node.width / 2));
  let y = 0;
  for (const rank of ranks) {
    const height = Math.max(...rank.map((node) => node.height));
    for (const node of rank) Object.assign(node, { x: node.x - left, y, bottom: y + height });
    y += height + GAP_Y;
  }
  return { width: Math.max(...every.map((node) => node.x + node.width / 2)), height: y - GAP_Y };
}

// Modules can feed each other in a cycle. The edges that would close one are marked `backwards`.
function ranked(nodes, edges) {
  for (const node of nodes) Object.assign(node, { rank: null, x: 0, above: [], below: [] });
  const inputs = Map.groupBy(edges, (edge) => edge.to);
  const outputs = Map.groupBy(edges, (edge) => edge.from);
  const [waiting, order] = [[...nodes], []];
  while (waiting.length) {
    const ready = waiting.findIndex((node) => (inputs.get(node) ?? []).every((edge) => edge.from.rank !== null));
    const [node] = waiting.splice(Math.max(ready, 0), 1);
    for (const edge of inputs.get(node) ?? []) edge.backwards = edge.from.rank === null;
    const before = [...(inputs.get(node) ?? []).map((edge) => edge.from), ...(outputs.get(node) ?? []).map((edge) => edge.to)];
    node.rank = Math.max(node.firstRank ?? 0, ...before.map((other) => (other.rank ?? -1) + 1));
    order.push(node);
  }
  // A node with no more inputs than outputs moves down to its first reader, which shortens edges.
  for (const node of order.toReversed()) {
    const [from, to] = [inputs.get(node) ?? [], outputs.get(node) ?? []];
    const isFree = !node.isPort && from.length < to.length && ![...from, ...to].some((edge) => edge.backwards);
    if (isFree) node.rank = Math.min(...to.map((edge) => edge.to.rank)) - 1;
  }
  const last = Math.max(...nodes.filter((node) => !node.isLast).map((node) => node.rank));
  for (const node of nodes) if (node.isLast) node.rank = last + 1;
  const used = [...new Set(nodes.map((node) => node.rank))].sort((a, b) => a - b);
  for (const node of nodes) node.rank = used.indexOf(node.rank);
  return used.map((_, rank) => order.filter((node) => node.rank === rank));
}

// An edge that skips ranks gets a lane in each. Edges from one node share their lanes.
function routeLongEdges(ranks, edges) {
  const lanes = new Map();
  for (const edge of edges) {
    const [top, end] = edge.backwards ? [edge.to, edge.from] : [edge.from, edge.to];
    const own = lanes.get(top) ?? lanes.set(top, []).get(top);
    const link = (upper, lower) => upper.below.push(lower) && lower.above.push(upper);
    while (own.length < end.rank - top.rank - 1) {
      const lane = { width: LANE, height: 0, x: 0, above: [], below: [], isLane: true };
      link(own.at(-1) ?? top, lane);
      ranks[top.rank + own.push(lane)].push(lane);
    }
    edge.via = own.slice(0, end.rank - top.rank - 1);
    link(edge.via.at(-1) ?? top, end);
  }
}

// Moves a rank's nodes as near to their neighbors on one side as they can get without overlapping.
// Lanes give way to boxes, so that the main path stays straight.
function place(rank, side, reorders) {
  const pull = (node, other) => (Boolean(node.isLane) === Boolean(other.isLane) ? 1 : 0.001);
  const mean = (node) => sum(node[side], (other) => other.x * pull(node, other)) / sum(node[side], (other) => pull(node, other));
  for (const node of rank) node.wanted = node[side].length ? mean(node) : node.x;
  if (reorders) rank.sort((a, b) => Math.round(a.wanted - b.wanted));
  // This is isotonic regression: nodes that would overlap are pooled, and move as one.
  const pools = [];
  let offset = 0;
  for (const node of rank) {
    node.offset = offset + node.width / 2;
    offset += node.width + GAP_X;
    const weight = node.isLane || !(node.above.length + node.below.length) ? 0.001 : 1;
    let pool = { nodes: [node], weight, at: node.wanted - node.offset };
    while (pools.length && pools.at(-1).at > pool.at) {
      const left = pools.pop();
      const both = left.weight + pool.weight;
      pool = { nodes: [...left.nodes, ...pool.nodes], weight: both, at: (left.at * left.weight + pool.at * pool.weight) / both };
    }
    pools.push(pool);
  }
  for (const pool of pools) for (const node of pool.nodes) node.x = pool.at + node.offset;
}

// Returns an SVG path for an edge that has been laid out.
function edgePath(edge) {
  const [top, end] = edge.backwards ? [edge.to, edge.from] : [edge.from, edge.to];
  const towards = (node, other) => node.x + Math.max(-0.4 * node.width, Math.min(0.4 * node.width, (other.x - node.x) / 2));
  // An edge that runs backwards keeps to the left, clear of the one that runs forwards.
  const left = (node) => node.x - 0.3 * node.width;
  let [x, y] = [edge.backwards ? left(top) : top.x, top.bottom];
  let path = `M${x},${top.y + top.height}V${y}`;
  for (const stop of [...edge.via, { x: edge.backwards ? left(end) : towards(end, edge.via.at(-1) ?? top), y: end.y, bottom: end.y }]) {
    const middle = (y + stop.y) / 2;
    path += `C${x},${middle} ${stop.x},${middle} ${stop.x},${stop.y}${stop.bottom > stop.y ? `V${stop.bottom}` : ""}`;
    [x, y] = [stop.x, stop.bottom];
  }
  return path;
}
