// One recorded question: its state and images, both answers side by side, and a key for each outcome that may be the truth.

import { goTo } from "./address.js";
import { box, button, element, paragraph, select, span } from "./dom.js";
import { saveDraft, textOf } from "./draft.js";
import { moment, percent } from "./format.js";
import { MOST_OUTCOMES, describeOutcome, outcomeName, outcomesTable, outcomesToShow } from "./outcomes.js";
import { describeEdges, edgesAsText, edgesIn, picturesWithBoxes } from "./pictures.js";
import { get } from "./server.js";

const NONE_OF_THESE = { outcome: null, label: null, ours: null, theirs: null };
const SOURCES = { feedback: "a caller's feedback", sample: "the fair sample", picked: "a filtered view" };

// Returns the card, and what each key does.
export function labellingCard(item, request, storeTruth, move) {
  const { type, instructions } = request.question;
  const chooser = type === "box" ? boxChooser(item, request, storeTruth) : outcomeChooser(item, request, storeTruth);
  const tryIt = async () => {
    const images = item.has_images ? await get("images", { id: item.id, name: item.name }) : [];
    saveDraft({ state: request.state, fields: [], questions: [request.question], images });
    goTo({ page: "playground", question: null, view: null });
  };
  const card = element("article", { className: "card" },
    box("muted", `${moment(item.time)} · ${item.id}`),
    request.state && element("pre", { className: "state" }, request.state),
    type !== "box" && item.has_images && picturesWithBoxes(request.pictures),
    box("row spread",
      element("h3", {}, textOf(instructions) || item.name),
      request.why_not_accepted ? span("warn", `Not accepted: ${request.why_not_accepted}`) : span("good", "Accepted")),
    chooser.elements,
    item.label_source && paragraph("good", `Stored as true: ${describeTruth(item.truth, type)}, from ${SOURCES[item.label_source]}.`),
    box("row",
      button([element("kbd", {}, "k"), " Previous"], () => move(-1)),
      button([element("kbd", {}, "j"), " Next"], () => move(1)),
      button("Try in the playground", tryIt)));
  return { element: card, keys: new Map(chooser.rows.map((row) => [row.key, () => storeTruth(row)])) };
}

function describeTruth(truth, type) {
  if (truth === null) return "none of these";
  return type === "box" ? describeEdges(edgesIn(truth)) : outcomeName(truth, type);
}

// A chooser has the `elements` to show, and `rows`: each truth that has a key.
function outcomeChooser(item, request, storeTruth) {
  const { type } = request.question;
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
  const table = outcomesTable(rows, "Which is true?", truthButton, [
    { title: request.model ? `Ours: ${request.model}` : "Ours: no answer", field: "ours", colour: "good" },
    { title: item.theirs === null ? "Upstream: no answer" : `Upstream: ${request.upstream_model ?? ""}`, field: "theirs", colour: "other" },
  ]);
  return { elements: [table, others], rows };
}

function boxChooser(item, { boxes, pictures }, storeTruth) {
  const asTruth = (edges) => ({ label: edges, outcome: edgesAsText(edges) });
  const rows = [
    { answer: boxes.ours, key: "1", title: "Ours", colour: "good" },
    { answer: boxes.theirs, key: "2", title: "Upstream", colour: "other" },
  ].filter(({ answer }) => answer).map((row) => ({ ...row, ...asTruth(row.answer.box), edges: row.answer.box }));
  const marks = item.label_source ? [...rows, { edges: edgesIn(item.truth), title: "True", colour: "warn" }] : rows;
  const truthButton = (row) => {
    const confidence = typeof row.answer.confidence === "number" && span("muted", ` (confidence ${percent(row.answer.confidence)})`);
    return button([element("kbd", {}, row.key), " ", span(row.colour, row.title), " is right", confidence], () => storeTruth(row));
  };
  const elements = [
    picturesWithBoxes(pictures, marks, (edges) => storeTruth(asTruth(edges))),
    box("row actions", rows.map(truthButton), span("muted", "Drag across the image to draw the true box.")),
  ];
  return { elements, rows };
}
