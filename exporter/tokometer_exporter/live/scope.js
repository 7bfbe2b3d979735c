// The range and the model that the charts, the slowest requests and the depth table cover.
// The choice is kept in the address, so it survives a reload and can be passed on.

import { byId, element, setAttributes } from "./dom.js";
import { DAY, HOUR, MINUTE } from "./format.js";

// `refresh` is the seconds between reads. A long range costs the server more, and changes less.
const RANGES = [
  { id: "2m", label: "2 min", name: "2 minutes", seconds: 2 * MINUTE, refresh: 1 },
  { id: "15m", label: "15 min", name: "15 minutes", seconds: 15 * MINUTE, refresh: 5 },
  { id: "1h", label: "1 h", name: "hour", seconds: HOUR, refresh: 15 },
  { id: "6h", label: "6 h", name: "6 hours", seconds: 6 * HOUR, refresh: MINUTE },
  { id: "24h", label: "24 h", name: "24 hours", seconds: DAY, refresh: 4 * MINUTE },
  { id: "7d", label: "7 d", name: "7 days", seconds: 7 * DAY, refresh: 10 * MINUTE },
  { id: "30d", label: "30 d", name: "30 days", seconds: 30 * DAY, refresh: 10 * MINUTE },
];
export const [SHORTEST] = RANGES;
export const ALL_MODELS = "";

export class Scope extends EventTarget {
  #ranges = byId("ranges");
  #models = byId("scope-model");
  #buttons = new Map();
  range;
  model;

  constructor() {
    super();
    const query = new URLSearchParams(location.search);
    this.range = RANGES.find(({ id }) => id === query.get("range")) ?? SHORTEST;
    this.model = query.get("model") ?? ALL_MODELS;
    for (const range of RANGES) {
      const button = setAttributes(element("input"), { type: "radio", name: "range", value: range.id });
      button.checked = range === this.range;
      button.addEventListener("change", () => this.#choose(range, this.model));
      this.#buttons.set(range, button);
      this.#ranges.append(element("label", "", button, range.label));
    }
    this.#models.addEventListener("change", () => this.#choose(this.range, this.#models.value));
  }

  offerModels(names) {
    const values = [ALL_MODELS, ...names];
    if (values.join("\n") === [...this.#models.options].map(({ value }) => value).join("\n")) return;
    this.#models.replaceChildren(...values.map((value) => new Option(value || "All models", value)));
    this.#models.hidden = names.length < 2;
    if (!values.includes(this.model)) this.#choose(this.range, ALL_MODELS);
    this.#models.value = this.model;
  }

  // Without a history there is only the shortest range. The choice is kept for when it is back.
  offerRanges(all) {
    for (const [range, button] of this.#buttons) {
      button.disabled = !all && range !== SHORTEST;
      button.checked = range === (all ? this.range : SHORTEST);
    }
  }

  #choose(range, model) {
    this.range = range;
    this.model = model;
    const address = new URL(location);
    for (const [name, value] of Object.entries({ range: range === SHORTEST ? "" : range.id, model })) {
      if (value) address.searchParams.set(name, value);
      else address.searchParams.delete(name);
    }
    history.replaceState(null, "", address);
    this.dispatchEvent(new Event("change"));
  }
}
