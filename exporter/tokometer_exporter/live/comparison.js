// A table that sets models, or replicas, side by side. It shows only when there are several.

import { element, setText } from "./dom.js";
import { count, duration, percent, speed } from "./format.js";

const share = (amount, whole, format) => (whole > 0 ? format(amount / whole) : "–");

// Each column reads one entry of /v1/stats, and the same entry of the poll before.
const COLUMNS = {
  "Decode tok/s, now": ({ requests: now }, { requests: then }) =>
    share(
      now.decode_tokens_total - then.decode_tokens_total,
      now.decode_seconds_total - then.decode_seconds_total,
      speed,
    ),
  "Decode, mean": ({ requests }) => share(requests.decode_tokens_total, requests.decode_seconds_total, speed),
  "Prefill, mean": ({ requests }) =>
    share(
      requests.prompt_tokens_total - requests.cached_prompt_tokens_total - requests.late_prompt_tokens_total,
      requests.prefill_seconds_total,
      speed,
    ),
  "First token": ({ requests }) => (requests.ttft_mean_ms ? duration(requests.ttft_mean_ms / 1000) : "–"),
  "Running / waiting": ({ requests }) => `${count(requests.running)} / ${count(requests.waiting)}`,
  Completed: ({ requests }) => count(requests.completed),
  "KV cache": ({ kv }) => (kv.total_pages ? percent(kv.used_pages / kv.total_pages) : "not loaded"),
};

export class Comparison {
  #card;
  #body = element("tbody");
  #last = new Map();

  constructor(card, title) {
    this.#card = card;
    const head = element("tr", "", ...[title, ...Object.keys(COLUMNS)].map((name) => element("th", "", name)));
    card.append(element("table", "", element("thead", "", head), this.#body));
  }

  show(entries = {}) {
    const rows = Object.entries(entries);
    this.#card.hidden = rows.length < 2;
    while (this.#body.rows.length > rows.length) this.#body.deleteRow(-1);
    rows.forEach(([name, entry], index) => {
      const row = this.#body.rows[index] ?? this.#body.insertRow();
      const before = this.#last.get(name) ?? entry;
      const texts = [name, ...Object.values(COLUMNS).map((read) => read(entry, before))];
      texts.forEach((text, column) => setText(row.cells[column] ?? row.insertCell(), text));
      row.className = entry.kv.total_pages ? "" : "unloaded";
    });
    this.#last = new Map(rows);
  }
}
