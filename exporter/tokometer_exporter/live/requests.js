// A card that lists requests. A row is made once and never moved, so it keeps its focus and stays open.

import { causeKeys } from "./causes.js";
import { setText } from "./dom.js";
import { RequestRow } from "./request.js";

export const SHOWN_REQUESTS = 30;
const SHORTEST_SCALE_SECONDS = 0.001;

export class RequestList {
  #list;
  #legend;
  #empty;
  #api;
  #rank;
  #rows = new Map(); // by id, in the order shown

  // The entry with the highest `rank` comes first.
  constructor(card, api, rank) {
    this.#list = card.querySelector("ol");
    this.#legend = card.querySelector(".legend");
    this.#empty = card.querySelector(".empty");
    this.#api = api;
    this.#rank = rank;
  }

  get entries() {
    return [...this.#rows.values()].map(({ entry }) => entry);
  }

  // What stands in for the list while it has no rows.
  sayIfEmpty(text) {
    setText(this.#empty, text);
  }

  clear(text) {
    this.#rows.clear();
    this.#list.replaceChildren();
    this.#legend.replaceChildren();
    this.sayIfEmpty(text);
  }

  // An entry may be given twice. `severalModels` is whether the page knows of several.
  show(entries, severalModels) {
    const inUse = [...this.#rows.values()].filter((row) => row.inUse);
    const best = this.#ordered(entries).slice(0, SHOWN_REQUESTS);
    const shown = this.#ordered([...best, ...inUse.map(({ entry }) => entry)]);
    const longest = Math.max(SHORTEST_SCALE_SECONDS, ...shown.map(({ seconds = 0 }) => seconds));
    const namesModel = severalModels || new Set(shown.map(({ model }) => model)).size > 1;
    this.#holdStill(inUse, () => {
      this.#place(shown);
      for (const row of this.#rows.values()) row.update(longest, namesModel);
      this.#showKeys(causeKeys(shown, longest));
    });
  }

  #ordered(entries) {
    // A request's time may differ a little between the routes, so a row keeps the entry it was made from.
    const unique = new Map(entries.map((entry) => [entry.id, this.#rows.get(entry.id)?.entry ?? entry]));
    return [...unique.values()].sort((a, b) => this.#rank(b) - this.#rank(a) || a.id.localeCompare(b.id));
  }

  #place(entries) {
    const rows = new Map(
      entries.map((each) => [each.id, this.#rows.get(each.id) ?? new RequestRow(each, this.#api)]),
    );
    for (const [id, { node }] of this.#rows) if (!rows.has(id)) node.remove();
    let next = this.#list.firstChild;
    for (const { node } of rows.values()) {
      if (node === next) next = node.nextSibling;
      else this.#list.insertBefore(node, next);
    }
    this.#rows = rows;
  }

  #showKeys(keys) {
    const text = keys.map((key) => key.textContent).join("");
    if (text !== this.#legend.textContent) this.#legend.replaceChildren(...keys);
  }

  // Scrolls so that new rows do not push away one that is open, or that the keyboard is on.
  #holdStill(inUse, change) {
    const view = this.#list.getBoundingClientRect();
    const read = inUse.find(({ node }) => {
      const { top, bottom } = node.getBoundingClientRect();
      return bottom > view.top && top < view.bottom && node.querySelector("[open], :focus-visible");
    });
    const before = read?.node.getBoundingClientRect().top;
    change();
    if (read) this.#list.scrollTop += read.node.getBoundingClientRect().top - before;
  }
}
