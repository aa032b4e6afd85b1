// The small pieces that views are made of.

import { announce, h } from "./dom.js";
import { capital, clock, percent, size } from "./figures.js";
import { store } from "./store.js";

/** @import {Content} from "./dom.js" */

/** What the API gives for a name that this token is not told. */
export const WITHHELD = "(withheld)";

/** The views of the things that a problem or an event can be about. */
const VIEWS = new Map(
  ["pool", "volume", "snapshot", "export", "host", "listener", "bucket", "access key"].map((noun) => [
    noun,
    `${noun.replace(" ", "-")}s`,
  ]),
);
const MOODS = new Map([
  ...["online", "listening", "ready", "live", "standby"].map((state) => /** @type {const} */ ([state, "good"])),
  ...["offline", "pending", "poisoned"].map((state) => /** @type {const} */ ([state, "bad"])),
]);

/** @type {(view: string, name?: string | number) => string} */
export const address = (view, name) => `#/${view}${name === undefined ? "" : `/${encodeURIComponent(name)}`}`;

/** @type {(view: string, name: string | number | null | undefined, text?: string) => Content} */
export function link(view, name, text = String(name)) {
  if (name === null || name === undefined) return null;
  return name === WITHHELD || name === "" ? quiet(name || "(no name)") : h("a", { href: address(view, name) }, text);
}

/** @type {(items: Content[], separator?: string) => Content} */
export const joined = (items, separator = ", ") =>
  items.filter(Boolean).map((item, index) => [index > 0 && separator, item]);

/** @type {(view: string, names: string[], most?: number) => Content} */
export const links = (view, names, most = 3) => [
  joined(names.slice(0, most).map((name) => link(view, name))),
  names.length > most && ` and ${names.length - most} more`,
];

/** @param {string} resource As in a problem: `volume db`, `access key "id"` or `dataplane`. */
function parse(resource) {
  const [noun, view] = [...VIEWS].find(([noun]) => resource.startsWith(`${noun} `)) ?? [];
  return noun && view ? { noun, view, name: resource.slice(noun.length + 1).replace(/^"(.*)"$/, "$1") } : null;
}

/** @type {(resource: string) => Content} */
export function resourceLink(resource) {
  const found = parse(resource);
  return found ? [`${capital(found.noun)} `, link(found.view, found.name)] : capital(resource);
}

/** @type {(resource: string, view: string, name?: string) => boolean} Without a name, any of the view's will do. */
export function isAbout(resource, view, name) {
  const found = parse(resource);
  return found?.view === view && (name === undefined || found.name === name);
}

/** @type {WeakMap<Status, Map<string, Problem[]>>} */
const problemIndexes = new WeakMap();

/** @type {(view: string, name: string) => Problem[]} */
export function problemsOf(view, name) {
  let index = problemIndexes.get(store.status);
  if (!index) {
    index = new Map();
    for (const problem of store.status.problems) {
      const found = parse(problem.resource);
      const key = address(found?.view ?? "", found?.name);
      index.set(key, [...(index.get(key) ?? []), problem]);
    }
    problemIndexes.set(store.status, index);
  }
  return index.get(address(view, name)) ?? [];
}

/** @param {Content} content */
export const quiet = (content) => h("span.quiet", null, content);
/** @param {Content} content */
export const code = (content) => (content ? h("code", null, content) : null);
/** @type {(text: string, mood?: string) => Content} */
export const badge = (text, mood = "plain") => h(`span.badge.${mood}`, null, text);
/** @type {(state: string) => Content} */
export const stateBadge = (state) => badge(state, MOODS.get(state) ?? "warn");
/** @param {string} text RFC 3339. */
export const time = (text) => h("time", { datetime: text, title: text }, clock(text));
/** @param {boolean} truth */
export const yesNo = (truth) => (truth ? "yes" : "no");

/**
 * One of the appliance's messages, whose commands are between backticks. What it quotes is left as it is.
 * @type {(text: string) => Content}
 */
export const prose = (text) =>
  text
    .replace(/^[a-z]+ /, capital)
    .split(/("(?:[^"\\]|\\.)*"|`[^`]+`)/)
    .map((part, index) => (index % 2 && part.startsWith("`") ? code(part.slice(1, -1)) : part));

/** @type {(label: string, onclick: (event: Event) => unknown, style?: string, name?: string) => Content} */
export const button = (label, onclick, style = "plain", name = undefined) =>
  h(`button.${style}`, { type: "button", key: label, onclick, "aria-label": name }, label);

/** @type {(title: string, content: Content, actions?: Content) => Content} */
export const card = (title, content, actions) =>
  h(
    "section.card",
    { key: title, "aria-label": title },
    h("div.heading", null, h("h2", null, title), h("div.actions", null, actions)),
    content,
  );

/** @type {(title: Content, about: Content, actions?: Content) => Content} */
export const heading = (title, about, actions) =>
  h(
    "div.heading.top",
    null,
    h("div", null, h("h1", { tabindex: -1 }, title), h("p.quiet", null, about)),
    h("div.actions", null, actions),
  );

/** @type {(rows: [string, Content][]) => Content} One with nothing to show is left out. */
export const facts = (rows) =>
  h(
    "dl.facts",
    null,
    rows.map(
      ([name, value]) => (value || value === 0) && h("div", { key: name }, h("dt", null, name), h("dd", null, value)),
    ),
  );

/** @type {(share: number, label: string, text?: string) => Content} */
export const meter = (share, label, text = percent(share)) =>
  h(
    "span.meter",
    null,
    h(`progress.${share >= 0.9 ? "bad" : "read"}`, { value: share.toFixed(2), "aria-label": label }),
    text,
  );

/** @type {(used: number | null, whole: number | null) => Content} */
export const space = (used, whole) =>
  used !== null && whole ? meter(used / whole, "Space used", `${size(used)} of ${size(whole)}`) : size(used);

/** @type {(problems: Problem[]) => Content} */
export const problemList = (problems) =>
  h(
    "ul.problems",
    null,
    problems.map(({ resource, cause, cure }) =>
      h(
        "li",
        { key: resource },
        h("strong", null, resourceLink(resource)),
        h("p", null, prose(cause)),
        h("p.cure", null, h("b", null, "Cure: "), prose(cure)),
      ),
    ),
  );

/** @type {(text: string, name: string) => Content} */
export function copyable(text, name) {
  const copy = async (/** @type {Event} */ { currentTarget }) => {
    const source = /** @type {Element} */ (/** @type {Element} */ (currentTarget).previousElementSibling);
    getSelection()?.selectAllChildren(source);
    try {
      await navigator.clipboard.writeText(text);
      announce("Copied.");
    } catch {
      // There is no clipboard on plain HTTP, except on loopback.
      announce("It is selected. Copy it with your browser's command.");
    }
  };
  // A line must not break within a flag.
  const words = text.includes("\n")
    ? text
    : joined(
        text.split(" ").map((word) => h("span", null, word)),
        " ",
      );
  return h("div.copyable", null, h("pre", null, words), button("Copy", copy, "plain", `Copy ${name}`));
}
