// Turns two readings of /api/v1/stats into rates, and numbers into text.

const sum = (values) => values.reduce((total, value) => total + value, 0);

// A counter that went back has started again from zero.
export const increase = (before = 0, after = 0) => (after >= before ? after - before : after);

// What the `commands` of volumes, buckets, keys or connections, given as [before, after] pairs, did in `seconds`.
export function traffic(pairs, seconds, bounds) {
  const rate = (kind, field) =>
    sum(pairs.map(([before, after]) => increase(before?.[kind][field], after?.[kind][field]))) / seconds;
  const buckets = [...bounds, Infinity].map(() => 0);
  for (const [before, after] of pairs) {
    for (const kind of ["read", "write"]) {
      after?.[kind].latency_buckets.forEach((count, index) => {
        buckets[index] += increase(before?.[kind].latency_buckets[index], count);
      });
    }
  }
  const both = (field) => ({ read: rate("read", field), write: rate("write", field) });
  const [iops, bandwidth, time] = ["operations", "bytes", "latency_nanoseconds"].map(both);
  const operations = iops.read + iops.write;
  return {
    iops: { ...iops, total: operations },
    bandwidth: { ...bandwidth, total: bandwidth.read + bandwidth.write },
    latency: operations ? { mean: (time.read + time.write) / operations, p99: quantile(buckets, bounds, 0.99) } : {},
    errors: sum(pairs.flatMap(([, after]) => Object.values(after ?? {}).map((kind) => kind.errors))),
  };
}

// Interpolates within a bucket, as Prometheus does.
function quantile(buckets, bounds, share) {
  let rank = share * sum(buckets);
  for (const [index, bound] of bounds.entries()) {
    const lower = bounds[index - 1] ?? 0;
    if (buckets[index] && rank <= buckets[index]) return lower + ((bound - lower) * rank) / buckets[index];
    rank -= buckets[index];
  }
  return bounds.at(-1);
}

const scaled = (step, units) => (value) => {
  if (value === undefined || value === null) return "–";
  let index = 0;
  for (; value >= 999.5 && index < units.length - 1; index++) value /= step;
  return Number(value.toPrecision(3)) + units[index];
};

export const count = scaled(1000, ["", " k", " M", " G", " T"]);
export const bandwidth = scaled(1000, [" B/s", " kB/s", " MB/s", " GB/s", " TB/s"]);
export const size = scaled(1024, [" B", " KiB", " MiB", " GiB", " TiB", " PiB"]);
export const duration = scaled(1000, [" ns", " µs", " ms", " s"]);
export const percent = (share) => `${Math.round(100 * share)}%`;

// Shows the characters that would hide or reorder the text of a name that a host chose.
export const visible = (text) =>
  String(text).replace(/[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (character) => `\\u{${character.codePointAt(0).toString(16)}}`);
