// One request in a list: a summary, which opens to show where the time went.

import { causeBar, causeTable } from "./causes.js";
import { element, setText, term } from "./dom.js";
import { NONE, clock, count, day, dotted, duration, isToday, orNone, speed } from "./format.js";
import { engineName } from "./watch.js";

const rate = (tokensPerSecond) => `${speed(tokensPerSecond)} tok/s`;

const withoutOwner = (model) => model.split("/").findLast(Boolean);

const generates = (entry) => entry.expects_output !== false;

function facts(entry, namesModel) {
  const model = namesModel && withoutOwner(entry.model);
  if (entry.outcome === "refused")
    return dotted(`refused: ${entry.status} ${entry.code}`, entry.param, model);
  const cached = entry.cached_prompt_tokens ? ` (${count(entry.cached_prompt_tokens)} cached)` : "";
  const tokens = dotted(
    "prompt_tokens" in entry && `${count(entry.prompt_tokens)} in${cached}`,
    "completion_tokens" in entry && generates(entry) && `${count(entry.completion_tokens)} out`,
  );
  return dotted(
    tokens || "tokens not told",
    entry.decode_tokens && entry.decode_tps && rate(entry.decode_tps),
    entry.key,
    model,
    entry.replica,
  );
}

function figures(entry) {
  if (entry.outcome === "refused") return { Client: entry.client };
  const { drafted_tokens: drafted, accepted_tokens: accepted } = entry;
  const all = {
    "First token": orNone(entry.time_to_first_token_seconds, duration),
    Prefill: orNone(entry.prefill_tps || null, rate),
    "Longest gap": orNone(entry.longest_gap_seconds, duration),
    "Mean batch": orNone(entry.mean_batch, (size) => size.toFixed(1)),
    "Drafts kept": drafted ? `${count(accepted)} of ${count(drafted)}` : NONE,
    Client: entry.client,
  };
  if (!entry.engine) return generates(entry) ? all : { Prefill: all.Prefill, Client: all.Client };
  const timer = "prefill_seconds" in entry || "decode_seconds" in entry ? `the ${entry.timed_by}` : NONE;
  const watched = { ...all, Engine: engineName(entry.engine), "Timed by": timer };
  return Object.fromEntries(Object.entries(watched).filter(([, text]) => text !== NONE));
}

export class RequestRow {
  #api;
  #summary = element("summary");
  #details = element("details", "", this.#summary);
  #day = element("span", "day");
  #facts = element("span", "facts");
  #explanation = element("p", "explanation");
  #explained = false;
  #bar = null;
  node = element("li", "", this.#details);
  entry;

  constructor(entry, api) {
    this.entry = entry;
    this.#api = api;
    this.node.dataset.id = entry.id;
    this.#summary.append(element("time", "", this.#day, " ", clock(entry.time)));
    if (entry.outcome === "refused") {
      this.#facts.className = "refusal";
      this.#summary.append(this.#facts);
    } else {
      if ("seconds" in entry) {
        this.#bar = causeBar(entry);
        this.#summary.append(this.#bar);
      }
      const finish = element("span", `finish ${entry.outcome}`, entry.finish ?? "");
      this.#summary.append(element("span", "took", orNone(entry.seconds, duration)), this.#facts, finish);
    }
    this.#details.addEventListener("toggle", () => {
      if (this.#details.open) this.#open();
    });
  }

  // Someone is reading it, so a list must keep it.
  get inUse() {
    return this.#details.open || this.node.contains(document.activeElement);
  }

  // `longest` is the seconds that a bar of full width stands for.
  update(longest, namesModel) {
    if (this.#bar) this.#bar.style.width = `${(100 * this.entry.seconds) / longest}%`;
    setText(this.#day, isToday(this.entry.time) ? "" : day(this.entry.time));
    setText(this.#facts, facts(this.entry, namesModel));
  }

  async #open() {
    if (!this.#explanation.parentNode) this.#details.append(this.#body());
    this.node.scrollIntoView({ block: "nearest" });
    if (this.#explained) return;
    try {
      const { explanation } = await this.#api.read(`v1/requests/${encodeURIComponent(this.entry.id)}`);
      setText(this.#explanation, explanation);
      this.#explained = true;
    } catch {
      setText(this.#explanation, "The server gave no explanation. Open the request again to retry.");
    }
    if (this.#summary === document.activeElement) this.node.scrollIntoView({ block: "nearest" });
  }

  #body() {
    const { entry } = this;
    const terms = Object.entries(figures(entry)).map(([name, text]) => term(name, text));
    const ids = Object.entries({ Model: entry.model, Id: entry.id, Trace: entry.trace_id })
      .filter(([, id]) => id)
      .map(([name, id]) => term(name, element("code", "", id)));
    this.#explanation.ariaLive = "polite";
    return element(
      "div",
      "why",
      this.#explanation,
      ...(this.#bar ? [causeTable(entry)] : []),
      element("dl", "figures", ...terms),
      element("dl", "ids", ...ids),
    );
  }
}
