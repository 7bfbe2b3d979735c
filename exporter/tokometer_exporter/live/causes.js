// A request's causes: the seconds that add up to its whole time.

import { element, heading, segment, setAttributes } from "./dom.js";
import { duration, percent } from "./format.js";

const NAMES = {
  preparing: "preparing",
  model_load: "model load",
  waiting: "waiting",
  own_prefill: "own prefill",
  own_decode: "own decode",
  others_prefill: "others' prefill",
  others_decode: "others' decode",
  other_models: "other models",
  preempted: "preempted",
  unfinished_step: "unfinished step",
};
const VISIBLE_SHARE = 0.01; // of a bar's width: a thinner part needs no key
const SHORTEST_SECONDS = 0.0005; // less would be written as 0 ms

const name = (cause) => NAMES[cause] ?? cause.replaceAll("_", " ");
const colour = (cause) => `cause-${cause}`;
const key = (cause) => element("span", `key ${colour(cause)}`, name(cause));
const largestFirst = ({ causes }) => Object.entries(causes).sort(([, a], [, b]) => b - a);

// As wide as its parent. The caller scales it against other requests.
export function causeBar(entry) {
  const parts = Object.entries(entry.causes).filter(([, seconds]) => seconds > 0);
  const bar = element(
    "span",
    "bar",
    ...parts.map(([cause, seconds]) => segment(colour(cause), seconds / entry.seconds)),
  );
  return setAttributes(bar, { role: "img", "aria-label": `most of all ${name(largestFirst(entry)[0][0])}` });
}

// The keys to the colours that can be seen in these requests' bars.
export function causeKeys(entries, longest) {
  const causes = new Set(entries.flatMap((entry) => Object.keys(entry.causes)));
  const visible = (cause) => entries.some((entry) => entry.causes[cause] > VISIBLE_SHARE * longest);
  return [...causes].filter(visible).map(key);
}

export function causeTable(entry) {
  const rows = largestFirst(entry)
    .filter(([, seconds]) => seconds >= SHORTEST_SECONDS)
    .map(([cause, seconds]) => {
      const share = seconds / entry.seconds;
      return element(
        "tr",
        "",
        heading("row", name(cause)),
        element("td", "wide", element("span", "bar", segment(colour(cause), share))),
        element("td", "", duration(seconds)),
        element("td", "share", percent(share)),
      );
    });
  const table = element("table", "causes", element("tbody", "", ...rows));
  return setAttributes(table, { "aria-label": "Where the time went" });
}
