// Building the page. Strings become text nodes, so nothing that a caller sent is ever read as markup.

export function element(tag, properties = {}, ...children) {
  return fill(Object.assign(document.createElement(tag), properties), ...children);
}

// Children that are null, false or empty are left out, and lists are spread.
export function fill(parent, ...children) {
  parent.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return parent;
}

export const box = (className, ...children) => element("div", { className }, ...children);
export const paragraph = (className, ...children) => element("p", { className }, ...children);
export const span = (className, ...children) => element("span", { className }, ...children);
export const button = (text, onclick, className = "") => element("button", { type: "button", onclick, className }, text);
export const labelled = (text, control, className = "") => element("label", { className }, text, control);

// `choices` are pairs of a value and its text.
export function select(ariaLabel, choices, chosen, onChoose) {
  const options = choices.map(([value, text]) => element("option", { value, selected: value === chosen }, text));
  return element("select", { ariaLabel, onchange: (event) => onChoose(event.target.value) }, options);
}

export function showProblem(error) {
  const problem = document.getElementById("problem");
  problem.textContent = error?.message ?? "";
  problem.hidden = !error || Boolean(error.needsKey);
}
