// One recorded question: its state, both answers side by side, and a key for each outcome that may be the truth.

import { goTo } from "./address.js";
import { box, button, element, paragraph, select, span } from "./dom.js";
import { saveDraft, textOf } from "./draft.js";
import { moment } from "./format.js";
import { MOST_OUTCOMES, describeOutcome, outcomeName, outcomesTable, outcomesToShow } from "./outcomes.js";

const NONE_OF_THESE = { outcome: null, label: null, ours: null, theirs: null };
const SOURCES = { feedback: "a caller's feedback", sample: "the fair sample", picked: "a filtered view" };

// Returns the card, and what each key does.
export function labellingCard(item, request, storeTruth, move) {
  const { type, instructions } = request.question;
  const shown = outcomesToShow(request.outcomes, type);
  // A level's key is its own number. In a choice, 0 says that no option is right.
  const rows = shown.map((row, index) => ({ ...row, key: type === "score" ? row.outcome : String(index + 1) }));
  if (type === "choice") rows.push({ ...NONE_OF_THESE, key: "0" });

  const truthButton = (row) => {
    const text = row.outcome === null ? "none of these" : describeOutcome(row, type);
    const made = button([element("kbd", {}, row.key), " ", text], () => storeTruth(row));
    made.ariaPressed = String(Boolean(item.label_source) && item.truth === row.outcome);
    return made;
  };
  const others = type === "choice" && request.outcomes.length > MOST_OUTCOMES &&
    select("Another option", [["", "Another option…"], ...request.outcomes.map(({ outcome }, index) => [String(index), outcome])], "",
      (index) => storeTruth(request.outcomes[index]));
  const tryIt = () => {
    saveDraft({ state: request.state, fields: [], questions: [request.question] });
    goTo({ page: "playground", question: null, view: null });
  };
  const card = element("article", { className: "card" },
    box("muted", `${moment(item.time)} · ${item.id}`),
    element("pre", { className: "state" }, request.state),
    box("row spread",
      element("h3", {}, textOf(instructions) || item.name),
      request.why_not_accepted ? span("warn", `Not accepted: ${request.why_not_accepted}`) : span("good", "Accepted")),
    outcomesTable(rows, "Which is true?", truthButton, [
      { title: request.model ? `Ours: ${request.model}` : "Ours: no answer", field: "ours", colour: "good" },
      { title: item.theirs === null ? "Upstream: no answer" : `Upstream: ${request.upstream_model ?? ""}`, field: "theirs", colour: "other" },
    ]),
    others,
    item.label_source &&
      paragraph("good", `Stored as true: ${item.truth === null ? "none of these" : outcomeName(item.truth, type)}, from ${SOURCES[item.label_source]}.`),
    box("row",
      button([element("kbd", {}, "k"), " Previous"], () => move(-1)),
      button([element("kbd", {}, "j"), " Next"], () => move(1)),
      button("Try in the playground", tryIt)));
  return { element: card, keys: new Map(rows.map((row) => [row.key, () => storeTruth(row)])) };
}
