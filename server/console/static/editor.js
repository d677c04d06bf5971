// The playground's form for one question. It edits the question in place.

import { box, button, element, fill, labelled, select } from "./dom.js";
import { jsonOf, textOf } from "./draft.js";

const TYPES = [["noul", "Yes or no"], ["choice", "Choice"], ["score", "Score"], ["box", "Box in an image"]];
const FIRST_OUTCOMES = { noul: ["false", "true"], choice: ["", ""], score: ["", ""], box: [] };
const outcome = (name) => ({ name, description: "null" });

export function newQuestion(name, type = "noul") {
  return { name, type, instructions: "null", outcomes: FIRST_OUTCOMES[type].map(outcome) };
}

// `onEdit` is called after each change that is not typing, which the form's own input event tells of.
export function questionEditor(question, onEdit, onRemove) {
  const card = element("fieldset", { className: "card" });
  const change = (edit) => {
    edit();
    draw(true);
    onEdit();
  };
  const setType = (type) => change(() => Object.assign(question, { type, outcomes: newQuestion("", type).outcomes }));

  function outcomeRow(each, index) {
    if (question.type === "noul") {
      return labelled(`What counts as ${each.name === "true" ? "yes" : "no"} (optional)`, contentField(each, "description"));
    }
    const isOption = question.type === "choice";
    return box("row",
      isOption && labelled("Option", nameField(each), "grow"),
      labelled(isOption ? "Description (optional)" : `Level ${index}`, contentField(each, "description"), "grow"),
      button("Remove", () => change(() => question.outcomes.splice(index, 1))));
  }

  function draw(isOpen) {
    const { type, outcomes } = question;
    const noun = type === "choice" ? "option" : "level";
    fill(card,
      box("row",
        labelled("Name", nameField(question), "grow"),
        labelled("Type", select("Type", TYPES, type, setType))),
      labelled(type === "box" ? "What to find" : "Instructions", contentField(question, "instructions")),
      type !== "box" && element("details", { open: isOpen },
        element("summary", {}, type === "noul" ? "What yes and no mean" : `${outcomes.length} ${noun}s`),
        outcomes.map(outcomeRow),
        type !== "noul" && button(`Add ${type === "choice" ? "an" : "a"} ${noun}`, () => change(() => outcomes.push(outcome(""))))),
      box("row", button("Remove this question", onRemove)));
  }

  draw(false);
  return card;
}

function nameField(owner) {
  return element("input", { value: owner.name, oninput: ({ target }) => (owner.name = target.value) });
}

function contentField(owner, field) {
  const oninput = ({ target }) => (owner[field] = target.value ? jsonOf(target.value) : "null");
  return element("textarea", { rows: 1, value: textOf(owner[field]), oninput });
}
