// Keeps the page in step with the state.
(async () => {
  const kernelKey = byId("data") && (await livenCases());
  state.listeners.push(...livenTables(document, false));
  // The browser would restore the place before the tables have their rows.
  history.scrollRestoration = "manual";
  function restore() {
    state.lastTyped = null;
    state.changed();
    const place = placeInAddress();
    if (history.state) scrollTo(0, history.state.scrollY);
    else if (place) goTo(place);
  }
  addEventListener("popstate", restore);
  let resting;
  addEventListener("scroll", () => {
    clearTimeout(resting);
    resting = setTimeout(keepScroll, 150);
  });
  addEventListener("beforeunload", keepScroll);
  livenMarks(kernelKey);

  // A link to a section must not replace the state in the URL.
  for (const link of document.querySelectorAll("nav a")) {
    link.onclick = (event) => {
      event.preventDefault();
      state.set({ at: link.hash.slice(1) });
      goTo(byId(link.hash.slice(1)));
    };
  }

  for (const code of document.querySelectorAll("pre, code.command")) {
    const button = element("button", { className: "copy" }, "Copy");
    button.onclick = async () => {
      getSelection().selectAllChildren(code);
      const copied = await navigator.clipboard?.writeText(code.textContent).then(() => true, () => false);
      button.textContent = copied ? "Copied" : "Selected";
      setTimeout(() => (button.textContent = "Copy"), 1500);
    };
    code.after(button);
  }

  let closed = [];
  for (const [name, starts] of [["beforeprint", true], ["afterprint", false]]) {
    addEventListener(name, () => {
      if (starts) closed = [...document.querySelectorAll("details:not([open])")];
      for (const details of closed) details.open = starts;
      printing = starts;
      state.changed();
    });
  }

  restore();
})();
