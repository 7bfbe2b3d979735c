// The word in the corner on how the server is.

import { byId, setText } from "./dom.js";
import { percent } from "./format.js";

// The progress is apart from the text, which a screen reader reads out at each change.
export function showStatus(text, tone, progress = 0) {
  setText(byId("status-text"), text);
  setText(byId("status-progress"), progress ? ` ${percent(progress)}` : "");
  byId("status").className = tone;
}

export function showHealth({ status, progress, loading = {} }) {
  const [load] = Object.entries(loading);
  if (status !== "ok") showStatus(status[0].toUpperCase() + status.slice(1), "wait", progress);
  else if (load) showStatus(`Loading ${load[0]}`, "wait", load[1]);
  else showStatus("Serving", "good");
}
