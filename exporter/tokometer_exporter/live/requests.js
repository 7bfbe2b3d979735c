// The last requests, newest first, each as a bar of its queue, prefill and decode time.

import { element } from "./dom.js";
import { clock, count, duration, speed } from "./format.js";

export const SHOWN_REQUESTS = 30;
const PHASES = ["queue", "prefill", "decode"];

const seconds = (entry) => PHASES.reduce((sum, phase) => sum + (entry[`${phase}_seconds`] ?? 0), 0);

function bar(entry, longest) {
  const segments = PHASES.map((phase) => {
    const segment = element("span", phase);
    segment.style.width = `${(100 * entry[`${phase}_seconds`]) / longest}%`;
    segment.title = `${phase} ${duration(entry[`${phase}_seconds`])}`;
    return segment;
  });
  const node = element("span", "bar", ...segments);
  node.role = "img";
  node.ariaLabel = segments.map(({ title }) => title).join(", ");
  return node;
}

function cells(entry, longest, namesModel) {
  if (entry.outcome === "refused") {
    const facts = [`refused: ${entry.status} ${entry.code}`, entry.param, namesModel && entry.model];
    return [element("span", "refusal", facts.filter(Boolean).join(" · "))];
  }
  const cached = entry.cached_prompt_tokens ? ` (${count(entry.cached_prompt_tokens)} cached)` : "";
  const facts = [
    `${count(entry.prompt_tokens)} in${cached}`,
    `${count(entry.completion_tokens)} out`,
    entry.decode_tokens && `${speed(entry.decode_tps)} tok/s`,
    entry.key,
    namesModel && entry.model,
    entry.replica,
  ];
  return [
    bar(entry, longest),
    element("span", "took", duration(seconds(entry))),
    element("span", "facts", facts.filter(Boolean).join(" · ")),
    element("span", `finish ${entry.outcome}`, entry.finish),
  ];
}

export class RequestList {
  #list;
  #newest;

  constructor(list) {
    this.#list = list;
  }

  show(entries, namesModel) {
    if (entries.at(-1)?.id === this.#newest) return;
    this.#newest = entries.at(-1)?.id;
    const longest = Math.max(0.001, ...entries.map(seconds));
    const rows = entries.toReversed().map((entry) => {
      const row = element("li", "", element("time", "", clock(entry.time)), ...cells(entry, longest, namesModel));
      row.title = entry.id;
      return row;
    });
    this.#list.replaceChildren(...rows);
  }
}
