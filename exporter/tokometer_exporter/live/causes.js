// A request's causes: the seconds that add up to its whole time. A watched engine tells only some.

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
  own_images: "own images",
  others_images: "others' images",
  untold: "not told",
};
const VISIBLE_SHARE = 0.01; // of a bar's width: a thinner part needs no key
const SHORTEST_SECONDS = 0.0005; // less would be written as 0 ms

const name = (cause) => NAMES[cause] ?? cause.replaceAll("_", " ");
const colour = (cause) => `cause-${cause}`;
const key = (cause) => element("span", `key ${colour(cause)}`, name(cause));
const toldSeconds = ({ causes }) => Object.values(causes).reduce((sum, seconds) => sum + seconds, 0);
const largestFirst = (entry) => Object.entries(causesOf(entry)).sort(([, a], [, b]) => b - a);

// A watched request's causes may exceed its time, as when they are summed over several choices.
const whole = (entry) => (entry.engine ? Math.max(entry.seconds, toldSeconds(entry)) : entry.seconds);

function causesOf(entry) {
  return entry.engine ? { ...entry.causes, untold: whole(entry) - toldSeconds(entry) } : entry.causes;
}

// As wide as its parent. The caller scales it against other requests.
export function causeBar(entry) {
  const parts = Object.entries(causesOf(entry)).filter(([, seconds]) => seconds > 0);
  const bar = element(
    "span",
    "bar",
    ...parts.map(([cause, seconds]) => segment(colour(cause), seconds / whole(entry))),
  );
  return setAttributes(bar, { role: "img", "aria-label": `most of all ${name(largestFirst(entry)[0][0])}` });
}

// The keys to the colours that can be seen in these requests' bars.
export function causeKeys(entries, longest) {
  const causes = new Set(entries.flatMap((entry) => Object.keys(causesOf(entry))));
  const visible = (cause) => entries.some((entry) => causesOf(entry)[cause] > VISIBLE_SHARE * longest);
  return [...causes].filter(visible).map(key);
}

export function causeTable(entry) {
  const rows = largestFirst(entry)
    .filter(([, seconds]) => seconds >= SHORTEST_SECONDS)
    .map(([cause, seconds]) => {
      const share = seconds / whole(entry);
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
