// Speed against depth, the mean number of tokens in a request's context, for each model.

import { byId, element, heading, segment, setAttributes, setText } from "./dom.js";
import { DAY, count, orNone, speed, utcDay } from "./format.js";

const FIRST_BAND = 256;
const LAST_BAND = 131072;
const KILO = 1024;

const tokens = (depth) => (depth < KILO ? count(depth) : `${depth / KILO}k`);

function band(depth) {
  return depth >= LAST_BAND ? `${tokens(depth)} up` : `${tokens(depth)}–${tokens(2 * depth || FIRST_BAND)}`;
}

// A report is of whole UTC days. These are the ones that a range reaches into.
export function daysOf(seconds, now) {
  const days = Math.floor(now / DAY) - Math.floor((now - seconds) / DAY) + 1;
  const label =
    days === 1 ? `${utcDay(now)}, the whole day` : `${utcDay(now - seconds)} to ${utcDay(now)}, whole days`;
  return { days, label: `${label} (UTC), all setups` };
}

function meter(value, fastest, colour, className = "") {
  const bar = element("span", "bar", ...(value ? [segment(colour, value / fastest)] : []));
  return element("td", className, element("span", "meter", element("span", "", orNone(value, speed)), bar));
}

// Each model's bars have their own scale: the shape is what they show. Decode alone comes first, since the
// speed of all requests depends as much on how many ran together.
function modelRows(model, rows) {
  const fastest = (...keys) => Math.max(...rows.flatMap((row) => keys.map((key) => row[key] ?? 0)));
  const decode = fastest("decode_tps_alone", "decode_tps");
  const prefill = fastest("prefill_tps");
  const bands = rows
    .toSorted((a, b) => a.depth - b.depth)
    .map((row) =>
      element(
        "tr",
        "",
        heading("row", band(row.depth)),
        meter(row.decode_tps_alone, decode, "decode", "alone"),
        meter(row.decode_tps, decode, "shared"),
        meter(row.prefill_tps, prefill, "prefill"),
        element("td", "requests-count", count(row.requests)),
      ),
    );
  const title = setAttributes(heading("rowgroup", model), { colspan: 5 });
  return element("tbody", "", element("tr", "", title), ...bands);
}

export class DepthTable {
  #table = byId("depth").querySelector("table");
  #empty = byId("depth").querySelector(".empty");
  #shown = "";

  sayIfEmpty(text) {
    setText(this.#empty, text);
  }

  clear(text) {
    this.show([], "");
    this.sayIfEmpty(text);
  }

  show(rows, days) {
    setText(byId("depth-days"), days);
    this.sayIfEmpty("No request ran in that time.");
    const measured = rows.filter((row) => row.decode_tps || row.prefill_tps);
    if (JSON.stringify(measured) === this.#shown) return;
    this.#shown = JSON.stringify(measured);
    const models = [...new Set(measured.map(({ model }) => model))];
    const groups = models.map((name) =>
      modelRows(
        name,
        measured.filter(({ model }) => model === name),
      ),
    );
    this.#table.replaceChildren(this.#table.tHead, ...groups);
    byId("depth-rows").hidden = !groups.length;
    this.#empty.hidden = Boolean(groups.length);
  }
}
