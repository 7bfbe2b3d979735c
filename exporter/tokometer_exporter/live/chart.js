// A chart of the last minutes, under the figures of its newest sample or of the one pointed at.

import { element, setText, svg } from "./dom.js";
import { WINDOW_SECONDS } from "./history.js";

const SHORTEST_SECONDS = 30;
const STALE_SECONDS = 2;
const SIZE = 100;

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value) * power;
}

// Stretches of samples that follow each other and have a value. Between them the chart has a gap.
function runs(samples, key) {
  const found = [];
  for (const sample of samples.filter((each) => each[key] !== null)) {
    if (found.at(-1)?.at(-1).to === sample.from) found.at(-1).push(sample);
    else found.push([sample]);
  }
  return found;
}

export class Chart {
  #readings;
  #scale;
  #samples = [];
  #now = 0;
  #span = SHORTEST_SECONDS;
  #pointer = null;
  #plot = svg("svg", { viewBox: `0 0 ${SIZE} ${SIZE}`, preserveAspectRatio: "none", "aria-hidden": true });
  #cursor = svg("path", { class: "cursor" });
  #note = element("span", "note");
  #top = element("span", "scale");
  #start = element("span");

  // A reading is {key, label, format, colour}; one without a colour is a figure with no line.
  // The scale is {least, format}: the lowest value for the top of the axis, and how to write it.
  constructor(figure, readings, scale) {
    this.#scale = scale;
    this.#readings = readings.map((reading) => ({
      ...reading,
      value: element("strong", "", "–"),
      area: svg("path", { class: `area ${reading.colour}` }),
      line: svg("path", { class: `line ${reading.colour}` }),
    }));
    const grid = svg("path", { class: "grid", d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` });
    const layers = this.#drawn.toReversed().flatMap(({ area, line }) => [area, line]);
    this.#plot.append(grid, ...layers, this.#cursor);
    const figures = this.#readings.map(({ value, label, colour }) =>
      element("p", "", value, element("span", colour ? `key ${colour}` : "", label)),
    );
    figure.append(
      this.#note,
      element("div", "readings", ...figures),
      element("div", "plot", this.#top, this.#plot),
      element("div", "axis", this.#start, element("span", "", "now")),
    );
    this.#plot.addEventListener("pointermove", (event) => {
      const { left, width } = this.#plot.getBoundingClientRect();
      this.#point((event.clientX - left) / width);
    });
    this.#plot.addEventListener("pointerleave", () => this.#point(null));
  }

  get #drawn() {
    return this.#readings.filter(({ colour }) => colour);
  }

  draw(samples, now) {
    this.#samples = samples.filter(({ to }) => to > now - WINDOW_SECONDS);
    this.#now = now;
    // A page that was just opened shows half a minute, and widens as it learns more.
    const known = now - (this.#samples[0]?.from ?? now);
    this.#span = Math.min(WINDOW_SECONDS, Math.max(SHORTEST_SECONDS, known));
    const values = this.#drawn.flatMap(({ key }) => this.#samples.map((sample) => sample[key] ?? 0));
    const top = roundUp(Math.max(this.#scale.least, ...values));
    const x = (time) => Math.max(0, SIZE * (1 - (now - time) / this.#span)).toFixed(2);
    const y = (value) => (SIZE * (1 - value / top)).toFixed(2);

    for (const { key, area, line } of this.#drawn) {
      const stretches = runs(this.#samples, key).map((run) => ({
        start: x(run[0].from),
        level: y(run[0][key]),
        steps: run.map((sample) => `V${y(sample[key])}H${x(sample.to)}`).join(""),
      }));
      line.setAttribute("d", stretches.map(({ start, level, steps }) => `M${start} ${level}${steps}`).join(""));
      area.setAttribute("d", stretches.map(({ start, steps }) => `M${start} ${SIZE}${steps}V${SIZE}Z`).join(""));
    }
    setText(this.#top, this.#scale.format(top));
    setText(this.#start, `${Math.round(this.#span)} s ago`);
    this.#point(this.#pointer);
  }

  #point(share) {
    this.#pointer = share;
    this.#cursor.setAttribute("d", share === null ? "" : `M${share * SIZE} 0V${SIZE}`);
    const time = this.#now - (1 - (share ?? 1)) * this.#span;
    const { key } = this.#readings[0];
    const shown = this.#samples.findLast((sample) => sample[key] !== null && sample.from <= time);
    const age = shown ? this.#now - shown.to : 0;
    setText(this.#note, age > STALE_SECONDS ? `${Math.round(age)} s ago` : "");
    for (const reading of this.#readings) {
      const value = shown?.[reading.key] ?? null;
      setText(reading.value, value === null ? "–" : reading.format(value));
      reading.value.classList.toggle("past", !shown || age > STALE_SECONDS);
    }
  }
}
