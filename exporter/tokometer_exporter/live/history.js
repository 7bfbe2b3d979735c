// Turns successive polls of /v1/stats into samples. Each covers the time between two polls.

export const WINDOW_SECONDS = 120;

function sample(before, after) {
  const change = (section, key) => after[section][key] - before[section][key];
  const speed = (tokens, seconds) => (seconds > 0 ? tokens / seconds : null);
  const prefilled = change("requests", "prompt_tokens_total") - change("requests", "cached_prompt_tokens_total");
  const late = change("requests", "late_prompt_tokens_total"); // they have no prefill seconds under them
  const decoded = change("requests", "decode_tokens_total");
  return {
    userPrefill: speed(prefilled - late, change("requests", "prefill_seconds_total")),
    userDecode: speed(decoded, change("requests", "decode_seconds_total")),
    machinePrefill: speed(prefilled, change("engine", "prefill_seconds_total")),
    machineDecode: speed(decoded, change("engine", "decode_seconds_total")),
    running: after.requests.running,
    waiting: after.requests.waiting,
    waitingChoices: after.sequences.waiting,
    kvShare: after.kv.used_pages / Math.max(after.kv.total_pages, 1),
    kvTokens: after.kv.used_pages * after.kv.page_size,
  };
}

export class History {
  samples = [];
  #last = null;

  add(stats, at) {
    if (this.#last?.stats.instance_id === stats.instance_id) {
      this.samples.push({ from: this.#last.at, to: at, ...sample(this.#last.stats, stats) });
    }
    this.#last = { stats, at };
    this.samples = this.samples.filter(({ to }) => to > at - WINDOW_SECONDS);
  }

  // Nothing is known of the time until the next poll that succeeds.
  interrupt() {
    this.#last = null;
  }
}
