// The list and the page of one resource, which every kind has. A file in views/ says what is particular to each.

import { create, edit } from "./changes.js";
import { action } from "./dialog.js";
import { h } from "./dom.js";
import { eventsCard } from "./events.js";
import { capital } from "./figures.js";
import {
  address,
  badge,
  card,
  code,
  facts,
  heading,
  isAbout,
  joined,
  link,
  problemList,
  problemsOf,
  prose,
  stateBadge,
} from "./parts.js";
import { plotsOf } from "./plot.js";
import { store } from "./store.js";
import { table, trafficColumns } from "./table.js";

/** @import {Options} from "./api.js" */
/** @import {Content} from "./dom.js" */
/** @import {Field, Values} from "./fields.js" */
/** @import {Column} from "./table.js" */
/** @import {Traffic} from "./traffic.js" */

/**
 * @template {Resource} T
 * @typedef {object} Kind
 * @property {string} view Its part of the address, and its route in the API.
 * @property {string} noun
 * @property {string} [article]
 * @property {string} about
 * @property {() => T[] | undefined} items Undefined while they load.
 * @property {(item: T) => string} key
 * @property {string} [keyTitle]
 * @property {boolean} [hasPrivateNames] Without the token, the API withholds them.
 * @property {Column<T>[]} columns Beside its name, its state and its traffic.
 * @property {(item: T) => Traffic | null} [traffic]
 * @property {(item: T) => [string, Content][]} facts
 * @property {(item: T) => Content} [lead] What comes before its traffic.
 * @property {(item: T) => Content} sections What it is tied to.
 * @property {(item: T) => Content} [actions]
 * @property {() => Content} [beneathList]
 * @property {(event: RecentEvent, item: T) => boolean} [concerns] Beside the events that have it as their resource.
 * @property {(item?: T, preset?: Values) => Field[]} [fields] Those for editing `item`, or else for creating one.
 * @property {(values: Values) => Options} [request] For a creation whose fields are not just its body.
 * @property {(item: T) => Values} [values] Likewise what the fields of an edit begin with,
 * @property {(changed: Values, values: Values) => Values} [patch] and its body.
 * @property {string} [editNote]
 * @property {(item: T) => void} [created]
 * @property {(name: string, item: T) => unknown} [remove]
 * @property {boolean} [mayEditDeclared]
 */

const FINE = ["online", "listening", "ready", "live", "standby", "reserved", undefined];

/**
 * A table of resources, with the columns of their own list.
 * @template {Resource} T
 * @param {Kind<T>} kind
 * @param {T[] | undefined} rows
 * @param {{empty?: Content, without?: string[]}} [options] `without` names columns.
 */
export function listOf(kind, rows, { empty, without = [] } = {}) {
  const problems = (/** @type {T} */ item) => problemsOf(kind.view, kind.key(item));
  const state = (/** @type {T} */ item) => [
    item.state ? stateBadge(item.state) : problems(item).length > 0 && badge("problem", "bad"),
    problems(item).map(({ cause }) => h("span.cause", null, " ", prose(cause.replace(/^it is \w+: /, "")))),
  ];
  const hasState = rows?.some((item) => item.state || problems(item).length);
  /** @type {Column<T>[]} */
  const columns = [
    { title: kind.keyTitle ?? "Name", cell: (item) => link(kind.view, kind.key(item)) },
    ...(hasState ? [{ title: "State", cell: state }] : []),
    ...kind.columns,
    ...(rows?.some((item) => labelsOf(item)) ? [{ title: "Labels", cell: labelsOf }] : []),
    ...(kind.traffic ? trafficColumns(kind.traffic) : []),
  ];
  return table({
    name: `${kind.noun}s`,
    rows,
    columns: columns.filter(({ title }) => !without.includes(title)),
    key: kind.key,
    sortedBy: columns[0].title,
    hasProblem: (item) => problems(item).length > 0 || !FINE.includes(item.state),
    empty,
  });
}

/** @type {(item: Resource) => Content} */
function labelsOf({ labels = {} }) {
  const pairs = Object.entries(labels);
  return (
    pairs.length > 0 &&
    joined(
      pairs.map(([key, value]) => h("span.label", null, `${key}=${value}`)),
      " ",
    )
  );
}

/** @type {<T extends Resource>(kind: Kind<T>, values?: Values, style?: string) => Content} */
export const createButton = (kind, values, style) => action(`Create ${kind.noun}`, () => create(kind, values), style);

/** @type {<T extends Resource>(kind: Kind<T>) => Content} */
const withheldNote = (kind) =>
  kind.hasPrivateNames &&
  store.status.token !== "admin" &&
  h("p.callout", null, "Some names are withheld until you sign in with the admin token.");

/** @type {<T extends Resource>(kind: Kind<T>) => Content} */
const listPage = (kind) => [
  heading(capital(`${kind.noun}s`), kind.about, kind.fields && createButton(kind, {}, "primary")),
  withheldNote(kind),
  h("div.card", null, listOf(kind, kind.items(), { empty: `There are no ${kind.noun}s.` })),
  kind.beneathList?.(),
];

/** @type {<T extends Resource>(kind: Kind<T>, name: string) => Content} */
function itemPage(kind, name) {
  const items = kind.items();
  const item = items?.find((each) => kind.key(each) === name);
  const trail = h("a.trail", { href: address(kind.view) }, capital(`${kind.noun}s`));
  const problems = problemsOf(kind.view, name);
  const problemCard = problems.length > 0 && card("Problems", problemList(problems));
  if (!item) {
    const text = items ? `There is no such ${kind.noun} now.` : "Loading…";
    return [trail, heading(name, text), withheldNote(kind), problemCard];
  }
  const isDeclared = item.owner === "file";
  const { remove } = kind;
  const actions = [
    kind.actions?.(item),
    kind.fields && (!isDeclared || kind.mayEditDeclared) && action("Edit", () => edit(kind, name)),
    remove && !isDeclared && action("Delete", () => remove(name, item), "danger"),
  ];
  return [
    trail,
    heading(name, [capital(kind.noun), " ", item.state && stateBadge(item.state)], actions),
    problemCard,
    isDeclared &&
      h(
        "p.callout.declared",
        null,
        `The config file owns this ${kind.noun}. To change or delete it, edit that file, and then `,
        h("a", { href: address("appliance") }, "reload"),
        " or run ",
        code("rocewell reload"),
        ".",
      ),
    card("Details", facts([...kind.facts(item), ["Labels", labelsOf(item)]])),
    kind.lead?.(item),
    kind.traffic && plotsOf(address(kind.view, name), kind.traffic(item)),
    kind.sections(item),
    eventsCard((event) => isAbout(event.resource, kind.view, name) || Boolean(kind.concerns?.(event, item))),
  ];
}

/** @type {<T extends Resource>(kind: Kind<T>) => import("./main.js").View} */
export const viewOf = (kind) => ({
  view: kind.view,
  title: capital(`${kind.noun}s`),
  draw: (name) => (name === undefined ? listPage(kind) : itemPage(kind, name)),
});
