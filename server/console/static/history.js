// The overview's charts over time.

import { goTo } from "./address.js";
import { lineChart } from "./chart.js";
import { box, element, labelled, select } from "./dom.js";
import { count, percent, periodName } from "./format.js";
import { get } from "./server.js";

const PERIODS = ["minute", "hour", "day"].map((period) => [period, period]);

export async function historySection(overview, address) {
  const question = overview.questions.find(({ name }) => name === address.question) ?? overview.questions[0];
  if (!question) return null;
  const { period, points } = await get("history", { decider: overview.decider, question: question.name, period: address.period });
  const times = points.map(({ start }) => periodName(start, period));
  const counts = (field) => points.map((point) => point[field]);
  const rates = (part, whole) => points.map((point) => (point[whole] ? point[part] / point[whole] : null));
  const names = overview.questions.map(({ name }) => [name, name]);
  const allowed = question.allowed_disagreement;
  return element("section", {},
    box("row spread",
      element("h2", {}, "Over time"),
      box("row",
        labelled("Question", select("Question", names, question.name, (name) => goTo({ question: name }))),
        labelled("By the", select("By the", PERIODS, period, (chosen) => goTo({ period: chosen }))))),
    box("grid",
      lineChart(`Requests by the ${period}`, times, count, [
        { name: "All", colour: "other", values: counts("requests") },
        { name: "Every question accepted", colour: "good", values: counts("all_accepted") },
      ]),
      lineChart(`Answers to “${question.name}”`, times, percent, [
        { name: "Accepted", colour: "good", values: rates("cleared", "asked") },
        { name: "Unfamiliar states", colour: "warn", values: rates("unfamiliar", "asked") },
      ]),
      lineChart("Audits of accepted answers", times, percent, [
        { name: "The upstream disagreed", colour: "bad", values: rates("disagreed", "audited") },
        ...(allowed ? [{ name: "Allowed", colour: "muted", isLimit: true, values: points.map(() => allowed) }] : []),
      ])));
}
