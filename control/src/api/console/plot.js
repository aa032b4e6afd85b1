// Plots of the last minutes of traffic, with the latest figures above each, or those under the pointer.

import { h, redraw } from "./dom.js";
import { bandwidth, clock, count, duration } from "./figures.js";
import { store } from "./store.js";
import { totalTraffic } from "./traffic.js";

/** @import {Content} from "./dom.js" */
/** @import {Traffic} from "./traffic.js" */
/** @typedef {{time: number, traffic: Traffic | null}} Point */
/** @typedef {{title: string, field: "iops" | "bandwidth" | "latency", series: string[], headline: string, format: typeof count, floor: number}} Plot */

const SPANS_SECONDS = [30, 60, 90, 120, 180, 240, 300];
const DIRECTIONS = { series: ["read", "write"], headline: "total" };
/** @type {Plot[]} Each scale reaches at least `floor`. */
const PLOTS = [
  { title: "IOPS", field: "iops", ...DIRECTIONS, format: count, floor: 100 },
  { title: "Bandwidth", field: "bandwidth", ...DIRECTIONS, format: bandwidth, floor: 1e6 },
  { title: "Mean latency", field: "latency", series: ["mean", "p99"], headline: "mean", format: duration, floor: 1e4 },
];

/** @type {Point[]} */
let total = [];
/** Of the one resource that was last shown. */
let own = { subject: "", points: /** @type {Point[]} */ ([]) };
/** @type {number | null} How far along the plots the pointer is, from 0 to 1. */
let pointer = null;

/** @type {(points: Point[], traffic: Traffic | null) => Point[]} */
function extended(points, traffic) {
  const [last, oldest] = [points.at(-1)?.time ?? 0, store.time - 1000 * Math.max(...SPANS_SECONDS)];
  if (last === store.time) return points;
  const gap = store.time - last > 10000 ? [{ time: last, traffic: null }] : [];
  return [...points, ...gap, { time: store.time, traffic }].filter((point) => point.time >= oldest);
}

addEventListener("reading", () => {
  total = extended(total, totalTraffic());
});

export const totalPlots = () => plots(total);

/** @type {(subject: string, traffic: Traffic | null) => Content} */
export function plotsOf(subject, traffic) {
  own = { subject, points: extended(own.subject === subject ? own.points : [], traffic) };
  return plots(own.points);
}

/** @param {Point[]} points */
const plots = (points) =>
  h(
    "div.plots",
    null,
    PLOTS.map((each) => plot(each, points)),
  );

/** @param {number | null} share */
function point(share) {
  pointer = share;
  redraw();
}

/**
 * A round value that covers `peak`.
 * @param {number} peak
 */
function ceiling(peak) {
  const power = 10 ** Math.floor(Math.log10(peak));
  return power * ([1, 2, 3, 4, 6, 8].find((multiple) => multiple * power >= peak) ?? 10);
}

/** @type {(plot: Plot, points: Point[]) => Content} */
function plot({ title, field, series, headline, format, floor }, points) {
  /** @type {(point: Point | undefined, name: string) => number | undefined} */
  const value = (point, name) => Reflect.get(point?.traffic?.[field] ?? {}, name);
  const age = (/** @type {Point} */ { time }) => (store.time - time) / 1000;
  const span = SPANS_SECONDS.find((each) => points.every((point) => age(point) <= each)) ?? Math.max(...SPANS_SECONDS);
  const top = ceiling(Math.max(floor, ...points.flatMap((each) => series.map((name) => value(each, name) ?? 0))));
  const x = (/** @type {Point} */ each) => 100 - (100 * age(each)) / span;

  const paths = series.flatMap((name) => {
    /** @type {Point[][]} */
    const runs = [[]];
    for (const each of points) value(each, name) === undefined ? runs.push([]) : runs.at(-1)?.push(each);
    return runs
      .filter((run) => run.length)
      .map((run) => {
        const trace = run.map((each) => `${x(each)},${100 - (100 * (value(each, name) ?? 0)) / top}`).join(" L");
        return [
          h(`path.area.${name}`, { d: `M${x(run[0])},100 L${trace} V100 Z` }),
          h(`path.trace.${name}`, { d: `M${trace} h0` }),
        ];
      });
  });

  const distance = (/** @type {Point} */ each) => Math.abs(x(each) - 100 * (pointer ?? 1));
  const nearest = points.toSorted((one, other) => distance(one) - distance(other)).at(0);
  const shown = pointer === null && store.isStale ? undefined : nearest;
  const isPointed = pointer !== null && shown;
  const onpointermove = (/** @type {PointerEvent & {currentTarget: Element}} */ event) => {
    const { left, width } = event.currentTarget.getBoundingClientRect();
    point((event.clientX - left) / width);
  };
  const svg = h(
    "svg",
    {
      viewBox: "0 0 100 100",
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${title} over the last ${span} s`,
      onpointermove,
      onpointerleave: () => point(null),
    },
    [0, 50, 100].map((y) => h("line", { x1: 0, x2: 100, y1: y, y2: y })),
    paths,
    isPointed && h("line.cursor", { x1: x(shown), x2: x(shown), y1: 0, y2: 100 }),
  );
  const ends = store.isStale ? [clock(store.time - 1000 * span), clock(store.time)] : [`${span} s ago`, "now"];
  return h(
    "section.card.plot",
    { id: field },
    h("h2", null, title, headline === "total" && ", read and write", isPointed && `, at ${clock(shown.time)}`),
    h("p.headline", null, format(value(shown, headline))),
    h(
      "p.legend",
      null,
      series.map((name) => h(`span.${name}`, null, `${name} `, h("b", null, format(value(shown, name))))),
    ),
    h(
      "div.chart",
      null,
      h(
        "div.scale",
        { "aria-hidden": "true" },
        [format(top), format(top / 2), "0"].map((text) => h("span", null, text)),
      ),
      svg,
      h(
        "div.times",
        { "aria-hidden": "true" },
        ends.map((text) => h("span", null, text)),
      ),
    ),
  );
}
