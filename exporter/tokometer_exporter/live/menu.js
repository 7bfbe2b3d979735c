// The chat's choice of a model: those of /v1/stats that can chat, by what /v1/models says of them.

import { byId } from "./dom.js";

const TIMEOUT_MS = 5000;
const SERVER_ERROR = 500;

export class ModelMenu {
  #select = byId("chat-model");
  #names = [];
  #first;
  #abilities = new Map(); // by name
  #askedFor = null; // the state of the server for which /v1/models was last read
  #key;
  #onChange;

  constructor(key, onChange) {
    this.#key = key;
    this.#onChange = onChange;
    this.#select.addEventListener("change", onChange);
  }

  // Empty until the models are known, which leaves the choice to the server.
  get chosen() {
    return this.#select.value;
  }

  get hasSeveral() {
    return this.#select.length > 1;
  }

  get noneCanChat() {
    return this.#names.length > 0 && this.#select.length === 0;
  }

  get readsPictures() {
    return this.#can(this.chosen, "vision");
  }

  // Call it with each answer of /v1/stats.
  follow({ instance_id: instance, model, models }) {
    this.#names = Object.keys(models);
    this.#first = model?.id;
    this.#fill();
    const state = JSON.stringify([instance, this.#names.map((name) => [name, models[name].loaded])]);
    if (state === this.#askedFor) return;
    this.#askedFor = state;
    this.ask();
  }

  // Without the API key this learns nothing, and does not ask for it: a visitor may only want the charts.
  async ask() {
    try {
      const response = await this.#key.fetchQuietly("v1/models", { signal: AbortSignal.timeout(TIMEOUT_MS) });
      if (response.status >= SERVER_ERROR) this.#askedFor = null;
      if (!response.ok) return;
      const { data } = await response.json();
      this.#abilities = new Map(data.map(({ id, abilities }) => [id, abilities]));
    } catch {
      this.#askedFor = null; // the next poll tries again
    }
    this.#fill();
  }

  // Where nothing is known, the server judges.
  #can(name, ability) {
    return this.#abilities.get(name)?.includes(ability) ?? true;
  }

  #fill() {
    const names = this.#names.filter((name) => this.#can(name, "completion"));
    if (names.join() !== [...this.#select.options].map(({ value }) => value).join()) {
      const chosen = names.includes(this.chosen) ? this.chosen : this.#first;
      this.#select.replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
      this.#select.hidden = !this.hasSeveral;
    }
    this.#onChange();
  }
}
