// Shows the view that the address names.

import { currentAddress, link } from "./address.js";
import { box, fill, showProblem } from "./dom.js";
import { showOverview } from "./overview.js";
import { showPlayground } from "./playground.js";
import { showRequests } from "./requests.js";
import { hideKeyForm, onNewKey } from "./server.js";

// Each fills the element that it is given. The signal fires when the operator leaves the view.
const VIEWS = new Map([["overview", showOverview], ["requests", showRequests], ["playground", showPlayground]]);

let leaving = new AbortController();

async function show() {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  const address = currentAddress();
  for (const tab of document.querySelectorAll("header a")) {
    const page = tab.textContent.toLowerCase();
    tab.href = link({ page, decider: address.decider });
    tab.ariaCurrent = page === address.page ? "page" : null;
  }
  hideKeyForm();
  showProblem(null);
  const view = box("");
  try {
    await (VIEWS.get(address.page) ?? showOverview)(view, address, signal);
  } catch (error) {
    if (!signal.aborted) showProblem(error);
  }
  if (!signal.aborted) fill(document.querySelector("main"), view);
}

addEventListener("hashchange", show);
addEventListener("unhandledrejection", (event) => showProblem(event.reason));
onNewKey(show);
show();
