// A list that sorts, filters and pages. Rows with a problem come first in every order.

import { h, redraw, textOf } from "./dom.js";
import { bandwidth, count, duration } from "./figures.js";
import { button, quiet } from "./parts.js";

/** @import {Content} from "./dom.js" */
/** @import {Traffic} from "./traffic.js" */

/**
 * @template T
 * @typedef {object} Column
 * @property {string} title Empty for a column of buttons.
 * @property {(row: T) => Content} cell
 * @property {(row: T) => number | null | undefined} [order] What it sorts by, if not its text.
 * @property {"number" | "rate" | "wide" | "short"} [style] A rate changes all the time, so the filter passes over it.
 */

const PAGE_ROWS = 25;
/** A shorter list has no filter. */
const FILTER_ROWS = 6;
const collator = new Intl.Collator("en", { numeric: true });

/** @type {Map<string, {filter: string, column: string, isDescending: boolean, page: number}>} */
const states = new Map();

/**
 * @template T
 * @param {string} title
 * @param {(row: T) => number | null | undefined} read
 * @param {(value: number | null | undefined) => Content} format
 * @param {"number" | "rate"} style
 * @returns {Column<T>}
 */
export const figure = (title, read, format = count, style = "number") => ({
  title,
  cell: (row) => format(read(row)),
  order: read,
  style,
});

/** @param {number | null | undefined} value */
export const alarm = (value) => h(value ? "span.bad" : "span", null, count(value));

/** @type {<T>(trafficOf: (row: T) => Traffic | null) => Column<T>[]} */
export const trafficColumns = (trafficOf) => [
  figure("IOPS", (row) => trafficOf(row)?.iops.total, count, "rate"),
  figure("Bandwidth", (row) => trafficOf(row)?.bandwidth.total, bandwidth, "rate"),
  figure("Mean latency", (row) => trafficOf(row)?.latency.mean, duration, "rate"),
  figure("Errors in all", (row) => trafficOf(row)?.errors, alarm, "rate"),
];

/**
 * @template T
 * @param {object} list
 * @param {string} list.name What its rows are, in the plural.
 * @param {T[] | undefined} list.rows Undefined while they load.
 * @param {Column<T>[]} list.columns
 * @param {(row: T) => string | number} list.key
 * @param {(row: T) => boolean} [list.hasProblem]
 * @param {Content} [list.empty]
 * @param {string} [list.sortedBy] The title of the column that it begins with, if not the order of `rows`.
 * @returns {Content}
 */
export function table({ name, rows, columns, key, hasProblem = () => false, empty = `No ${name}.`, sortedBy = "" }) {
  if (!rows?.length) return h("p.quiet.empty", null, rows ? empty : "Loading…");
  const id = `${location.hash} ${name}`;
  const state = states.get(id) ?? { filter: "", column: sortedBy, isDescending: false, page: 0 };
  const set = (/** @type {Partial<typeof state>} */ change) => {
    states.set(id, { ...state, page: 0, ...change });
    redraw();
  };

  const words = state.filter.toLowerCase().split(/\s+/).filter(Boolean);
  const searched = columns.filter(({ title, style }) => title && style !== "rate");
  const matching = rows.filter((row) => {
    const text = words.length ? searched.map(({ cell }) => textOf(cell(row))).join("\n") : "";
    return words.every((word) => text.toLowerCase().includes(word));
  });
  const by = columns.find(({ title }) => title && title === state.column);
  const sorted = matching
    .map((row) => ({ row, isBad: hasProblem(row), rank: by?.order ? (by.order(row) ?? -1) : textOf(by?.cell(row)) }))
    .sort((one, other) => +other.isBad - +one.isBad || compare(one.rank, other.rank) * (state.isDescending ? -1 : 1));
  const lastPage = Math.max(0, Math.ceil(sorted.length / PAGE_ROWS) - 1);
  const page = Math.min(state.page, lastPage);
  const shown = sorted.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);

  const titles = columns.map(({ title, order, style }) => {
    if (!title) return h("td");
    const isSorted = title === state.column;
    const sort = () => set({ column: title, isDescending: isSorted ? !state.isDescending : Boolean(order) });
    const direction = isSorted && (state.isDescending ? "descending" : "ascending");
    return h("th", { scope: "col", class: style, "aria-sort": direction }, button(title, sort, "sort"));
  });
  const lines = shown.map(({ row }) =>
    h(
      "tr",
      { key: key(row) },
      columns.map(({ title, cell, style }) =>
        h("td", { class: title ? style : "buttons", "data-title": title || null }, cell(row)),
      ),
    ),
  );
  const turn = (/** @type {string} */ label, /** @type {number} */ to) => {
    // A disabled button would lose the focus.
    const isOff = to < 0 || to > lastPage || to === page;
    return h(
      "button.plain",
      { type: "button", key: label, "aria-disabled": String(isOff), onclick: () => isOff || set({ page: to }) },
      label,
    );
  };
  const range = lastPage ? `${page * PAGE_ROWS + 1}–${page * PAGE_ROWS + shown.length} of ` : "";
  const oninput = (/** @type {{target: HTMLInputElement}} */ { target }) => set({ filter: target.value });
  return h(
    columns.length > 9 ? "div.list.many" : columns.length > 5 ? "div.list" : "div.list.few",
    { key: id },
    (rows.length >= FILTER_ROWS || states.has(id)) &&
      h(
        "div.tools",
        { key: "tools" },
        h("input", {
          type: "search",
          placeholder: "Filter",
          "aria-label": `Filter the ${name}`,
          value: state.filter,
          oninput,
        }),
        h(
          "span.summary",
          null,
          quiet(
            words.length ? `${range}${sorted.length} matching, of ${rows.length}` : `${range}${rows.length} ${name}`,
          ),
        ),
        lastPage > 0 &&
          h(
            "div.actions",
            null,
            turn("First", 0),
            turn("Previous", page - 1),
            turn("Next", page + 1),
            turn("Last", lastPage),
          ),
      ),
    h("table", { "aria-label": name }, h("thead", null, h("tr", null, titles)), h("tbody", null, lines)),
    !shown.length && h("p.quiet.empty", null, "Nothing matches the filter."),
  );
}

/** @type {(one: string | number, other: string | number) => number} */
const compare = (one, other) => (typeof one === "number" ? one - Number(other) : collator.compare(one, String(other)));
