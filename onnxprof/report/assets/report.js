// Keeps the page in step with the state.
function setUpTabs() {
  const links = all("nav a");
  state.listeners.push(() => {
    for (const part of all("[data-tabs]")) part.classList.toggle("elsewhere", !isShown(part));
    for (const link of links) link.ariaCurrent = link.hash === `#${currentTab()}` ? "page" : null;
  });
  for (const link of links) {
    link.onclick = (event) => {
      event.preventDefault();
      state.set({ tab: link.hash.slice(1), at: "" });
      // The selection is shared, so it is what the reader looks for in the next tab.
      const chosen = all(".chosen").find((part) => part.offsetHeight);
      if (chosen && state.get("open")) goTo(chosen);
      else scrollTo(0, 0);
    };
  }
  state.changed();
}

function addCopyButtons() {
  for (const code of all("pre, code.command")) {
    const button = element("button", { className: "copy" }, "Copy");
    button.onclick = async () => {
      getSelection().selectAllChildren(code);
      const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
      button.textContent = copied ? "Copied" : "Selected";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    };
    const wrapper = element("div", { className: "copyable" });
    code.replaceWith(wrapper);
    wrapper.append(code, button);
  }
}

(async () => {
  setUpTabs();
  state.listeners.push(...setUpTables(false));
  await setUpCases();
  // The browser would restore the place before the tables have their rows.
  if (hasAddress) history.scrollRestoration = "manual";
  function restore() {
    state.lastTyped = null;
    state.changed();
    goToPlace();
  }
  addEventListener("popstate", restore);
  let resting;
  addEventListener("scroll", () => {
    clearTimeout(resting);
    resting = setTimeout(keepPlace, 150);
  });
  addEventListener("beforeunload", keepPlace);
  setUpMarks();
  addCopyButtons();
  for (const finding of byId("graph") ? all(".findings [data-members]") : []) {
    const onclick = () => showLayer([finding.dataset.members], finding.dataset.case);
    finding.insertBefore(element("button", { className: "link", onclick }, "Show in the graph"), finding.querySelector("div"));
  }

  let closed = [];
  for (const [name, starts] of [["beforeprint", true], ["afterprint", false]]) {
    addEventListener(name, () => {
      if (starts) closed = all("details:not([open])");
      for (const details of closed) details.open = starts;
      printing = starts;
      state.changed();
    });
  }

  restore();
  document.body.classList.add("ready");
})();
