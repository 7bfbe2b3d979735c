// What this tab has learnt of a watched engine: which of the charts' figures it tells, and when it was down.

import { gauges } from "./polls.js";
import { untoldNote } from "./watch.js";

// Each speed's denominator in /v1/stats.
const SPEEDS = {
  prefill_tps: ({ requests }) => requests.prefill_seconds_total,
  decode_tps: ({ requests }) => requests.decode_seconds_total,
  machine_prefill_tps: ({ engine }) => engine?.prefill_seconds_total,
  machine_decode_tps: ({ engine }) => engine?.decode_seconds_total,
};
const OUR_GAUGES = ["running", "waiting", "waiting_choices", "kv_usage", "kv_tokens"];
const OUR_FIGURES = [...Object.keys(SPEEDS), ...OUR_GAUGES];

function keysOf(stats) {
  const speeds = Object.entries(SPEEDS).map(([key, read]) => [key, read(stats)]);
  return [...speeds, ...Object.entries(gauges(stats))]
    .filter(([, value]) => Number.isFinite(value))
    .map(([key]) => key);
}

export class Told {
  #source = null;
  keys = new Set(OUR_FIGURES);
  outages = []; // {from, to}, on the browser's clock; the history has only the watcher's own
  note = "";

  add(stats, at) {
    // An engine that is down or asleep has no gauges, so those that it once told are remembered.
    const source = `${stats.instance_id} ${stats.watch?.engine}`;
    const known = source === this.#source ? this.keys : [];
    this.#source = source;
    this.keys = new Set(stats.watch ? [...known, ...keysOf(stats)] : OUR_FIGURES);
    const down = stats.watch?.up === false;
    this.note = stats.watch && !down ? untoldNote(stats) : "";
    const lasting = this.outages.find(({ to }) => to === Infinity);
    if (down && !lasting) this.outages.push({ from: at, to: Infinity });
    if (lasting && !down) lasting.to = at;
  }

  // The gauges of a stretch for which the history has no point. It writes none while all are 0.
  get idle() {
    const zeros = [...this.keys].filter((key) => !(key in SPEEDS)).map((key) => [key, 0]);
    return Object.fromEntries(zeros);
  }
}
