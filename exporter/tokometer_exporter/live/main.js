// Polls the public routes, and hands what they say to the page's parts.

import { Chart } from "./chart.js";
import { Chat } from "./chat.js";
import { Comparison } from "./comparison.js";
import { byId, element, setText } from "./dom.js";
import { count, duration, percent, speed } from "./format.js";
import { History } from "./history.js";
import { RequestList, SHOWN_REQUESTS } from "./requests.js";
import { Secret } from "./secret.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 5000;

function speedChart(phase, user, machine) {
  const readings = [
    { key: user, label: "tok/s per user", format: speed, colour: phase },
    { key: machine, label: "machine", format: speed, colour: "machine" },
  ];
  return new Chart(byId(phase), readings, { least: 10, format: count });
}

function createCharts() {
  const queue = [
    { key: "running", label: "running", format: count, colour: "decode" },
    { key: "waiting", label: "waiting", format: count, colour: "queue" },
    { key: "waitingChoices", label: "choices waiting", format: count },
  ];
  const kv = [
    { key: "kvShare", label: "in use", format: percent, colour: "kv" },
    { key: "kvTokens", label: "tokens", format: count },
  ];
  return [
    speedChart("decode", "userDecode", "machineDecode"),
    speedChart("prefill", "userPrefill", "machinePrefill"),
    new Chart(byId("queue"), queue, { least: 4, format: count }),
    new Chart(byId("kv"), kv, { least: 0.01, format: percent }),
  ];
}

function showTotals({ model, models, requests, uptime_s: uptime }) {
  const ifAny = (amount, text) => (amount ? text : "–");
  const prompted = requests.prompt_tokens_total;
  const totals = {
    Completed: count(requests.completed),
    "Failed / refused": `${count(requests.failed)} / ${count(requests.refused)}`,
    "Tokens generated": count(requests.completion_tokens_total),
    "Prefix cache hits": ifAny(prompted, percent(requests.cached_prompt_tokens_total / prompted)),
    "First token, mean": ifAny(requests.ttft_mean_ms, duration(requests.ttft_mean_ms / 1000)),
    "Request, p95": ifAny(requests.p95_ms, duration(requests.p95_ms / 1000)),
    Context: ifAny(model.ctx, count(model.ctx)),
    Uptime: uptime < 120 ? `${uptime} s` : duration(uptime),
  };
  const list = byId("totals");
  Object.entries(totals).forEach(([name, text], index) => {
    if (!list.children[index]) list.append(element("div", "", element("dt", "", name), element("dd")));
    setText(list.children[index].lastChild, text);
  });
  const served = Object.keys(models).length;
  setText(byId("model"), served > 1 ? `${served} models` : model.id);
}

function showStatus(text, tone) {
  setText(byId("status"), text);
  byId("status").className = tone;
}

function showHealth({ status, progress }) {
  if (status === "ok") return showStatus("Serving", "good");
  showStatus(status[0].toUpperCase() + status.slice(1) + (progress ? ` ${percent(progress)}` : ""), "wait");
}

class Monitor {
  #token = new Secret(byId("monitoring-token"));
  #history = new History();
  #charts = createCharts();
  #requests = new RequestList(byId("requests"));
  #models = new Comparison(byId("models"), "Model");
  #replicas = new Comparison(byId("replicas"), "Replica");
  #chat = new Chat();

  async run() {
    for (;;) {
      await this.#poll().catch((error) => {
        this.#history.interrupt();
        if (error.cause === 401) showStatus("Token needed", "wait");
        else showStatus("Unreachable, still trying", "bad");
      });
      for (const chart of this.#charts) chart.draw(this.#history.samples, Date.now() / 1000);
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #poll() {
    const signal = AbortSignal.timeout(TIMEOUT_MS);
    const read = async (path) => {
      const response = await this.#token.fetch(path, { signal });
      if (!response.ok) throw new Error(path, { cause: response.status });
      return response.json();
    };
    const stats = await read("v1/stats");
    this.#history.add(stats, Date.now() / 1000);
    showTotals(stats);
    const names = Object.keys(stats.models);
    this.#models.show(stats.models);
    this.#replicas.show(stats.replicas);
    this.#chat.offer(names, stats.model.id);
    this.#requests.show((await read(`v1/requests?limit=${SHOWN_REQUESTS}`)).entries, names.length > 1);
    // A 503 from /health carries the reason, so its status is not checked.
    showHealth(await (await fetch("health", { signal, cache: "no-store" })).json());
  }
}

new Monitor().run();
