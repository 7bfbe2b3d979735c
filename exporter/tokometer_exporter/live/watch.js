// What the page says of a watched engine: which it is, how it is watched, and whose clock times it.

import { byId, setText } from "./dom.js";
import { dotted } from "./format.js";
import { showStatus } from "./status.js";

const NOT_FOUND = "unknown";
const ENGINES = new Map([
  [NOT_FOUND, "Engine not found yet"],
  ["other", "Unrecognised engine"],
  ["fastflowlm", "FastFlowLM"],
  ["freetoken", "FreeToken"],
  ["ollama", "Ollama"],
  ["tokometer", "Tokometer"],
  ["vllm", "vLLM"],
]);
const WAYS = {
  poll: { how: "watched by polls", source: "counters" },
  log: { how: "watched through its log", source: "log" },
  proxy: { how: "watched through a proxy", source: "replies" },
};
const CLOCKS = {
  engine: "times are the engine's own",
  watcher: "times are the watcher's, so prefill includes any queue",
  both: "some times are the engine's own, and some the watcher's",
};
// The page's words that differ, by element.
const WORDS = {
  server: { "start-key": "server started", "outage-key": "not running" },
  watcher: { "start-key": "watch began", "outage-key": "down or unwatched" },
};

export const engineName = (engine) => ENGINES.get(engine) ?? engine;

// Why the lists of requests stay empty, or null if they need not.
export function whyUnlisted({ watch }) {
  if (!watch || watch.lists_requests) return null;
  if (watch.engine === NOT_FOUND) return "The engine has not answered yet."; // it may turn out to list them
  return "A poll of this engine shows no single requests.";
}

// What stands in a chart that has no figure. Before the first poll or request it is too soon to say.
export function untoldNote({ watch, requests }) {
  const heard = watch.way === "poll" ? Object.keys(requests).length : requests.completed;
  return heard ? `Not in the engine's ${WAYS[watch.way].source}` : "";
}

// Call it with our own server's stats too: it may have taken a watcher's place.
export function showWatch(stats) {
  const { watch } = stats;
  document.body.classList.toggle("watching", Boolean(watch));
  for (const [id, text] of Object.entries(watch ? WORDS.watcher : WORDS.server)) setText(byId(id), text);
  byId("totals").ariaLabel = watch ? "Since the watch began" : "Since the server started";
  byId("watch").hidden = !watch;
  byId("unlisted").hidden = !whyUnlisted(stats) || watch.engine === NOT_FOUND;
  showFault(watch?.fault);
  if (!watch) return;
  setText(byId("engine"), `${engineName(watch.engine)} ${watch.version ?? ""}`.trim());
  setText(byId("way"), dotted(WAYS[watch.way].how, watch.engine !== NOT_FOUND && CLOCKS[watch.timed_by]));
  if (watch.up === undefined) showStatus("Following the log", ""); // which does not say if the engine is up
  else if (watch.up) showStatus("Engine up", "good");
  else showStatus("Engine down", "bad");
}

export function showFault(fault) {
  setText(byId("engine-fault"), fault ? `The engine is down: ${fault}.` : "");
}
