// One question's card: its status, its promise, what is missing, and the figures behind those.

import { link } from "./address.js";
import { box, button, element, paragraph, span } from "./dom.js";
import { count, moment, shareOf } from "./format.js";
import { post } from "./server.js";

const STATUSES = {
  ready: ["good", "Ready to hand over"],
  handed_over: ["good", "Answered here"],
  watched: ["good", "No sign of drift"],
  drifting: ["warn", "Drifting"],
  not_ready: ["warn", "Not ready"],
  unconfirmed: ["warn", "Answered here, unconfirmed"],
  suspended: ["bad", "Sent back upstream"],
  unknown: ["muted", "Not known"],
};
const MOST_REASONS = 3;

export function questionCard(question, overview, refresh) {
  const [colour, status] = STATUSES[statusOf(question, overview)];
  const isSuspended = question.status === "suspended";
  const missing = overview.recording || isSuspended ? question.missing : [];
  const restore = async () => {
    if (!confirm(`Accept this decider's answers to “${question.name}” again? The test of its promise starts afresh.`)) return;
    await post("restore", JSON.stringify({ decider: overview.decider, question: question.name }));
    await refresh();
  };
  const requests = (view, text) =>
    element("a", { href: link({ page: "requests", decider: overview.decider, question: question.name, view }) }, text);
  return element("article", { className: "card", ariaLabel: question.name },
    box("row spread", element("h3", {}, question.name), span(`badge ${colour}`, status)),
    question.promises.map((promise) => paragraph("muted", `Promise: ${promise}`)),
    missing.length > 0 && paragraph("",
      element("strong", { className: colour }, isSuspended ? `Since ${moment(question.suspended_at)}. ` : "Missing: "),
      missing.join(" ")),
    question.drift.length > 0 && paragraph("", element("strong", { className: "warn" }, "Drift: "), question.drift.join(" ")),
    factsTable(question, overview),
    box("row actions",
      overview.recording && [requests("sample", "Label a fair sample"), requests("disagreed", "Disagreed")],
      isSuspended && button("Restore", restore)));
}

// The server says whether a question is fit to answer here. Whether it is answered here depends on the mode.
function statusOf(question, { mode, recording, deciders, decider }) {
  if (!recording && question.status === "not_ready" && question.promises.length > 0) {
    return question.drift.length > 0 ? "drifting" : "watched";
  }
  if (mode === "shadow" || !deciders.find(({ key }) => key === decider).is_served) return question.status;
  if (question.status === "not_ready" && question.accepted.count > 0) return "unconfirmed";
  return question.status === "ready" ? "handed_over" : question.status;
}

function factsTable(question, { recording }) {
  const { recent } = question;
  const ofAllTime = [
    [question.status === "suspended" ? "Accepted, or held back since then" : "Accepted", shareOf(question.accepted)],
    ...question.not_accepted.slice(0, MOST_REASONS).map((reason) => [`Not accepted: ${reason.why}`, count(reason.count)]),
    ["Upstream disagreed, when accepted", shareOf(question.disagreed_when_accepted)],
    ["Upstream disagreed, when not accepted", shareOf(question.disagreed_otherwise)],
    ["Wrong by true outcomes, when accepted", shareOf(question.wrong_when_accepted)],
    ["Labels: fair, and picked", `${count(question.fair_labels)} and ${count(question.picked_labels)}`],
  ];
  const lately = recent && [
    ["Lately: accepted", shareOf(recent.accepted)],
    ["Lately: unfamiliar states", shareOf(recent.unfamiliar)],
    ["Lately: upstream disagreed, when accepted", shareOf(recent.disagreed)],
  ];
  const rows = [...(recording ? ofAllTime : []), ...(lately ?? [])];
  return element("table", { className: "facts" }, element("tbody", {},
    rows.map(([name, value]) => element("tr", {}, element("th", { scope: "row" }, name), element("td", {}, value)))));
}
