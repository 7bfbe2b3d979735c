// How figures and times are written.

export const NONE = "–";
export const [MINUTE, HOUR, DAY] = [60, 3600, 86400];

// Making a formatter costs far more than using one.
const NUMBERS = [0, 1, 2].map(
  (digits) => new Intl.NumberFormat("en", { minimumFractionDigits: digits, maximumFractionDigits: digits }),
);
const fixed = (value, digits) => NUMBERS[digits].format(value);

function dates(options) {
  const formatter = new Intl.DateTimeFormat("en-GB", options);
  return (unixSeconds) => formatter.format(unixSeconds * 1000);
}

export const count = (value) => fixed(value, 0);
export const mean = (value) => fixed(value, Number.isInteger(value) ? 0 : value < 1 ? 2 : 1);
export const speed = (value) => fixed(value, value < 100 ? 1 : 0);
export const orNone = (value, format) => (value === null || value === undefined ? NONE : format(value));
export const countPair = (a, b) =>
  (a ?? b) === undefined ? NONE : `${orNone(a, count)} / ${orNone(b, count)}`;
export const dotted = (...parts) => parts.filter(Boolean).join(" · ");

export const clock = dates({ timeStyle: "medium" });
export const minute = dates({ timeStyle: "short" });
export const day = dates({ day: "numeric", month: "short" });
export const utcDay = dates({ day: "numeric", month: "short", timeZone: "UTC" });
export const isToday = (unixSeconds) =>
  new Date(unixSeconds * 1000).toDateString() === new Date().toDateString();

export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${fixed(share * 100, share > 0 && share < 0.1 ? 1 : 0)}%`;
}

export function duration(seconds) {
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  return seconds < 2 * MINUTE ? `${fixed(seconds, 1)} s` : roughly(seconds);
}

export function roughly(seconds) {
  if (seconds < 2 * MINUTE) return `${count(seconds)} s`;
  if (seconds < 2 * HOUR) return `${count(seconds / MINUTE)} min`;
  return seconds < 2 * DAY ? `${count(seconds / HOUR)} h` : `${count(seconds / DAY)} days`;
}
