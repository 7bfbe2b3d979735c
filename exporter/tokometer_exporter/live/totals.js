// The server's figures since it started, and the name of what it serves.

import { byId, setText, term } from "./dom.js";
import { NONE, count, countPair, duration, orNone, percent, roughly } from "./format.js";

const ifAny = (amount, text) => (amount ? text : NONE);

// Several models have several contexts, which are in their table.
function modelTotal(models) {
  if (models.length === 1) return { Context: ifAny(models[0].model.ctx, count(models[0].model.ctx)) };
  if (!models.length) return { Context: NONE };
  if (!models.every((each) => "loaded" in each)) return { "Models seen": count(models.length) };
  return { "Models loaded": `${models.filter(({ loaded }) => loaded).length} of ${models.length}` };
}

export function showTotals({ model, models, requests, uptime_s: uptime, watch }) {
  const served = Object.values(models);
  const hits = requests.cached_prompt_tokens_total / requests.prompt_tokens_total;
  const totals = {
    [watch ? "Watched for" : "Uptime"]: roughly(uptime),
    Completed: orNone(requests.completed, count),
    "Failed / refused": countPair(requests.failed, requests.refused),
    "Tokens generated": orNone(requests.completion_tokens_total, count),
    "Prefix cache hits": Number.isFinite(hits) ? percent(hits) : NONE,
    "First token, mean": ifAny(requests.ttft_mean_ms, duration(requests.ttft_mean_ms / 1000)),
    "Request, p95": ifAny(requests.p95_ms, duration(requests.p95_ms / 1000)),
    ...modelTotal(served),
  };
  const list = byId("totals");
  Object.entries(totals).forEach(([name, text], index) => {
    const item = list.children[index] ?? list.appendChild(term(name));
    setText(item.firstChild, name);
    setText(item.lastChild, text);
  });
  list.classList.remove("past");
  setText(byId("model"), served.length > 1 ? `${served.length} models` : (model?.id ?? ""));
}

export function greyTotals() {
  byId("totals").classList.add("past");
}
