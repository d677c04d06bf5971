// The first view: what the decider saves, what holds it back, and whether each question is ready.

import { deciderPicker, noRecordingNote } from "./deciders.js";
import { box, element, fill, labelled, paragraph, showProblem } from "./dom.js";
import { count, moment, money, percent } from "./format.js";
import { historySection } from "./history.js";
import { questionCard } from "./readiness.js";
import { get } from "./server.js";

const REFRESH_MS = 5000;
const MODES = {
  shadow: "Shadow mode: the upstream answers every request, and this decider is only compared with it.",
  fallback: "Fallback mode: this decider answers what it accepts, and the rest goes to the upstream.",
  local: "There is no upstream, so this decider answers every request.",
};
const WHY_LOST = {
  file_full: "the file reached the size that --record-gib allows",
  queue_full: "they came faster than the disk took them",
  unreadable: "this server could not read them",
  write_failed: "writing to the file failed",
};

export async function showOverview(view, address, signal) {
  let shown;
  async function refresh() {
    const overview = await get("overview", { decider: address.decider });
    if (JSON.stringify(overview) === shown) return;
    const history = overview.savings?.requests ? await historySection(overview, address) : null;
    shown = JSON.stringify(overview);
    fill(view,
      heading(overview),
      notes(overview).map((note) => box("card note", note)),
      overview.recording ? savingsTiles(overview) : noRecordingNote(),
      blockerNote(overview),
      overview.questions.length > 0 && element("h2", {}, "Questions"),
      box("grid", overview.questions.map((question) => questionCard(question, overview, refresh))),
      history);
  }

  // Drawing again would close a list that is open, or take the cursor from a field.
  const isInUse = () => view.contains(document.activeElement) && document.activeElement.matches("input, select");
  const timer = setInterval(() => {
    if (shown && !document.hidden && !isInUse()) refresh().then(() => showProblem(null), showProblem);
  }, REFRESH_MS);
  signal.addEventListener("abort", () => clearInterval(timer));
  await refresh();
}

function heading(overview) {
  const decider = overview.deciders.find(({ key }) => key === overview.decider);
  const since = decider.first_time && ` Recorded since ${moment(decider.first_time)}.`;
  return box("row spread",
    box("grow",
      element("h3", {}, decider.description),
      paragraph("muted", decider.is_served ? MODES[overview.mode] : "It is no longer served.", since)),
    deciderPicker(overview));
}

function notes({ recording, savings, mode, audit_share, questions, deciders, decider }) {
  const isServed = deciders.find(({ key }) => key === decider).is_served;
  const ready = questions.filter(({ status }) => status === "ready").length;
  const suspended = questions.filter(({ status }) => status === "suspended").map(({ name }) => `“${name}”`);
  return [
    isServed && mode === "fallback" && suspended.length > 0 &&
      `Audits found a broken promise. Every request that asks ${suspended.join(" or ")} now goes to the upstream.`,
    recording?.uncounted > 1000 && `At least ${count(recording.uncounted)} recorded requests are still being counted.`,
    ...Object.entries(recording?.lost ?? {}).map(([reason, lost]) =>
      `${count(lost)} requests are not in these figures, since ${WHY_LOST[reason] ?? reason}.`),
    savings?.requests === 0 && "No request to this decider has been recorded yet.",
    mode === "fallback" && audit_share === 0 && "With --audit 0 nothing is checked, so a broken promise would go unseen.",
    isServed && mode === "shadow" && ready > 0 &&
      `Ready to hand over: ${ready} of ${questions.length} questions. To answer here whatever is accepted, of any ` +
      "question that has not been sent back, restart with --upstream-mode fallback.",
  ].filter(Boolean);
}

function savingsTiles({ savings, mode }) {
  // Until something has been saved, the tiles say what handing over would have saved.
  const isForecast = mode === "shadow" && savings.calls_saved === 0;
  const calls = isForecast ? savings.calls_savable : savings.calls_saved;
  const tokens = isForecast ? savings.tokens_savable : savings.tokens_saved;
  const saved = isForecast ? "it would save" : "saved";
  const dollars = box("figure");
  const price = element("input", {
    type: "number", min: 0, step: "any", className: "price", value: localStorage.getItem("price") ?? "", oninput: showMoney,
  });
  function showMoney() {
    localStorage.setItem("price", price.value);
    dollars.textContent = price.valueAsNumber >= 0 ? money((price.valueAsNumber * tokens) / 1e6) : "–";
  }
  showMoney();
  const tile = (title, figure, ...below) => box("card", box("muted", title), figure, ...below);
  return box("grid tiles",
    tile("Requests", box("figure", count(savings.requests)),
      savings.requests > 0 && box("muted", `${percent(savings.calls_savable / savings.requests)} had every question accepted`)),
    tile(`Upstream calls ${saved}`, box("figure", count(calls)),
      savings.requests > 0 && box("muted", `${percent(calls / savings.requests)} of the requests`)),
    tile(`Input tokens ${saved}`, box("figure", count(tokens)),
      box("muted", savings.tokens_are_metered ? "estimated from the upstream's usage" : "estimated at 4 characters a token")),
    tile(`Money ${saved}`, dollars, labelled("Your price, $ a million tokens", price)));
}

function blockerNote({ blocker, savings, mode }) {
  if (!blocker || mode === "local") return null;
  const share = (requests) => `${count(requests)} (${percent(requests / savings.requests)})`;
  return box("card note",
    element("h3", {}, `“${blocker.question}” holds back the most`),
    paragraph("",
      `One question that is not accepted takes its request upstream. This one was not accepted in ${share(blocker.requests)} `,
      `of the requests, and in ${share(blocker.alone)} it was the only one.`));
}
