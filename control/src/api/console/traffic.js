// Turns the last two readings of the counters into rates.

import { sum } from "./figures.js";
import { store } from "./store.js";

/** @typedef {{read: number, write: number, total: number}} Directions */
/** @typedef {{iops: Directions, bandwidth: Directions, latency: {mean?: number, p99?: number}, errors: number}} Traffic */

/** A counter that went back has started again from zero. */
export const increase = (before = 0, after = 0) => (after >= before ? after - before : after);

/** @param {[Stats, Stats]} readings */
export const secondsBetween = ([before, after]) => (after.time_nanoseconds - before.time_nanoseconds) / 1e9 || 1;

/**
 * The sum over what `pick` takes from a reading, by name. It is null while the figures are not current.
 * @type {(pick: (stats: Stats) => [string | number, Counted | undefined][]) => Traffic | null}
 */
export function traffic(pick) {
  if (!store.readings) return null;
  const [seconds, bounds] = [secondsBetween(store.readings), store.readings[1].latency_bounds_nanoseconds];
  const earlier = new Map(pick(store.readings[0]));
  const pairs = pick(store.readings[1]).map(([name, each]) => [earlier.get(name)?.commands, each?.commands]);
  /** @type {(field: "operations" | "bytes" | "latency_nanoseconds") => Directions} */
  const rates = (field) => {
    const [read, write] = ["read", "write"].map(
      (kind) => sum(pairs.map(([before, after]) => increase(before?.[kind][field], after?.[kind][field]))) / seconds,
    );
    return { read, write, total: read + write };
  };
  const buckets = [...bounds, Infinity].map(() => 0);
  for (const [before, after] of pairs) {
    for (const kind of ["read", "write"]) {
      after?.[kind].latency_buckets.forEach((count, index) => {
        buckets[index] += increase(before?.[kind].latency_buckets[index], count);
      });
    }
  }
  const iops = rates("operations");
  const mean = rates("latency_nanoseconds").total / iops.total;
  return {
    iops,
    bandwidth: rates("bytes"),
    latency: iops.total ? { mean, p99: quantile(buckets, bounds, 0.99) } : {},
    errors: sum(pairs.flatMap(([, after]) => Object.values(after ?? {}).map((kind) => kind.errors))),
  };
}

/**
 * Interpolates within a bucket, as Prometheus does.
 * @type {(buckets: number[], bounds: number[], share: number) => number | undefined}
 */
function quantile(buckets, bounds, share) {
  let rank = share * sum(buckets);
  for (const [index, bound] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (buckets[index] && rank <= buckets[index]) return lower + ((bound - lower) * rank) / buckets[index];
    rank -= buckets[index];
  }
  return bounds.at(-1);
}

/** @type {WeakMap<Stats, Map<string, [number, ConnectionStats][]>>} */
const indexes = new WeakMap();

/** A list of a thousand exports must not go through all connections for each. */
function index(/** @type {Stats} */ stats) {
  let groups = indexes.get(stats);
  if (groups) return groups;
  groups = new Map();
  for (const each of stats.connections) {
    for (const key of [`id ${each.id}`, `listener ${each.listener}`, `subsystem ${each.subsystem}`]) {
      groups.get(key)?.push([each.id, each]) ?? groups.set(key, [[each.id, each]]);
    }
  }
  indexes.set(stats, groups);
  return groups;
}

/** @typedef {"id" | "listener" | "subsystem"} Grouping */

/** @type {(field: Grouping, value: string | number) => number} */
export const connectionCount = (field, value) =>
  (store.stats && index(store.stats).get(`${field} ${value}`)?.length) ?? 0;

/** @type {(field: Grouping, ...values: (string | number)[]) => Traffic | null} */
export const connectionTraffic = (field, ...values) =>
  traffic((stats) => values.flatMap((value) => index(stats).get(`${field} ${value}`) ?? []));

/** @type {(...names: string[]) => Traffic | null} */
export const volumeTraffic = (...names) => traffic((stats) => names.map((name) => [name, stats.volumes[name]]));

/** Objects by HTTP and by RDMA, and Arrow streams. */
export const objectTraffic = () => traffic((stats) => [["", stats.s3]]);

export const totalTraffic = () => traffic((stats) => [...Object.entries(stats.volumes), ["", stats.s3]]);
