// Polls the public routes, and hands what they say to the page's parts.

import { Api } from "./api.js";
import { Charts } from "./charts.js";
import { Chat } from "./chat.js";
import { Comparison } from "./comparison.js";
import { byId } from "./dom.js";
import { sleep } from "./feed.js";
import { History } from "./history.js";
import { Polls } from "./polls.js";
import { RequestList, SHOWN_REQUESTS } from "./requests.js";
import { ALL_MODELS, Scope } from "./scope.js";
import { Secret } from "./secret.js";
import { showHealth, showStatus } from "./status.js";
import { Told } from "./told.js";
import { greyTotals, showTotals } from "./totals.js";
import { showFault, showWatch, whyUnlisted } from "./watch.js";

const POLL_SECONDS = 1;

class Monitor {
  #api = new Api(
    new Secret(byId("monitoring-token"), () => byId("ranges").querySelector(":checked").focus()),
  );
  #scope = new Scope();
  #polls = new Polls();
  #told = new Told();
  #history = new History(this.#api, this.#scope, this.#told, () => this.#draw());
  #charts = new Charts(this.#told);
  #recent = new RequestList(byId("recent"), this.#api, ({ time }) => time);
  #models = new Comparison(byId("models"), "Model");
  #replicas = new Comparison(byId("replicas"), "Replica");
  #chat = new Chat();
  #instance = null;
  #whyUnlisted = null;
  #entries = null; // of /v1/requests, while the server answers

  async run() {
    this.#draw();
    for (;;) {
      await this.#poll().catch(reportError); // no one answer may stop the page
      await sleep(POLL_SECONDS);
    }
  }

  async #poll() {
    const [health, stats, requests] = await Promise.allSettled([
      this.#api.health(),
      this.#api.read("v1/stats"),
      this.#api.read("v1/requests", { limit: SHOWN_REQUESTS }),
    ]);
    this.#chat.follow(health.value);
    const error = stats.reason ?? requests.reason ?? health.reason;
    if (error) this.#showFailure(error);
    else this.#show(health.value, stats.value, requests.value.entries);
    this.#draw();
  }

  #show(health, stats, entries) {
    if (stats.instance_id !== this.#instance) this.#interrupt();
    this.#instance = stats.instance_id;
    this.#entries = entries;
    this.#whyUnlisted = whyUnlisted(stats);
    this.#polls.add(stats, Date.now() / 1000);
    this.#told.add(stats, Date.now() / 1000);
    this.#history.follow(stats, entries);
    this.#models.show(stats.models, health.loading);
    this.#replicas.show(stats.replicas);
    this.#chat.offer(stats);
    showTotals(stats);
    showWatch(stats);
    if (!stats.watch) showHealth(health);
  }

  #showFailure(error) {
    const locked = error.status === 401;
    const why = locked ? "This needs the monitoring token." : "Cannot reach the server.";
    if (locked) showStatus("Token needed", "wait");
    else showStatus("Unreachable, still trying", "bad");
    showFault(null);
    this.#interrupt();
    this.#history.interrupt(why);
    this.#recent.sayIfEmpty(why);
  }

  #interrupt() {
    this.#entries = null;
    this.#polls.interrupt();
    this.#models.interrupt();
    this.#replicas.interrupt();
    greyTotals();
  }

  #draw() {
    const { model } = this.#scope;
    const { timeline, earlier, models } = this.#history;
    const severalModels = models.length > 1;
    const polled = this.#polls.timeline(model, Date.now() / 1000);
    this.#charts.draw(timeline ?? polled, polled, severalModels && model === ALL_MODELS);
    if (!this.#entries) return;
    // After a restart, the rows stay until the history has said which of them it has.
    this.#recent.show([...(earlier ?? this.#recent.entries), ...this.#entries], severalModels);
    this.#recent.sayIfEmpty(this.#whyUnlisted ?? (earlier ? "No request has ended yet." : "Loading…"));
  }
}

new Monitor().run();
