// Turns successive polls of /v1/stats into a timeline. Each sample covers the time between two polls.
// It gives the charts their figures for now, and their lines too if the server has no history.

import { ALL_MODELS, SHORTEST } from "./scope.js";
import { emptyTimeline } from "./timeline.js";

export const kvUsage = ({ kv }) => kv.used_pages / Math.max(kv.total_pages, 1);

// Of one entry of /v1/stats, since the same entry of the poll before. With no work between them, null.
export function speeds(before, after) {
  const change = (section, key) => after[section][key] - before[section][key];
  const speed = (tokens, seconds) => (seconds > 0 && tokens >= 0 ? tokens / seconds : null);
  const prefilled =
    change("requests", "prompt_tokens_total") - change("requests", "cached_prompt_tokens_total");
  const late = change("requests", "late_prompt_tokens_total"); // they have no prefill seconds under them
  const decoded = change("requests", "decode_tokens_total");
  return {
    prefill_tps: speed(prefilled - late, change("requests", "prefill_seconds_total")),
    decode_tps: speed(decoded, change("requests", "decode_seconds_total")),
    machine_prefill_tps: speed(prefilled, change("engine", "prefill_seconds_total")),
    machine_decode_tps: speed(decoded, change("engine", "decode_seconds_total")),
  };
}

function figures(before, after) {
  // Each model has a cache of its own, and room in one is no help to another.
  const fullest = Object.values(after.models ?? [after]).reduce((a, b) => (kvUsage(b) > kvUsage(a) ? b : a));
  return {
    ...speeds(before, after),
    running: after.requests.running,
    waiting: after.requests.waiting,
    waiting_choices: after.sequences.waiting,
    kv_usage: kvUsage(fullest),
    kv_tokens: fullest.kv.used_pages * fullest.kv.page_size,
  };
}

const entries = (stats) => new Map([[ALL_MODELS, stats], ...Object.entries(stats.models)]);

export class Polls {
  #intervals = []; // {from, to, byModel}
  #starts = new Map(); // by instance
  #last = null;

  add(stats, at) {
    // A first poll is compared with itself: it has the gauges, and no speeds.
    const last = this.#last?.stats.instance_id === stats.instance_id ? this.#last : { stats, at };
    const before = entries(last.stats);
    const byModel = [...entries(stats)].map(([name, entry]) => [
      name,
      figures(before.get(name) ?? entry, entry),
    ]);
    this.#intervals = this.#intervals.filter(({ to }) => to > at - SHORTEST.seconds);
    this.#intervals.push({ from: last.at, to: at, byModel: new Map(byModel) });
    if (!this.#starts.has(stats.instance_id)) this.#starts.set(stats.instance_id, at - stats.uptime_s);
    this.#last = { stats, at };
  }

  // Nothing is known of the time until the next poll that succeeds.
  interrupt() {
    this.#last = null;
  }

  timeline(model, now) {
    const since = now - SHORTEST.seconds;
    return {
      ...emptyTimeline(now, SHORTEST.seconds),
      samples: this.#intervals
        .filter(({ to, byModel }) => to > since && byModel.has(model))
        .map(({ from, to, byModel }) => ({ from, to, ...byModel.get(model) })),
      starts: [...this.#starts.values()].filter((time) => time > since),
    };
  }
}
