// Sorting and filtering for the tables that are written into the page.
const FIRST_ROWS = 25;

function liven(block, id) {
  const table = block.querySelector("table");
  const rows = [...table.tBodies[0].rows];
  const headings = [...table.tHead.rows[0].cells];
  const keys = headings.map((cell, index) => `${index}:${cell.textContent}`);
  const texts = new Map(rows.map((row) => [row, [...row.cells].map((c) => c.textContent).join("\n").toLowerCase()]));
  const sort = () => state.get(`sort ${id}`);
  headings.forEach((cell, index) => {
    const figures = !cell.classList.contains("text");
    if (cell.textContent && rows.length > 1) cell.replaceChildren(sortButton(cell.textContent, keys[index], `sort ${id}`, sort, figures));
  });
  const filter = element("input", { type: "search", hidden: rows.length < 2, placeholder: "Filter", ariaLabel: `Filter ${id}` });
  filter.oninput = () => state.set({ [`find ${id}`]: filter.value }, id);
  const more = element("button", { className: "more", onclick: () => state.set({ [`all ${id}`]: "1" }) });
  const heading = block.querySelector("h3");
  block.prepend(element("div", { className: "top" }, heading, filter));
  table.parentElement.after(more);

  function value(row, index) {
    const text = row.cells[index].textContent;
    if (headings[index].classList.contains("text")) return text || null;
    const figure = text.replaceAll(",", "").match(/-?\d*\.?\d+(e-?\d+)?/);
    return figure && Number(figure[0]);
  }

  let drawn;
  return () => {
    const [find, all, named] = [state.get(`find ${id}`), state.get(`all ${id}`), state.get("row")];
    if (drawn === (drawn = JSON.stringify([sort(), find, all, named, printing]))) return;
    if (filter.value !== find) filter.value = find;
    const column = keys.indexOf(sort().replace(/^-/, ""));
    const sorted = column < 0 ? rows : inOrder(rows, (row) => value(row, column), sort()[0] === "-");
    const matches = matcher(find);
    let [count, left] = [0, 0];
    for (const row of sorted) {
      const [wanted, chosen] = [matches(texts.get(row)), named !== "" && row.cells[0].textContent === named];
      row.hidden = !chosen && !(wanted && (++count <= FIRST_ROWS || all || printing));
      left += wanted && row.hidden;
      row.classList.toggle("chosen", chosen);
      table.tBodies[0].append(row);
    }
    headings.forEach((cell, index) => (cell.ariaSort = ariaSort(sort(), keys[index])));
    more.hidden = !left;
    more.textContent = `Show ${left.toLocaleString("en")} more`;
  };
}

// A case's own tables go by their titles without its name, so that they keep their sort in another.
function livenTables(root, inCase) {
  const taken = new Set();
  return [...root.querySelectorAll(".listing")].filter((block) => inCase || !block.closest("#case-view")).map((block) => {
    const title = block.querySelector("h3").textContent;
    let id = inCase ? `case ${title.replace(/ \(.*/, "")}` : title;
    while (taken.has(id)) id += "+";
    taken.add(id);
    return liven(block, id);
  });
}
