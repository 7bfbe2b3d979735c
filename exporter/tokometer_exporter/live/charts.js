// The four charts. Their figures are the newest, whatever the range, or those of the moment pointed at.

import { Chart } from "./chart.js";
import { Cursor } from "./cursor.js";
import { byId, setText } from "./dom.js";
import { DAY, HOUR, clock, count, day, dotted, mean, minute, percent, roughly, speed } from "./format.js";

const STALE_SECONDS = 2.5;
const NEAR_SHARE = 0.01; // of the range: how close to a start the cursor must be to name it

function speedChart(phase) {
  const readings = [
    { key: `${phase}_tps`, label: "tok/s per user", format: speed, colour: phase },
    { key: `machine_${phase}_tps`, label: "machine", format: speed, colour: "machine" },
  ];
  return new Chart(byId(phase), readings, { least: 10, format: count });
}

function queueChart() {
  const readings = [
    { key: "running", label: "running", format: mean, colour: "decode" },
    { key: "waiting", label: "waiting", format: mean, colour: "queue" },
    { key: "waiting_choices", label: "choices waiting", format: mean },
    { key: "in_flight", label: "in flight", format: mean, colour: "in-flight" },
  ];
  return new Chart(byId("queue"), readings, { least: 1, format: count });
}

function kvChart() {
  const readings = [
    { key: "kv_usage", label: "in use", format: percent, colour: "kv" },
    { key: "kv_tokens", label: "tokens", format: count },
  ];
  return new Chart(byId("kv"), readings, { least: 0.01, format: percent });
}

function when(time, span) {
  if (span <= HOUR) return clock(time);
  return span < DAY ? minute(time) : `${day(time)} ${minute(time)}`;
}

function newest(chart, timelines) {
  for (const { now, span, step, samples } of timelines) {
    const sample = samples.findLast((each) => chart.covers(each));
    if (!sample) continue;
    // A point that is still filling ends now, however long ago its work was done.
    if (step > STALE_SECONDS) return { sample, stale: true, note: when(sample.from, span) };
    const stale = now - sample.to > STALE_SECONDS;
    return { sample, stale, note: stale ? `${roughly(now - sample.to)} ago` : "" };
  }
  return {};
}

function pointedAt(time, { span, samples, known, starts, outages }) {
  const holds = ({ from, to }) => from <= time && time < to;
  const sample = samples.find(holds);
  const at = sample && !sample.idle ? sample.from : time;
  // Without a count of requests, one may be under way that has not been told yet.
  let state = sample?.idle && ("running" in sample || "in_flight" in sample ? "idle" : "nothing told");
  if (!sample && outages.some(holds)) state = byId("outage-key").textContent;
  if (!sample && time < known) state = "no record";
  const start = starts.findLast((each) => Math.abs(each - time) < NEAR_SHARE * span);
  if (start) state = `started ${when(start, span)}`;
  return { sample, note: dotted(when(at, span), state), cursor: time };
}

function showKeys({ now, span, step, starts, outages }) {
  byId("start-key").hidden = !starts.some((time) => time > now - span);
  byId("outage-key").hidden = !outages.some(({ to }) => to > now - span);
  byId("step-key").hidden = step === 1;
  setText(byId("step-key"), `${roughly(step)} means, KV peaks`);
}

export class Charts {
  #kv = kvChart();
  #charts = [speedChart("decode"), speedChart("prefill"), queueChart(), this.#kv];
  #cursor = new Cursor(() => this.#showFigures());
  #timeline;
  #polled;
  #told;

  constructor(told) {
    this.#told = told;
    for (const chart of this.#charts) this.#cursor.attach(chart);
  }

  // The lines are those of `timeline`. The newest figures are looked for first in `polled`.
  draw(timeline, polled, coversSeveralModels) {
    this.#timeline = this.#cursor.timeline = timeline;
    this.#polled = polled;
    for (const chart of this.#charts) {
      chart.offer(this.#told, timeline.samples);
      chart.draw(timeline);
    }
    this.#kv.rename("kv_usage", coversSeveralModels ? "fullest model" : "in use");
    byId("charts").classList.toggle("long", timeline.span >= DAY);
    showKeys(timeline);
    this.#showFigures();
  }

  #showFigures() {
    const { time } = this.#cursor;
    for (const chart of this.#charts) {
      chart.show(
        time === null ? newest(chart, [this.#polled, this.#timeline]) : pointedAt(time, this.#timeline),
      );
    }
  }
}
