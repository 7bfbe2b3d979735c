// What the charts draw. A timeline is {now, span, step, samples, known, starts, outages}, in seconds.
// A sample or an outage is {from, to}, and a sample also has the figures of a point of /v1/history/series.

// The last moments may not have been written yet, so no point there does not mean idle.
const UNWRITTEN_SECONDS = 3;

// Of a point, or of the `requests` of /v1/stats. It stands in where running and waiting are not told apart.
export const inFlight = ({ active, running }) => (Number.isFinite(running) ? null : active);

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

// `stats` is of the server that answered, which is up however long ago it last wrote.
// `idle` has the figures of a stretch with no point, and `down` the stretches when a watched engine was down.
export function fromSeries({ now, step, points, servers, kept_since: keptSince }, span, stats, idle, down) {
  const instance = stats.instance_id;
  const since = now - span;
  const known = Math.max(since, keptSince); // before that, a server may well have run and been busy
  const busy = points.map((point) => ({
    ...point,
    in_flight: inFlight(point),
    from: point.time,
    to: Math.min(point.time + step, now),
  }));
  const lives = servers.map((server) => ({
    from: server.started_at,
    to: server.instance_id === instance ? now : server.seen_at,
  }));
  // The history knows of a watcher only once it has met a model.
  if (stats.watch && !servers.some((server) => server.instance_id === instance))
    lives.push({ from: now - stats.uptime_s, to: now });
  const outages = [...uncovered(lives, known, now), ...down];
  const gaps = uncovered([...busy, ...outages], known, now - UNWRITTEN_SECONDS);
  const quiet = gaps.map((gap) => ({ ...gap, ...idle, idle: true }));
  return {
    now,
    span,
    step,
    samples: [...busy, ...quiet].sort((a, b) => a.from - b.from),
    known,
    starts: lives.map(({ from }) => from).filter((time) => time > since),
    outages,
  };
}
