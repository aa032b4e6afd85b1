// Asks the admin API once a second, and shows what changed in between.

import { bandwidth, count, duration, increase, traffic, visible } from "./figures.js";
import { Plot } from "./plot.js";
import { Table, element } from "./tables.js";

const INTERVAL_MS = 1000;
const TIMEOUT_MS = 10000;
const TOKEN = "rocewell-token";
const BADGES = { ok: ["Healthy", "good"], degraded: ["Degraded", "warn"], down: ["Down", "bad"] };

const find = (selector) => document.querySelector(selector);
const byDirection = { series: ["read", "write"], headline: "total" };
const plots = {
  iops: new Plot(find("#iops"), { ...byDirection, format: count, floor: 100 }),
  bandwidth: new Plot(find("#bandwidth"), { ...byDirection, format: bandwidth, floor: 1e6 }),
  latency: new Plot(find("#latency"), { series: ["mean", "p99"], headline: "mean", format: duration, floor: 1e4 }),
};
const tables = {
  volumes: new Table(find("#volumes"), { hasFilter: true }),
  buckets: new Table(find("#buckets"), { hasFilter: true }),
  keys: new Table(find("#keys"), { hasFilter: true }),
  connections: new Table(find("#connections"), { hasFilter: true }),
  cores: new Table(find("#cores"), { hasFilter: false }),
  transports: new Table(find("#transports"), { hasFilter: false }),
};

class Unauthorized extends Error {}

// Whether the appliance answers without the token, which then only adds the names of hosts.
const isTokenOptional = /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname);

async function get(route) {
  const token = sessionStorage.getItem(TOKEN);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  const response = await fetch(`api/v1/${route}`, { headers, cache: "no-store", signal: AbortSignal.timeout(TIMEOUT_MS) });
  if (response.status === 401) throw new Unauthorized();
  if (!response.ok) throw new Error(`status ${response.status}`);
  return response.json();
}

function setHealth(text, mood) {
  Object.assign(find("#health"), { textContent: text, className: `badge ${mood}` });
}

// Rows keep their order among the busy and among the idle, so that they do not jump about.
const busyFirst = (rows) => rows.sort((one, other) => (other.iops.total > 0) - (one.iops.total > 0));

function showStatus(status) {
  setHealth(...BADGES[status.health]);
  find("#about").textContent = `${status.version} on ${location.host}`;
  find("#show-names").hidden = !status.names_withheld;
  const notices = [...status.problems.map(({ resource, cause, cure }) => `${resource}: ${cause}; ${cure}`), ...status.notices];
  find("#notices").replaceChildren(...notices.map((notice) => element("li", "", visible(notice))));
}

function showStats(status, before, after) {
  const seconds = (after.time_nanoseconds - before.time_nanoseconds) / 1e9 || 1;
  const trafficOf = (pairs) => traffic(pairs, seconds, after.latency_bounds_nanoseconds);
  const volumePair = (name) => [before.volumes[name]?.commands, after.volumes[name]?.commands];
  const all = trafficOf([...Object.keys(after.volumes).map(volumePair), [before.s3.commands, after.s3.commands]]);
  for (const [name, plot] of Object.entries(plots)) {
    plot.add(after.time_nanoseconds / 1e9, before === after ? {} : all[name]);
  }

  tables.volumes.show(busyFirst(status.volumes.map((volume) => ({ ...volume, ...trafficOf([volumePair(volume.name)]) }))));

  for (const list of ["buckets", "keys"]) {
    const row = ([name, each]) => ({ name, ...each, ...trafficOf([[before.s3[list][name]?.commands, each.commands]]) });
    const rows = Object.entries(after.s3[list]).map(row);
    find(`#${list}`).hidden = rows.length === 0;
    tables[list].show(busyFirst(rows));
  }

  const earlier = new Map(before.connections.map(({ id, commands }) => [id, commands]));
  const exports = new Map(status.exports.map(({ nqn, name }) => [nqn, name]));
  const connections = after.connections.map((connection) => ({
    ...connection,
    export: exports.get(connection.subsystem) ?? connection.subsystem,
    ...trafficOf([[earlier.get(connection.id), connection.commands]]),
  }));
  tables.connections.show(busyFirst(connections));

  const cores = Object.entries(after.cores).map(([cpu, counters]) => {
    const rate = ([name, value]) => [name, increase(before.cores[cpu]?.[name], value) / seconds];
    const rates = Object.fromEntries(Object.entries(counters).map(rate));
    return { cpu, ...rates, busy: Math.min(1, rates.busy_nanoseconds / 1e9) };
  });
  tables.cores.show(cores);

  const transports = Object.entries(after.transports).map(([name, counters]) => {
    const drops = Object.entries(counters).filter(([counter, value]) => counter.startsWith("dropped_") && value);
    const described = drops.map(([counter, value]) => `${count(value)} ${counter.split("_").slice(1).join(" ")}`);
    return { name, ...counters, drops: described.join(", ") || null };
  });
  tables.transports.show(transports);
}

function askForToken() {
  find("#refusal").textContent = sessionStorage.getItem(TOKEN) ? "That is not the token." : "";
  sessionStorage.removeItem(TOKEN);
  find("#sign-in").hidden = false;
  find("#token").focus();
}

function lock() {
  setHealth("Locked", "warn");
  find("main").hidden = true;
  askForToken();
}

async function refresh(before) {
  let after = null;
  try {
    const hadToken = sessionStorage.getItem(TOKEN);
    const status = await get("status");
    if (hadToken && status.names_withheld) askForToken();
    after = await get("stats");
    find("main").hidden = false;
    showStatus(status);
    showStats(status, before && before.dataplane === after.dataplane ? before : after, after);
  } catch (error) {
    if (error instanceof Unauthorized) return lock();
    // Another user of this machine could take the port while the appliance is away.
    if (isTokenOptional) sessionStorage.removeItem(TOKEN);
    console.error(error);
    setHealth("Unreachable", "bad");
  }
  find("main").classList.toggle("stale", !after);
  setTimeout(refresh, INTERVAL_MS, after);
}

find("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  // A header can hold only such characters, and so can a token.
  sessionStorage.setItem(TOKEN, find("#token").value.trim().replace(/[^!-~]/g, "?") || "?");
  [find("#token").value, find("#sign-in").hidden] = ["", true];
  if (find("main").hidden) refresh(null);
});

find("#show-names").addEventListener("click", askForToken);

refresh(null);
