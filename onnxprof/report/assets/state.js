"use strict";
// What the reader has chosen lives in the URL, so that a link, a reload and Back all restore it.
// Names reach the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// A notebook's frame has no address of its own, so there the state is only held in memory.
const hasAddress = location.protocol !== "about:";
let unaddressed = "";

const state = {
  listeners: [],
  lastTyped: null,
  // An address without values, such as #kernels, names a section.
  values() {
    const text = hasAddress ? location.hash.slice(1) : unaddressed;
    return new URLSearchParams(text.includes("=") ? text : text && `at=${text}`);
  },
  get: (key) => state.values().get(key) ?? "",
  keys: () => [...state.values().keys()],
  write(changes, replaces) {
    const values = state.values();
    for (const [key, value] of Object.entries(changes)) {
      if (value === "") values.delete(key);
      else values.set(key, value);
    }
    if (hasAddress) history[replaces ? "replaceState" : "pushState"](null, "", `#${values}`);
    else unaddressed = String(values);
  },
  // Typing on in one box replaces the last entry, so that Back undoes a word and not a letter.
  set(changes, typedIn = null) {
    const tab = currentTab();
    keepPlace();
    state.write({ tab, by: "", ...changes }, typedIn !== null && typedIn === state.lastTyped);
    state.lastTyped = typedIn;
    state.changed();
  },
  changed: () => state.listeners.forEach((listener) => listener()),
};

const tabsOf = (part) => part?.closest("[data-tabs]")?.dataset.tabs.split(" ") ?? [];

function currentTab() {
  const tabs = all("nav a").map((link) => link.hash.slice(1));
  const wanted = [state.get("tab"), ...tabsOf(byId(state.get("at"))), ...tabs];
  return wanted.find((tab) => tabs.includes(tab)) ?? "graph";
}

const topEdge = () => parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop);

// The address names the block at the top of the screen, and the share of it that is scrolled by.
function keepPlace() {
  if (printing) return;
  const blocks = all("main section[id], .listing[id]").filter((block) => block.offsetHeight);
  const block = scrollY ? blocks.findLast((block) => block.getBoundingClientRect().top <= topEdge() + 1) ?? blocks[0] : null;
  const box = block?.getBoundingClientRect();
  if (box || state.keys().length) state.write({ tab: currentTab(), at: block?.id ?? "", by: box ? ((topEdge() - box.top) / box.height).toFixed(5) : "" }, true);
}

function goToPlace() {
  const box = byId(state.get("at"))?.getBoundingClientRect();
  if (!box) scrollTo(0, 0);
  else if (state.get("by")) scrollBy(0, box.top + state.get("by") * box.height - topEdge());
  else goTo(all(".chosen", byId(state.get("at"))).find((chosen) => chosen.offsetHeight) ?? byId(state.get("at")));
}

function goTo(target) {
  if (!target.matches("button")) target.tabIndex = -1;
  target.focus({ preventScroll: true });
  const { top, bottom } = target.getBoundingClientRect();
  // A tab's first section is shown with the title above it.
  if (target.id === currentTab()) scrollTo(0, 0);
  else if (!target.matches(".chosen")) target.scrollIntoView();
  else target.scrollIntoView({ block: top < topEdge() || bottom > 0.6 * innerHeight ? "center" : "nearest", inline: "nearest" });
}

// Changes the state, and shows the section `at`, in the present tab if that has it.
function show(at, changes = {}) {
  const tabs = tabsOf(byId(at));
  state.set({ ...changes, at, tab: tabs.includes(currentTab()) ? currentTab() : tabs[0] ?? "" });
  goToPlace();
}

// A sort is a column's key, with a minus in front if it descends.
function sortButton(label, key, stateKey, current, descendsFirst, at) {
  const button = element("button", {}, label);
  button.onclick = () => {
    const descends = current() === key || (current() !== `-${key}` && descendsFirst);
    state.set({ [stateKey]: descends ? `-${key}` : key, at });
  };
  return button;
}

const ariaSort = (sort, key) => (sort === key ? "ascending" : sort === `-${key}` ? "descending" : null);

// Unknown values go last, whichever way the column is sorted. Padding puts layer 9 before layer 10.
function inOrder(rows, value, descends) {
  const padded = (value) => (typeof value === "string" ? value.toLowerCase().replace(/\d+/g, (n) => n.padStart(12, "0")) : value);
  const compare = ([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : ((a > b) - (a < b)) * (descends ? -1 : 1));
  return rows.map((row) => [padded(value(row)), row]).sort(compare).map(([, row]) => row);
}

// The rows that hold the whole phrase, or else those that hold each of its words.
// A number only matches a whole number, so "batch 1" does not find batch 16. But the start of a
// commit's hash finds that commit, whatever it ends in.
function matching(rows, text, textOf) {
  function pattern(words) {
    const body = words.map((word) => word.replace(/[^\p{L}\p{N}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`)).join("[ =]+");
    const before = /^\d/.test(words[0]) ? "(?<!\\d[.,]?)" : "";
    const after = /^[\d.,]+$/.test(words.at(-1)) ? "(?![.,]?\\d)" : /\d$/.test(words.at(-1)) ? "(?!\\d)" : "";
    return new RegExp(`${before}${body}${after}|^(?=[\\da-f]{7,40}$)${body}`, "imu");
  }
  const words = text.split(/\s+/).filter(Boolean);
  const having = (patterns) => rows.filter((row) => patterns.every((pattern) => pattern.test(textOf(row))));
  if (!words.length) return rows;
  const whole = having([pattern(words)]);
  // A number belongs to the word beside it, so the two are never looked for apart.
  return whole.length || (words.length === 2 && words.some((word) => /^\d+$/.test(word))) ? whole : having(words.map((word) => pattern([word])));
}

let printing = false;
const isShown = (part) => Boolean(part) && (printing || tabsOf(part).includes(currentTab()));
