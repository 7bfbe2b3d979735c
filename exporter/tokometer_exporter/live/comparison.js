// A table that sets models, or replicas, side by side. It shows only when there are several.

import { element, heading, setAttributes, setText } from "./dom.js";
import { NONE, count, countPair, duration, orNone, percent, speed } from "./format.js";
import { kvUsage, speeds } from "./polls.js";
import { inFlight } from "./timeline.js";

const rate = (tokens, seconds) => (seconds > 0 && tokens >= 0 ? speed(tokens / seconds) : NONE);

// A replica has no `loaded`, and a watched engine may tell neither that nor its cache.
const isUnloaded = ({ loaded, kv }) => loaded === false || kv?.total_pages === 0;

function load({ requests }) {
  if (Number.isFinite(inFlight(requests))) return `${count(requests.active)} in flight`;
  return countPair(requests.running, requests.waiting);
}

function cache(entry, { progress }) {
  if (progress !== undefined) return `loading ${percent(progress)}`;
  return isUnloaded(entry) ? "not loaded" : orNone(kvUsage(entry), percent);
}

// Each reads one entry of /v1/stats. A `live` figure is true only of the moment of the poll.
const COLUMNS = [
  {
    label: "Decode tok/s, now",
    read: (entry, { before }) => orNone(speeds(before, entry).decode_tps, speed),
    live: true,
  },
  {
    label: "Decode, mean",
    read: ({ requests }) => rate(requests.decode_tokens_total, requests.decode_seconds_total),
  },
  {
    label: "Prefill, mean",
    read: ({ requests }) => rate(requests.prefill_tokens_total, requests.prefill_seconds_total),
  },
  {
    label: "First token",
    read: ({ requests }) => (requests.ttft_mean_ms ? duration(requests.ttft_mean_ms / 1000) : NONE),
  },
  { label: "Running / waiting", read: load, live: true },
  { label: "Completed", read: ({ requests }) => orNone(requests.completed, count) },
  { label: "Context", read: ({ model }) => (model.ctx ? count(model.ctx) : NONE) },
  { label: "KV cache", read: cache, live: true },
];

// A narrow screen has no room for the head, and writes each cell's label above it.
function emptyRow() {
  const cells = COLUMNS.map(({ label, live }) =>
    setAttributes(element("td", live && "live"), { "data-label": label }),
  );
  return element("tr", "", heading("row", ""), ...cells);
}

export class Comparison {
  #card;
  #body = element("tbody");
  #last = new Map();

  constructor(card, title) {
    this.#card = card;
    const head = element(
      "tr",
      "",
      ...[title, ...COLUMNS.map(({ label }) => label)].map((name) => heading("col", name)),
    );
    card.append(element("table", "", element("thead", "", head), this.#body));
  }

  // `loading` is the progress of each one that is being loaded, by name.
  show(entries = {}, loading = {}) {
    const rows = Object.entries(entries);
    const loads = new Map(Object.entries(loading));
    this.#card.hidden = rows.length < 2;
    this.#card.classList.remove("past");
    while (this.#body.rows.length > rows.length) this.#body.deleteRow(-1);
    rows.forEach(([name, entry], index) => {
      const row = this.#body.rows[index] ?? this.#body.appendChild(emptyRow());
      const context = { before: this.#last.get(name) ?? entry, progress: loads.get(name) };
      const texts = [name, ...COLUMNS.map(({ read }) => read(entry, context))];
      texts.forEach((text, column) => setText(row.cells[column], text));
      row.className = isUnloaded(entry) ? "unloaded" : "";
    });
    this.#last = new Map(rows);
  }

  // The server is out of reach, or is another one: no speed may be taken from the counters seen so far.
  interrupt() {
    this.#last.clear();
    this.#card.classList.add("past");
    for (const cell of this.#body.querySelectorAll(".live")) setText(cell, NONE);
  }
}
