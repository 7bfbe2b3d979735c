// Turns successive polls of /v1/stats into a timeline. Each sample covers the time between two polls.
// It gives the charts their figures for now, and their lines too if the server has no history.

import { ALL_MODELS, SHORTEST } from "./scope.js";
import { emptyTimeline, inFlight } from "./timeline.js";

const UNCOUNTED = { requests: {} };

// Null if a watched engine does not tell it.
export function kvUsage({ kv = {} }) {
  return kv.usage_ratio ?? ("used_pages" in kv ? kv.used_pages / Math.max(kv.total_pages, 1) : null);
}

// Of one entry of /v1/stats, since the same entry of the poll before. With no work between them, null.
export function speeds(before, after) {
  // A watcher's counter begins at 0 when it is first told. Until then its change is NaN, and gives no speed.
  const change = (section, key) => after[section]?.[key] - (before[section]?.[key] ?? 0);
  const speed = (tokens, seconds) => (seconds > 0 && tokens >= 0 ? tokens / seconds : null);
  const computed =
    change("requests", "prompt_tokens_total") - change("requests", "cached_prompt_tokens_total");
  const prefilled = change("requests", "prefill_tokens_total"); // less those with no prefill seconds
  const decoded = change("requests", "decode_tokens_total");
  return {
    prefill_tps: speed(prefilled, change("requests", "prefill_seconds_total")),
    decode_tps: speed(decoded, change("requests", "decode_seconds_total")),
    machine_prefill_tps: speed(computed, change("engine", "prefill_seconds_total")),
    machine_decode_tps: speed(decoded, change("engine", "decode_seconds_total")),
  };
}

// Of one entry of /v1/stats. One that is not told is null or undefined.
export function gauges(entry) {
  // Each model has a cache of its own, and room in one is no help to another.
  const [fullest = {}] = Object.values(entry.models ?? [entry])
    .filter(({ kv }) => kv)
    .sort((a, b) => kvUsage(b) - kvUsage(a));
  return {
    in_flight: inFlight(entry.requests),
    running: entry.requests.running,
    waiting: entry.requests.waiting,
    waiting_choices: entry.sequences?.waiting,
    kv_usage: kvUsage(fullest),
    kv_tokens: fullest.kv?.page_size === undefined ? null : fullest.kv.used_pages * fullest.kv.page_size,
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
    const byModel = [...entries(stats)].map(([name, entry]) => {
      const earlier = before.get(name) ?? (stats.watch ? UNCOUNTED : entry); // a watcher meets new models
      return [name, { ...speeds(earlier, entry), ...gauges(entry) }];
    });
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
