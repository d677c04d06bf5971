// Choosing among the deciders that are served or recorded, for the views that show one at a time.

import { goTo } from "./address.js";
import { box, element, labelled, paragraph, select } from "./dom.js";
import { moment } from "./format.js";

export function deciderPicker(overview) {
  if (overview.deciders.length < 2) return null;
  const choices = overview.deciders.map((decider) => {
    const when = decider.is_served ? "served now" : `until ${moment(decider.last_time)}`;
    return [decider.key, `${decider.name} (${when})`];
  });
  return labelled("Decider", select("Decider", choices, overview.decider, (decider) => goTo({ decider, question: null })));
}

export function noRecordingNote() {
  return box("card note",
    element("h3", {}, "This server records nothing"),
    paragraph("",
      "So the console cannot show savings, readiness or charts, and there are no requests to browse or label. ",
      "Drift is watched, but a restart forgets it. Start the server with ", element("code", {}, "--record FILE"), "."));
}
