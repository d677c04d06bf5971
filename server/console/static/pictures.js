// Showing images, with boxes drawn on them. A box's edges are fractions of the image's height and width.

import { box, element, paragraph, span } from "./dom.js";

const SIDES = ["top", "bottom", "left", "right"];
const MIN_DRAGGED = 0.005; // Anything smaller is a click.

export const describeEdges = (edges) => SIDES.map((side) => `${side} ${edges[side].toFixed(3)}`).join(", ");

// A recording has a box as its four edges, with spaces between them.
export function edgesIn(text) {
  const numbers = text.split(" ").map(Number);
  return Object.fromEntries(SIDES.map((side, index) => [side, numbers[index]]));
}

export const edgesAsText = (edges) => SIDES.map((side) => edges[side]).join(" ");

// `marks` have `edges`, a `title` and a `colour`. With `onDraw`, dragging across an image gives it the edges of a box.
export function picturesWithBoxes(pictures, marks = [], onDraw = null) {
  return [
    box("pictures", pictures.map((picture, index) => figure(picture, pictures.length > 1 ? index + 1 : null, marks, onDraw))),
    pictures.length > 1 && marks.length > 0 &&
      paragraph("muted", "An answer does not say which image it means, so it is drawn on each."),
  ];
}

function figure({ reference, url, problem }, number, marks, onDraw) {
  const caption = reference ?? (number && `Image ${number}`);
  if (problem) return paragraph("problem", problem);
  const frame = box("frame", element("img", { src: url, alt: caption ?? "The request's image", draggable: false }), marks.map(outline));
  if (onDraw) allowDrawing(frame, onDraw);
  return element("figure", {}, frame, caption && element("figcaption", { className: "muted" }, caption));
}

function outline({ edges, title, colour }) {
  const made = box(`outline ${colour}`, title && span("", title));
  place(made, edges);
  return made;
}

function place({ style }, { top, bottom, left, right }) {
  const percent = (fraction) => `${100 * fraction}%`;
  Object.assign(style, { top: percent(top), left: percent(left), height: percent(bottom - top), width: percent(right - left) });
}

function allowDrawing(frame, onDraw) {
  const pointAt = ({ clientX, clientY }) => {
    const { left, top, width, height } = frame.getBoundingClientRect();
    const inside = (fraction) => Math.min(Math.max(fraction, 0), 1);
    return { x: inside((clientX - left) / width), y: inside((clientY - top) / height) };
  };
  frame.classList.add("drawable");
  frame.onpointerdown = (press) => {
    if (press.button !== 0) return;
    const start = pointAt(press);
    const edgesTo = (event) => {
      const end = pointAt(event);
      const [[top, bottom], [left, right]] = [[start.y, end.y], [start.x, end.x]].map((pair) => pair.toSorted((a, b) => a - b));
      return { top, bottom, left, right };
    };
    const drawn = frame.appendChild(outline({ edges: edgesTo(press), colour: "warn" }));
    frame.setPointerCapture(press.pointerId);
    frame.onpointermove = (event) => place(drawn, edgesTo(event));
    frame.onpointerup = frame.onpointercancel = (event) => {
      frame.onpointermove = frame.onpointerup = frame.onpointercancel = null;
      drawn.remove();
      const edges = edgesTo(event);
      if (event.type === "pointerup" && Math.min(edges.bottom - edges.top, edges.right - edges.left) >= MIN_DRAGGED) onDraw(edges);
    };
  };
}
