const fixed = (value, digits) =>
  value.toLocaleString("en", { minimumFractionDigits: digits, maximumFractionDigits: digits });

export const count = (value) => fixed(value, 0);
export const speed = (value) => fixed(value, value < 100 ? 1 : 0);
export const percent = (share) => `${fixed(share * 100, share > 0 && share < 0.1 ? 1 : 0)}%`;
export const clock = (unixSeconds) => new Date(unixSeconds * 1000).toLocaleTimeString("en-GB");

export function duration(seconds) {
  if (seconds < 1) return `${count(seconds * 1000)} ms`;
  if (seconds < 120) return `${fixed(seconds, 1)} s`;
  if (seconds < 7200) return `${count(seconds / 60)} min`;
  return seconds < 172800 ? `${count(seconds / 3600)} h` : `${count(seconds / 86400)} days`;
}
