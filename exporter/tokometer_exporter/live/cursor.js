// The moment that a mouse, a finger or the arrow keys point at. All the charts share it.

import { setAttributes } from "./dom.js";

const SNAP_SHARE = 0.01; // of the chart's width: one sample of a long range is narrower than a pixel
const KEY_STEPS = { ArrowLeft: -1, ArrowDown: -1, ArrowRight: 1, ArrowUp: 1, PageDown: -10, PageUp: 10 };

const middle = ({ from, to }) => (from + to) / 2;
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);

export class Cursor {
  #onMove;
  #share = null; // a pointer stays where it is while the chart moves under it
  #time = null; // the keys stay with their sample
  timeline;

  constructor(onMove) {
    this.#onMove = onMove;
  }

  // Null if nothing is pointed at.
  get time() {
    const { now, span } = this.timeline;
    if (this.#share === null) return this.#time === null ? null : Math.max(this.#time, now - span);
    const time = now - (1 - this.#share) * span;
    const distance = (stop) => Math.abs(stop - time);
    const near = this.#stops(({ idle }) => !idle).filter((stop) => distance(stop) < SNAP_SHARE * span);
    return near.sort((a, b) => distance(a) - distance(b))[0] ?? time;
  }

  attach(chart) {
    const { plot } = chart;
    setAttributes(plot, { role: "slider", tabindex: 0, "aria-valuenow": 100 });
    const point = (event) => {
      const { left, width } = plot.getBoundingClientRect();
      this.#move(clamp((event.clientX - left) / width, 0, 1), null);
    };
    // Only on a key: a value that changed with each poll would be read out each second.
    const speak = () => {
      const { now, span } = this.timeline;
      const position = Math.round(100 * (1 - (now - (this.time ?? now)) / span));
      setAttributes(plot, { "aria-valuenow": position, "aria-valuetext": chart.spoken });
    };
    plot.addEventListener("pointerdown", point);
    plot.addEventListener("pointermove", point);
    plot.addEventListener("pointerleave", ({ pointerType }) => {
      if (pointerType !== "touch") this.#move(null, null); // a tap holds until the next one elsewhere
    });
    plot.addEventListener("pointercancel", () => this.#move(null, null));
    plot.addEventListener("blur", () => this.#move(this.#pointerIsOnAChart ? this.#share : null, null));
    plot.addEventListener("focus", speak);
    plot.addEventListener("keydown", (event) => {
      const time = this.#afterKey(event.key, chart);
      if (time === undefined || event.altKey || event.metaKey || event.ctrlKey) return;
      event.preventDefault();
      this.#move(null, time);
      speak();
    });
  }

  get #pointerIsOnAChart() {
    return Boolean(document.querySelector(".plot:hover"));
  }

  #stops(wanted) {
    const { now, span, samples } = this.timeline;
    return samples
      .filter(wanted)
      .map(middle)
      .filter((time) => time > now - span);
  }

  // The time that the key leads to: null for now, and undefined for a key that does nothing here.
  #afterKey(key, chart) {
    const stops = this.#stops((sample) => chart.covers(sample));
    if (key === "End" || key === "Escape") return null;
    if (key === "Home") return stops[0] ?? null;
    const steps = KEY_STEPS[key];
    if (!steps) return undefined;
    const from = this.time ?? Infinity;
    if (steps > 0) return stops.filter((time) => time > from)[steps - 1] ?? null;
    return stops.filter((time) => time < from).at(steps) ?? stops[0] ?? null;
  }

  #move(share, time) {
    this.#share = share;
    this.#time = time;
    this.#onMove();
  }
}
