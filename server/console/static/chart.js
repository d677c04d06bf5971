// A small line chart in SVG. Pointing at a period shows its figures.

import { box, element, fill, span } from "./dom.js";

const WIDTH = 340, HEIGHT = 150;
const PLOT = { left: 48, right: WIDTH - 6, top: 8, bottom: HEIGHT - 20 };

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  return fill(made, ...children);
}

// Each series has a value for each of `times`. A null leaves a gap.
export function lineChart(title, times, format, series) {
  const highest = roundUp(Math.max(...series.flatMap(({ values }) => values)));
  const step = (PLOT.right - PLOT.left) / times.length;
  const x = (index) => PLOT.left + (index + 0.5) * step;
  const y = (value) => PLOT.bottom - (value / highest) * (PLOT.bottom - PLOT.top);

  const axes = [
    [0, highest / 2, highest].map((value) => [
      shape("line", { class: "gridline", x1: PLOT.left, x2: PLOT.right, y1: y(value), y2: y(value) }),
      shape("text", { x: PLOT.left - 6, y: y(value) + 4, "text-anchor": "end" }, format(value).replace(".0%", "%")),
    ]),
    shape("text", { x: PLOT.left, y: HEIGHT - 4 }, times[0]),
    times.length > 1 && shape("text", { x: PLOT.right, y: HEIGHT - 4, "text-anchor": "end" }, times.at(-1)),
  ];
  const lines = series.map(({ values, colour, isLimit }) => {
    if (isLimit) return shape("path", { class: `series dashed ${colour}`, d: `M${PLOT.left},${y(values[0])}H${PLOT.right}` });
    const has = (index) => (values[index] ?? null) !== null;
    const d = values.map((value, index) => (has(index) ? `${has(index - 1) ? "L" : "M"}${x(index)},${y(value)}` : "")).join("");
    const loneDots = values.map((value, index) =>
      has(index) && !has(index - 1) && !has(index + 1) && shape("circle", { class: "dot", cx: x(index), cy: y(value), r: 3 }));
    return shape("g", { class: colour }, shape("path", { class: "series", d }), loneDots);
  });
  const tooltips = times.map((time, index) => {
    const figures = series.map(({ name, values }) => `${name}: ${values[index] === null ? "–" : format(values[index])}`);
    const area = { class: "period", x: x(index) - step / 2, y: PLOT.top, width: step, height: PLOT.bottom - PLOT.top };
    return shape("rect", area, shape("title", {}, [time, ...figures].join("\n")));
  });
  return element("figure", { className: "card" },
    element("figcaption", {}, title),
    box("legend", series.map(({ name, colour, isLimit }) => span(colour, `${isLimit ? "┄" : "●"} ${name}`))),
    shape("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title }, axes, lines, tooltips));
}

// To a number whose half is a round one too.
function roundUp(value) {
  if (!(value > 0)) return 1;
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((multiple) => multiple * unit >= value);
}
