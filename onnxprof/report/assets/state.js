"use strict";
// What the reader has chosen lives in the URL, so that a link, a reload and Back all restore it.
// Names reach the page as text nodes, never as markup.
const byId = (id) => document.getElementById(id);

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const state = {
  listeners: [],
  lastTyped: null,
  // An address without values, such as #kernels, names a section.
  values: () => new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : location.hash && `at=${location.hash.slice(1)}`),
  get: (key) => state.values().get(key) ?? "",
  keys: () => [...state.values().keys()],
  // Typing on in one box replaces the last entry, so that Back undoes a word and not a letter.
  set(changes, typedIn = null) {
    const values = state.values();
    keepScroll();
    for (const [key, value] of Object.entries(changes)) {
      if (value === "") values.delete(key);
      else values.set(key, value);
    }
    const goesOn = typedIn !== null && typedIn === state.lastTyped;
    history[goesOn ? "replaceState" : "pushState"](null, "", `#${values}`);
    state.lastTyped = typedIn;
    state.changed();
  },
  changed: () => state.listeners.forEach((listener) => listener()),
};

// The history's entry holds the exact place, for a reload and Back. The address holds it for a link.
const keepScroll = () => history.replaceState({ scrollY }, "");

function placeInAddress() {
  const at = byId(state.get("at"));
  const chosen = (at ?? document).querySelector(at?.id === "kernels" || !state.get("row") ? "#kernel-table .chosen" : ".listing .chosen:not([hidden])");
  return chosen ?? at;
}

function goTo(target) {
  target.tabIndex = -1;
  target.focus({ preventScroll: true });
  target.scrollIntoView({ block: target.matches("tr") ? "center" : "start" });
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
// A number only matches a whole number, so "batch 1" does not find batch 16.
function matching(rows, text, textOf) {
  function pattern(words) {
    const body = words.map((word) => word.replace(/[^\p{L}\p{N}]/gu, (c) => `\\u{${c.codePointAt(0).toString(16)}}`)).join("[ =]+");
    const before = /^\d/.test(words[0]) ? "(?<!\\d[.,]?)" : "";
    const after = /^[\d.,]+$/.test(words.at(-1)) ? "(?![.,]?\\d)" : /\d$/.test(words.at(-1)) ? "(?!\\d)" : "";
    return new RegExp(before + body + after, "iu");
  }
  const words = text.split(/\s+/).filter(Boolean);
  const having = (patterns) => rows.filter((row) => patterns.every((pattern) => pattern.test(textOf(row))));
  if (!words.length) return rows;
  const whole = having([pattern(words)]);
  // A number belongs to the word beside it, so the two are never looked for apart.
  return whole.length || (words.length === 2 && words.some((word) => /^\d+$/.test(word))) ? whole : having(words.map((word) => pattern([word])));
}

let printing = false;
