// One chart: the lines of a timeline, under the figures of one of its samples.

import { element, setAttributes, setText, svg } from "./dom.js";
import { orNone, roughly } from "./format.js";

const SIZE = 100;
const DENSE_SAMPLES = 150; // more than these need a thinner line

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 5, 6, 8, 10].find((step) => step * power >= value) * power;
}

function canvas(className, ...paths) {
  const node = svg("svg", {
    class: className,
    viewBox: `0 0 ${SIZE} ${SIZE}`,
    preserveAspectRatio: "none",
    "aria-hidden": true,
  });
  node.append(...paths);
  return node;
}

const has = (sample, key) => typeof sample[key] === "number";

// Stretches of samples that follow each other and have a value. Between them the chart has a gap.
function runs(samples, key) {
  const found = [];
  for (const sample of samples.filter((each) => has(each, key))) {
    if (found.at(-1)?.at(-1).to === sample.from) found.at(-1).push(sample);
    else found.push([sample]);
  }
  return found;
}

function withNodes(reading) {
  const name = element("span", reading.colour ? `key ${reading.colour}` : "", reading.label);
  const value = element("strong");
  return {
    ...reading,
    name,
    value,
    node: element("p", "", value, name),
    area: svg("path", { class: `area ${reading.colour}` }),
    line: svg("path", { class: `line ${reading.colour}` }),
  };
}

export class Chart {
  #readings;
  #scale;
  #x = () => 0;
  #outages = svg("path", { class: "outages" });
  #starts = svg("path", { class: "starts" });
  #cursor = svg("path", { class: "cursor" });
  #note = element("span", "note");
  #top = element("span", "scale");
  #start = element("span");
  #untold = element("p", "untold");
  #main; // the reading that a sample must have
  plot = element("div", "plot", this.#top);

  // A reading is {key, label, format, colour}; one without a colour is a figure with no line.
  // The scale is {least, format}: the lowest value for the top of the axis, and how to write it.
  constructor(figure, readings, scale) {
    this.#scale = scale;
    this.#readings = readings.map(withNodes);
    [this.#main] = this.#readings;
    const grid = svg("path", { class: "grid", d: `M0 0H${SIZE}M0 ${SIZE / 2}H${SIZE}M0 ${SIZE}H${SIZE}` });
    const layers = this.#drawn.toReversed().flatMap(({ area, line }) => [area, line]);
    this.plot.append(
      canvas("hatched", this.#outages),
      canvas("", grid, ...layers, this.#starts, this.#cursor),
    );
    this.plot.ariaLabel = `${figure.querySelector("h2").textContent} over time`;
    figure.append(
      this.#note,
      element("div", "readings", ...this.#readings.map(({ node }) => node)),
      this.#untold,
      this.plot,
      setAttributes(element("div", "axis", this.#start, element("span", "", "now")), { "aria-hidden": true }),
    );
  }

  get #drawn() {
    return this.#readings.filter(({ colour }) => colour);
  }

  // What it shows, for a screen reader.
  get spoken() {
    const figures = this.#readings
      .filter(({ node }) => !node.hidden)
      .map(({ value, name }) => `${value.textContent} ${name.textContent}`);
    return [this.#note.textContent || "now", ...figures].join(", ");
  }

  // Whether the sample has this chart's main figure.
  covers(sample) {
    return has(sample, this.#main.key);
  }

  // Keeps the readings that are told now, or that a sample has. With none, the note takes the plot's place.
  offer({ keys, note }, samples) {
    const shown = this.#readings.filter(({ key }) => keys.has(key) || samples.some((each) => has(each, key)));
    this.#main = shown.find(({ key }) => keys.has(key)) ?? shown[0] ?? this.#readings[0];
    for (const reading of this.#readings) reading.node.hidden = !shown.includes(reading);
    if (!shown.length && !note) this.#main.node.hidden = false; // a dash, until more is known
    setText(this.#untold, shown.length ? "" : note);
  }

  rename(key, label) {
    setText(this.#readings.find((reading) => reading.key === key).name, label);
  }

  draw({ now, span, samples: all, starts, outages }) {
    const samples = all.filter(({ from, to }) => from < to && to > now - span);
    const values = this.#drawn.flatMap(({ key }) => samples.map((sample) => sample[key] ?? 0));
    const top = roundUp(Math.max(this.#scale.least, ...values));
    const x = (time) => Math.max(0, SIZE * (1 - (now - time) / span)).toFixed(2);
    const y = (value) => (SIZE * (1 - value / top)).toFixed(2);
    const trace = (path, parts, shape) => path.setAttribute("d", parts.map(shape).join(""));

    for (const { key, area, line } of this.#drawn) {
      const stretches = runs(samples, key).map((run) => ({
        start: x(run[0].from),
        level: y(run[0][key]),
        steps: run.map((sample) => `V${y(sample[key])}H${x(sample.to)}`).join(""),
      }));
      trace(line, stretches, ({ start, level, steps }) => `M${start} ${level}${steps}`);
      trace(area, stretches, ({ start, steps }) => `M${start} ${SIZE}${steps}V${SIZE}Z`);
    }
    trace(this.#outages, outages, ({ from, to }) => `M${x(from)} 0H${x(to)}V${SIZE}H${x(from)}Z`);
    trace(
      this.#starts,
      starts.filter((time) => time > now - span),
      (time) => `M${x(time)} 0V${SIZE}`,
    );
    this.plot.classList.toggle("dense", samples.length > DENSE_SAMPLES);
    setText(this.#top, this.#scale.format(top));
    setText(this.#start, `${roughly(span)} ago`);
    this.#x = x;
  }

  // `cursor` is the time pointed at, if any. A `stale` sample is greyed.
  show({ sample, note = "", stale = false, cursor = null }) {
    this.#cursor.setAttribute("d", cursor === null ? "" : `M${this.#x(cursor)} 0V${SIZE}`);
    setText(this.#note, note);
    for (const { key, format, value } of this.#readings) {
      setText(value, orNone(sample?.[key], format));
      value.classList.toggle("past", stale || !sample || !has(sample, key));
    }
  }
}
