// The request that is being written in the playground. It lasts as long as the tab.
//
// A draft has a `state`, or else `fields` as pairs of a name and a text, and a list of `questions`. Instructions and
// descriptions are kept as JSON text and sent as they are, since parsing would round large numbers and reorder keys.
// Its `images` are too large for the tab's storage, so they last only until the page is loaded again.

let savedImages = [];

export function saveDraft({ images = [], ...rest }) {
  savedImages = images;
  sessionStorage.setItem("draft", JSON.stringify(rest));
}

export function savedDraft() {
  const saved = JSON.parse(sessionStorage.getItem("draft"));
  return saved && { ...saved, images: savedImages };
}

export function textOf(json) {
  const value = JSON.parse(json);
  return value instanceof Object ? json : (value ?? "");
}

// A JSON object or array stays one. Anything else is text.
export function jsonOf(text) {
  try {
    if (JSON.parse(text) instanceof Object) return text.replace(/\n\s*/g, " ");
  } catch {}
  return JSON.stringify(text);
}

// It throws if a name is missing or repeated, since JSON would lose one of the two unremarked. `urlOf` writes an image.
export function requestBody({ state, fields, questions, images }, urlOf = ({ url }) => url) {
  const stateJson = fields.length > 0 ? object("field", fields.map(([name, text]) => [name, JSON.stringify(text)])) : jsonOf(state);
  const asked = object("question", questions.map((question) => [question.name, questionJson(question)]));
  const listed = images.filter(({ reference }) => reference === null).map((image) => JSON.stringify(urlOf(image)));
  const assets = images.filter(({ reference }) => reference !== null).map((image) => [image.reference, JSON.stringify(urlOf(image))]);
  const imageFields = [
    listed.length > 0 ? `, "images": [${listed.join(", ")}]` : "",
    assets.length > 0 ? `, "assets": ${object("image", assets)}` : "",
  ];
  return `{"model": "jev-latest", "state": ${stateJson}, "questions": ${asked}${imageFields.join("")}}`;
}

function questionJson({ type, instructions, outcomes }) {
  const parts = [["type", `"${type}"`], ["instructions", instructions], ["criteria", criteriaJson(type, outcomes)]];
  return object("part", parts.filter(([, json]) => json !== "null"));
}

function criteriaJson(type, outcomes) {
  if (type === "score") {
    if (outcomes.some(({ description }) => description === "null")) throw new Error("Every level needs a description.");
    return `[${outcomes.map(({ description }) => description).join(", ")}]`;
  }
  const listed = type === "noul" ? outcomes.filter(({ description }) => description !== "null") : outcomes;
  return listed.length > 0 ? object("option", listed.map(({ name, description }) => [name, description])) : "null";
}

function object(kind, entries) {
  const names = entries.map(([name]) => name);
  if (names.includes("")) throw new Error(`Every ${kind} needs a name.`);
  const repeated = names.find((name, index) => names.indexOf(name) !== index);
  if (repeated) throw new Error(`Two ${kind}s are named “${repeated}”.`);
  return `{${entries.map(([name, json]) => `${JSON.stringify(name)}: ${json}`).join(", ")}}`;
}
