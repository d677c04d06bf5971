// Trying a request on the local decider.

import { acceptPastedAndDropped, attachments } from "./attachments.js";
import { box, button, element, fill, labelled, paragraph, span } from "./dom.js";
import { requestBody, saveDraft, savedDraft } from "./draft.js";
import { newQuestion, questionEditor } from "./editor.js";
import { percent } from "./format.js";
import { describeOutcome, outcomesTable, outcomesToShow } from "./outcomes.js";
import { describeEdges, picturesWithBoxes } from "./pictures.js";
import { get, post } from "./server.js";

export async function showPlayground(view, _address, signal) {
  const start = await get("playground");
  const freshDraft = () => structuredClone({ ...start, images: [], fields: start.fields.map((name) => [name, ""]) });
  let draft = savedDraft() ?? freshDraft();

  const form = element("form", { oninput: onEdit, onsubmit: decide });
  const decideButton = element("button", { className: "primary" }, "Decide");
  const answers = element("div", { ariaLive: "polite" }, paragraph("muted", "Press Decide to see them."));
  const curl = element("pre", { id: "curl" });

  function onEdit() {
    saveDraft(draft);
    showCurl();
  }

  function change(edit) {
    edit();
    drawForm();
    onEdit();
  }

  function addImages(added) {
    change(() => draft.images.push(...added));
  }

  function drawForm() {
    const { questions, images } = draft;
    fill(form,
      stateFields(draft),
      attachments(images, start.reads_images, addImages, (index) => change(() => images.splice(index, 1))),
      box("row", decideButton, span("muted", "Only this decider sees a try. It never goes upstream or into the recording.")),
      element("h2", {}, "Questions"),
      questions.length === 0 && paragraph("muted", "Add one, or open a recorded request here from Requests."),
      questions.map((question, index) => questionEditor(question, onEdit, () => change(() => questions.splice(index, 1)))),
      box("row",
        button("Add a question", () => change(() => questions.push(newQuestion(`question ${questions.length + 1}`)))),
        button("Start again", () => change(() => (draft = freshDraft())))));
  }

  function showCurl() {
    const key = start.needs_key ? ' -H "Authorization: Bearer $TURNOUT_API_KEY"' : "";
    try {
      const quoted = requestBody(draft, () => "THE IMAGE IN BASE64").replaceAll("'", "'\\''");
      curl.textContent = `curl ${new URL("v1/systemone", location.href)}${key} --json '${quoted}'`;
    } catch (error) {
      curl.textContent = `# ${error.message}`;
    }
  }

  async function decide(event) {
    event.preventDefault();
    Object.assign(decideButton, { disabled: true, textContent: "Deciding…" });
    fill(answers);
    try {
      const started = performance.now();
      const reply = await post("try", requestBody(draft));
      const source = `From ${reply.model}, on this server, in ${Math.round(performance.now() - started)} ms.`;
      fill(answers, paragraph("muted", source), reply.answers.map(answerCard));
    } catch (error) {
      fill(answers, element("p", { className: "problem", role: "alert" }, error.message));
    }
    Object.assign(decideButton, { disabled: false, textContent: "Decide" });
    if (answers.getBoundingClientRect().top > innerHeight) answers.scrollIntoView(); // On a phone they are far below.
  }

  acceptPastedAndDropped(addImages, signal);
  drawForm();
  showCurl();
  fill(view, box("grid", form, element("section", {},
    element("h3", {}, "Answers"), answers,
    element("details", {}, element("summary", {}, "The same with curl, as a real request"), curl))));
}

function stateFields(draft) {
  const field = (name, value, rows, store) =>
    labelled(name, element("textarea", { value, rows, oninput: ({ target }) => store(target.value) }));
  if (draft.fields.length > 0) return draft.fields.map((pair) => field(pair[0], pair[1], 2, (text) => (pair[1] = text)));
  return field("State: a text, or a JSON object or array", draft.state, 4, (text) => (draft.state = text));
}

function answerCard({ name, answer, outcomes, pictures, why_not_accepted }) {
  return element("article", { className: "card", ariaLabel: name },
    box("row spread",
      element("h3", {}, name),
      why_not_accepted ? span("warn", `Not accepted: ${why_not_accepted}`) : span("good", "Accepted")),
    answer.type === "box" ? drawnBox(answer, pictures) : listedOutcomes(answer, outcomes));
}

function drawnBox({ box: edges, confidence }, pictures) {
  return [
    picturesWithBoxes(pictures, [{ edges, colour: "good" }]),
    box("muted", `Confidence ${percent(confidence)}; ${describeEdges(edges)}.`),
  ];
}

function listedOutcomes(answer, outcomes) {
  let shown = outcomesToShow(outcomes, answer.type);
  if (answer.type === "choice") shown = shown.toSorted((a, b) => b.ours - a.ours);
  const notes = [
    answer.score !== undefined && `Score ${answer.score.toFixed(2)}.`,
    answer.x_none !== undefined && `None of these: ${percent(answer.x_none)}.`,
    shown.length < outcomes.length && `${outcomes.length - shown.length} less likely options are not shown.`,
  ];
  return [
    outcomesTable(shown, "Outcome", (row) => describeOutcome(row, answer.type), [{ title: "Probability", field: "ours", colour: "good" }]),
    box("muted", notes.filter(Boolean).join(" ")),
  ];
}
