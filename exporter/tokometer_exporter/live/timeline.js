// What the charts draw. A timeline is {now, span, step, samples, known, starts, outages}, in seconds.
// A sample or an outage is {from, to}, and a sample also has the figures of a point of /v1/history/series.

// The last moments may not have been written yet, so no point there does not mean idle.
const UNWRITTEN_SECONDS = 3;
const IDLE = { idle: true, running: 0, waiting: 0, waiting_choices: 0, kv_usage: 0, kv_tokens: 0 };

export const emptyTimeline = (now, span) => ({
  now,
  span,
  step: 1,
  samples: [],
  known: 0,
  starts: [],
  outages: [],
});

// The parts of from..to that none of the stretches covers. They may overlap: servers can share a history.
function uncovered(stretches, from, to) {
  const gaps = [];
  let reached = from;
  for (const stretch of stretches.toSorted((a, b) => a.from - b.from)) {
    gaps.push({ from: reached, to: Math.min(stretch.from, to) });
    reached = Math.max(reached, stretch.to);
  }
  return [...gaps, { from: reached, to }].filter((gap) => gap.from < gap.to);
}

// `instance` is the server that answered, which is up however long ago it last wrote.
export function fromSeries({ now, step, points, servers, kept_since: keptSince }, span, instance) {
  const since = now - span;
  const known = Math.max(since, keptSince); // before that, a server may well have run and been busy
  const busy = points.map((point) => ({ ...point, from: point.time, to: Math.min(point.time + step, now) }));
  const lives = servers.map((server) => ({
    from: server.started_at,
    to: server.instance_id === instance ? now : server.seen_at,
  }));
  const outages = uncovered(lives, known, now);
  const idle = uncovered([...busy, ...outages], known, now - UNWRITTEN_SECONDS);
  return {
    now,
    span,
    step,
    samples: [...busy, ...idle.map((gap) => ({ ...gap, ...IDLE }))].sort((a, b) => a.from - b.from),
    known,
    starts: lives.map(({ from }) => from).filter((time) => time > since),
    outages,
  };
}
