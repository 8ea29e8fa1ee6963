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
  get: (key) => new URLSearchParams(location.hash.slice(1)).get(key) ?? "",
  // Typing on in one box replaces the last entry, so that Back undoes a word and not a letter.
  set(changes, typedIn = null) {
    const values = new URLSearchParams(location.hash.includes("=") ? location.hash.slice(1) : "");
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

// A sort is a column's key, with a minus in front if it descends.
function sortButton(label, key, stateKey, current, descendsFirst) {
  const button = element("button", {}, label);
  button.onclick = () => {
    const descends = current() === key || (current() !== `-${key}` && descendsFirst);
    state.set({ [stateKey]: descends ? `-${key}` : key });
  };
  return button;
}

const ariaSort = (sort, key) => (sort === key ? "ascending" : sort === `-${key}` ? "descending" : null);

// Unknown values go last, whichever way the column is sorted. Padding puts layer 9 before layer 10.
function inOrder(rows, value, descends) {
  const padded = (each) => (typeof each === "string" ? each.toLowerCase().replace(/\d+/g, (n) => n.padStart(12, "0")) : each);
  const compare = ([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : ((a > b) - (a < b)) * (descends ? -1 : 1));
  return rows.map((row) => [padded(value(row)), row]).sort(compare).map(([, row]) => row);
}

function matcher(text) {
  const words = text.toLowerCase().split(/\s+/);
  return (haystack) => words.every((word) => haystack.includes(word));
}

let printing = false;
