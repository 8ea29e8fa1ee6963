// Sorting and filtering for the tables that are written into the page.
// A table with more rows than this gets a filter, and one with many more shows only these at first.
const FIRST_ROWS = 12;
// For each table in the page, a function that says whether a filter would find a row in it.
const finders = new Map();

// Where a row was found by a layer that is counted in it, it names that layer.
function withMembers(title, members, find) {
  const names = matching([title], find, String).length ? [] : matching(members, find, String);
  return names.length ? ` (with ${names.slice(0, 3).join(", ")})` : "";
}

function elsewhere(find) {
  const titles = [...finders.values()].filter((finder) => finder.block.isConnected && finder.found(find).length).map((finder) => finder.title);
  return titles.length ? ` It is in: ${titles.slice(0, 3).join("; ")}.` : "";
}

function setUpTable(block, id) {
  const table = block.querySelector("table");
  const rows = [...table.tBodies[0].rows];
  const headings = [...table.tHead.rows[0].cells];
  const keys = headings.map((cell, index) => `${index}:${cell.textContent}`);
  const members = (row) => row.dataset.members?.split("\n") ?? [];
  const texts = new Map(rows.map((row) => [row, [...[...row.cells].map((c) => c.textContent), ...members(row)].join("\n")]));
  const found = (find) => matching(rows, find, (row) => texts.get(row));
  const at = (block.id = `table ${id}`);
  const sort = () => state.get(`sort ${id}`);
  headings.forEach((cell, index) => {
    const figures = !cell.classList.contains("text");
    if (cell.textContent && rows.length > 1) cell.replaceChildren(sortButton(cell.textContent, keys[index], `sort ${id}`, sort, figures, at));
  });
  const filter = element("input", { type: "search", hidden: rows.length <= FIRST_ROWS, placeholder: "Filter", ariaLabel: `Filter ${id}` });
  filter.oninput = () => state.set({ [`find ${id}`]: filter.value, at }, id);
  const more = element("button", { className: "more", onclick: () => state.set({ [`all ${id}`]: "1", at }) });
  const status = element("p", { className: "quiet", role: "status" });
  const heading = block.querySelector("h3");
  block.prepend(element("div", { className: "top" }, heading, filter));
  table.parentElement.after(more);
  table.parentElement.before(status);
  finders.set(id, { block, title: heading.textContent, found });

  for (const row of byId("graph") ? rows.filter((row) => members(row).length) : []) {
    const onclick = () => showLayer(members(row));
    row.cells[0].replaceChildren(element("button", { className: "link", title: "Show in the graph", onclick }, row.cells[0].textContent));
  }

  function value(row, index) {
    const text = row.cells[index].textContent;
    if (headings[index].classList.contains("text")) return text || null;
    const figure = text.replaceAll(",", "").match(/-?\d*\.?\d+(e-?\d+)?/);
    return figure && Number(figure[0]);
  }

  let drawn;
  return () => {
    const [find, whole, named] = [state.get(`find ${id}`), state.get(`all ${id}`), state.get("row")];
    if (drawn === (drawn = JSON.stringify([sort(), find, whole, named, printing]))) return;
    if (filter.value !== find) filter.value = find;
    const column = keys.indexOf(sort().replace(/^-/, ""));
    const sorted = column < 0 ? rows : inOrder(rows, (row) => value(row, column), sort()[0] === "-");
    const kept = new Set(found(find));
    const first = kept.size > 1.5 * FIRST_ROWS ? FIRST_ROWS : Infinity;
    let [count, left] = [0, 0];
    for (const row of sorted) {
      const [wanted, chosen] = [kept.has(row), named !== "" && row.cells[0].textContent === named];
      row.hidden = !(wanted && (++count <= first || chosen || whole || printing));
      row.cells[0].dataset.with = find && wanted ? withMembers(row.cells[0].textContent, members(row), find) : "";
      left += wanted && row.hidden;
      row.classList.toggle("chosen", chosen);
      table.tBodies[0].append(row);
    }
    headings.forEach((cell, index) => (cell.ariaSort = ariaSort(sort(), keys[index])));
    status.hidden = !find.trim();
    status.textContent = status.hidden ? "" : kept.size ? `Only the ${kept.size} of ${rows.length} rows that match “${find}”.` : `No row matches “${find}”.${elsewhere(find)}`;
    more.hidden = !left;
    more.textContent = `Show ${left.toLocaleString("en")} more`;
  };
}

// A case's own tables go by their titles without its name, so that they keep their sort in another.
function setUpTables(inCase) {
  const taken = new Set();
  return all(".listing").filter((block) => inCase === Boolean(block.closest("[data-slot]"))).map((block) => {
    const title = block.querySelector("h3").textContent;
    let id = inCase ? `case ${title.replace(/ \(.*/, "")}` : title;
    while (taken.has(id)) id += "+";
    taken.add(id);
    return setUpTable(block, id);
  });
}
