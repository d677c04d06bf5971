// A table of a question's outcomes, with a column of probabilities for each model.

import { box, element, span } from "./dom.js";
import { percent } from "./format.js";

export const MOST_OUTCOMES = 9; // One for each digit key.
const YES_OR_NO = { true: "yes", false: "no" };

export const outcomeName = (outcome, type) => (type === "noul" ? YES_OR_NO[outcome] : outcome);

// A short list keeps its order, so that a key always means the same. A long one shows its likeliest.
export function outcomesToShow(outcomes, type) {
  if (type === "noul") return outcomes.toReversed();
  if (type === "score" || outcomes.length <= MOST_OUTCOMES) return outcomes;
  const likelihood = ({ ours, theirs }) => Math.max(ours ?? 0, theirs ?? 0);
  return outcomes.toSorted((a, b) => likelihood(b) - likelihood(a)).slice(0, MOST_OUTCOMES);
}

export function describeOutcome({ outcome, description }, type) {
  return [outcomeName(outcome, type), description && span("muted", ` ${description}`)];
}

// `columns` have a title, a colour, and the field of a row that they show. `firstCell` fills a row's first cell.
export function outcomesTable(rows, firstTitle, firstCell, columns) {
  const cell = (probability, colour) => {
    if (probability === null) return element("td", { className: "muted" }, "–");
    const bar = box(`bar ${colour}`);
    bar.style.width = `${100 * probability}%`;
    return element("td", {}, percent(probability), bar);
  };
  return element("table", { className: "outcomes" },
    element("thead", {}, element("tr", {}, [firstTitle, ...columns.map(({ title }) => title)].map((title) => element("th", {}, title)))),
    element("tbody", {}, rows.map((row, index) => element("tr", {},
      element("th", { scope: "row" }, firstCell(row, index)), columns.map(({ field, colour }) => cell(row[field], colour))))));
}
