// The parts of the page that come from /v1/history, and what it says when there is none.

import { ApiError } from "./api.js";
import { DepthTable, daysOf } from "./depth.js";
import { byId, setText } from "./dom.js";
import { Feed } from "./feed.js";
import { HOUR } from "./format.js";
import { RequestList, SHOWN_REQUESTS } from "./requests.js";
import { ALL_MODELS } from "./scope.js";
import { emptyTimeline, fromSeries } from "./timeline.js";
import { whyUnlisted } from "./watch.js";

const TIMEOUT_MS = 30000;
const RETRY_SECONDS = 5;
// The least seconds between two reads, however short the range.
const SLOWEST_SECONDS = 5;
const DEPTH_SECONDS = 15;

const WITHOUT = "The charts show only what this tab has seen.";
const NO_DEPTHS = "No request in that time told its depth and speed.";
const LOADING = "Loading…";

const localNow = () => Date.now() / 1000;
const sentence = (text) => (text.endsWith(".") ? text : `${text}.`);

export class History {
  #api;
  #scope;
  #told;
  #onChange;
  #stats = null;
  #latest = []; // the entries of /v1/requests
  #keptModels = [];
  #state = "unknown"; // then "on", "off" or "unavailable"
  #timeline = null;
  #clockOffset = 0; // the server's clock, less the browser's
  #slowest;
  #hasSlowest = false; // for this scope
  #depth = new DepthTable();
  #feeds = {
    series: new Feed({
      read: () => this.#read("/series", { last: this.#scope.range.seconds, model: this.#scope.model }),
      show: (series) => this.#takeSeries(series),
      fail: (error) => this.#loseSeries(error),
    }),
    earlier: new Feed({
      read: () => this.#read("", { order: "newest", limit: SHOWN_REQUESTS }),
      show: ({ entries }) => this.#takeEarlier(entries),
      fail: () => this.#takeEarlier(this.earlier ?? []),
    }),
    slowest: new Feed({
      read: () => this.#readSlowest(),
      show: ({ entries }) => this.#showSlowest(entries),
      fail: (error) => this.#slowest.sayIfEmpty(reason(error)),
    }),
    depth: new Feed({
      read: () => this.#readDepth(),
      show: ({ rows, label }) => this.#showDepth(rows, label),
      fail: (error) => this.#depth.sayIfEmpty(reason(error)),
      isEmpty: ({ rows }) => !rows.length,
    }),
  };

  // The last requests in the history, which has those from before a restart. Null until they are known.
  earlier = null;

  constructor(api, scope, told, onChange) {
    this.#api = api;
    this.#scope = scope;
    this.#told = told;
    this.#onChange = onChange;
    this.#slowest = new RequestList(byId("slowest"), api, ({ seconds }) => seconds);
    this.#clear();
    scope.addEventListener("change", () => {
      this.#clear();
      this.#refresh();
      onChange();
    });
  }

  // Null if the server has no history to draw from.
  get timeline() {
    if (this.#missing) return null;
    return { ...(this.#timeline ?? emptyTimeline(0, this.#scope.range.seconds)), now: this.#now };
  }

  // Those that the server has, and those that only the history remembers.
  get models() {
    return [...new Set([...Object.keys(this.#stats?.models ?? {}), ...this.#keptModels])];
  }

  // Call it with each poll that succeeds: it reads whatever is due.
  follow(stats, entries) {
    if (stats.instance_id !== this.#stats?.instance_id) {
      for (const feed of Object.values(this.#feeds)) feed.reset();
      this.earlier = null;
      if (this.#state === "off") this.#state = "unavailable"; // the new server may have one
    }
    this.#stats = stats;
    this.#latest = entries;
    if (this.#hasSlowest) this.#showSlowest(this.#slowest.entries);
    this.#refresh();
  }

  // A poll has failed. What is already shown stays.
  interrupt(why) {
    this.#slowest.sayIfEmpty(why);
    this.#depth.sayIfEmpty(why);
    byId("charts").ariaBusy = false;
    for (const feed of Object.values(this.#feeds)) feed.reset();
  }

  get #missing() {
    return this.#state === "off" || this.#state === "unavailable";
  }

  get #now() {
    return localNow() + this.#clockOffset;
  }

  #read(path, parameters) {
    return this.#api.read(`v1/history${path}`, parameters, TIMEOUT_MS);
  }

  #refresh() {
    if (!this.#stats || this.#state === "off" || document.hidden) return;
    const { refresh } = this.#scope.range;
    this.#feeds.series.refresh(refresh, RETRY_SECONDS);
    if (this.#state !== "on") return;
    this.#feeds.earlier.refresh(HOUR, RETRY_SECONDS); // later requests come from /v1/requests
    this.#feeds.slowest.refresh(Math.max(refresh, SLOWEST_SECONDS), RETRY_SECONDS);
    this.#feeds.depth.refresh(Math.max(refresh, DEPTH_SECONDS), RETRY_SECONDS);
  }

  #clear() {
    const { series, slowest, depth } = this.#feeds;
    for (const feed of [series, slowest, depth]) feed.reset();
    this.#timeline = null;
    this.#hasSlowest = false;
    this.#slowest.clear(LOADING);
    this.#depth.clear(LOADING);
    setText(byId("slowest-range"), `last ${this.#scope.range.name}`);
    byId("charts").ariaBusy = !this.#missing;
  }

  #setState(state, notice) {
    this.#state = state;
    setText(byId("history-notice"), notice);
    byId("slowest").hidden = byId("depth").hidden = this.#missing;
    byId("charts").ariaBusy = false;
    this.#scope.offerRanges(!this.#missing);
    this.#scope.offerModels(this.models);
    this.#onChange();
  }

  #takeSeries(series) {
    this.#clockOffset = series.now - localNow();
    this.#keptModels = series.models;
    const down = this.#told.outages.map(({ from, to }) => ({
      from: from + this.#clockOffset,
      to: Math.min(to + this.#clockOffset, series.now),
    }));
    this.#timeline = fromSeries(series, this.#scope.range.seconds, this.#stats, this.#told.idle, down);
    this.#setState("on", "");
    this.#refresh();
  }

  #loseSeries(error) {
    if (error instanceof TypeError || error.status === 401) return; // the next poll says what is wrong
    this.earlier ??= [];
    this.#feeds.earlier.reset();
    if (error.code === "history_off") this.#setState("off", `This server keeps no history. ${WITHOUT}`);
    else this.#setState("unavailable", `${reason(error)} ${WITHOUT}`);
  }

  #takeEarlier(entries) {
    this.earlier = entries;
    this.#onChange();
  }

  #readSlowest() {
    const { range, model } = this.#scope;
    return this.#read("", { order: "slowest", last: range.seconds, model, limit: SHOWN_REQUESTS });
  }

  // A long range is read rarely, so the requests that have ended since then come from the polls.
  #showSlowest(entries) {
    const { range, model } = this.#scope;
    const latest = this.#latest
      .filter((entry) => entry.time > this.#now - range.seconds)
      .filter((entry) => model === ALL_MODELS || entry.model === model);
    this.#hasSlowest = true;
    const ended = [...entries, ...latest];
    const timed = ended.filter((entry) => "seconds" in entry);
    this.#slowest.show(timed, this.models.length > 1);
    const none = ended.length ? "No timed request" : "No request";
    this.#slowest.sayIfEmpty(whyUnlisted(this.#stats) ?? `${none} ended in the last ${range.name}.`);
  }

  #showDepth(rows, label) {
    this.#depth.show(rows, label);
    if (this.#stats.watch) this.#depth.sayIfEmpty(whyUnlisted(this.#stats) ?? NO_DEPTHS);
  }

  async #readDepth() {
    const { days, label } = daysOf(this.#scope.range.seconds, this.#now);
    const { rows } = await this.#read("/report", { by: "depth", days, model: this.#scope.model });
    return { rows, label };
  }
}

function reason(error) {
  if (error.code === "history_unavailable") return sentence(error.message);
  const why = error instanceof ApiError ? sentence(error.message) : "No answer came.";
  return `Cannot read the history. ${why}`;
}
