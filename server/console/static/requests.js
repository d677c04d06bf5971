// Browsing one question's recorded requests, and moving through them with the keyboard.

import { goTo, link } from "./address.js";
import { deciderPicker, noRecordingNote } from "./deciders.js";
import { box, button, element, fill, labelled, paragraph, select, span } from "./dom.js";
import { labellingCard } from "./labelling.js";
import { get, post } from "./server.js";

const PICKED = "Labels that you give here are trained on, but set no threshold, since these are no fair sample.";
const VIEWS = new Map([
  ["sample", ["Fair sample", "Drawn at random. Label them in order and skip none: they then count as true outcomes, and set thresholds."]],
  ["disagreed", ["Disagreed", `The decider and the upstream gave different answers. ${PICKED}`]],
  ["deferred", ["Deferred", `The decider did not accept its own answer. ${PICKED}`]],
  ["after_error", ["After an error", `The state says after_error. ${PICKED}`]],
  ["labelled", ["Labelled", "These have a true outcome, which you can correct. A fair label stays a fair one."]],
  ["all", ["All", `The newest come first. ${PICKED}`]],
]);

export async function showRequests(view, address, signal) {
  const overview = await get("overview", { decider: address.decider });
  if (!overview.recording) return fill(view, noRecordingNote());
  const names = overview.questions.map(({ name }) => name);
  const query = {
    decider: overview.decider,
    question: names.includes(address.question) ? address.question : (names[0] ?? ""),
    view: VIEWS.has(address.view) ? address.view : "sample",
  };
  const browser = new RequestBrowser(query);
  await browser.open(0);
  addEventListener("keydown", (event) => browser.press(event), { signal });
  const chooser = select("Question", names.map((name) => [name, name]), query.question, (question) => goTo({ question }));
  const tabs = [...VIEWS].map(([name, [title]]) =>
    element("a", { href: link({ ...address, view: name }), ariaCurrent: name === query.view ? "page" : null }, title));
  fill(view,
    box("row", deciderPicker(overview), names.length > 0 && labelled("Question", chooser)),
    element("nav", { ariaLabel: "Filters" }, tabs),
    paragraph("muted", VIEWS.get(query.view)[1]),
    browser.items.length > 0 ? box("browser", browser.list, browser.detail) : box("card", "No recorded request is of this kind."));
}

class RequestBrowser {
  items = [];
  list = box("card list");
  detail = box("");
  #query;
  #before; // Where the next page starts. Null once there is none.
  #index = 0;
  #card = null;
  #isBusy = false; // A key must never label a request that is not on the screen yet.

  constructor(query) {
    this.#query = query;
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select, textarea")) return;
    if (event.key === "j") this.open(this.#index + 1);
    else if (event.key === "k") this.open(this.#index - 1);
    else if (!event.repeat) this.#card?.keys.get(event.key)?.();
  }

  open(index) {
    return this.#oneAtATime(() => this.#show(index));
  }

  #label(item, { label, outcome }) {
    return this.#oneAtATime(async () => {
      await post("label", JSON.stringify({ request_id: item.id, labels: { [item.name]: label }, view: this.#query.view }));
      item.truth = outcome;
      item.label_source = this.#query.view === "sample" ? "sample" : (item.label_source ?? "picked");
      await this.#show(this.#index + 1);
    });
  }

  async #oneAtATime(work) {
    if (this.#isBusy) return;
    this.#isBusy = true;
    try {
      await work();
    } finally {
      this.#isBusy = false;
    }
  }

  async #show(wanted) {
    if (wanted >= this.items.length && this.#before !== null) {
      const page = await get("requests", { ...this.#query, before: this.#before });
      this.items.push(...page.items);
      this.#before = page.next;
    }
    const index = Math.max(0, Math.min(wanted, this.items.length - 1));
    const item = this.items[index];
    if (!item) return;
    const request = await get("request", { id: item.id, name: item.name });
    this.#index = index;
    this.#card = labellingCard(item, request, (choice) => this.#label(item, choice), (step) => this.open(index + step));
    fill(this.detail, this.#card.element, wanted > index && paragraph("good", "That was the last one."));
    this.#drawList();
  }

  #drawList() {
    const rows = this.items.map((item, index) => {
      const truth = item.label_source && span("good", `✓ ${item.type === "box" ? "a box" : (item.truth ?? "none of these")} · `);
      const preview = [item.has_images && span("badge muted", "image"), " ", item.preview || (!item.has_images && "(empty)")];
      const row = button([span("", preview), span("muted", truth, bothAnswers(item))], () => this.open(index));
      row.ariaCurrent = index === this.#index ? "true" : null;
      return row;
    });
    fill(this.list, rows, this.#before !== null && button("More", () => this.open(this.items.length)));
    this.list.scrollTop = rows[this.#index].offsetTop - this.list.clientHeight / 2;
  }
}

function bothAnswers({ type, ours, theirs, agree }) {
  if (type === "box" && ours && theirs) return agree ? "the two boxes agree" : "the two boxes differ";
  const shown = (outcome) => (outcome !== null && type === "box" ? "a box" : (outcome ?? "–"));
  return `ours: ${shown(ours)} · upstream: ${shown(theirs)}`;
}
