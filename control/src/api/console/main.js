// The frame around the views, and which of them the address names.

import { signOut } from "./api.js";
import { askForToken } from "./dialog.js";
import { find, h, redraw, render, visible } from "./dom.js";
import { clock, plural } from "./figures.js";
import { address, badge, button, heading, isAbout, prose, quiet } from "./parts.js";
import { viewOf } from "./resource.js";
import { refresh, store, watching } from "./store.js";
import { accessKeys } from "./views/access-keys.js";
import { appliance } from "./views/appliance.js";
import { audit } from "./views/audit.js";
import { buckets } from "./views/buckets.js";
import { connections } from "./views/connections.js";
import { events } from "./views/events.js";
import { exportKind } from "./views/exports.js";
import { gateway } from "./views/gateway.js";
import { hosts } from "./views/hosts.js";
import { listeners } from "./views/listeners.js";
import { overview } from "./views/overview.js";
import { pools } from "./views/pools.js";
import { snapshots } from "./views/snapshots.js";
import { volumes } from "./views/volumes.js";

/** @import {Content} from "./dom.js" */
/** @typedef {{view: string, title: string, draw: (name?: string) => Content}} View */

/** @type {Record<string, View[]>} */
const MENU = {
  Health: [overview, events],
  Blocks: [viewOf(pools), viewOf(volumes), viewOf(snapshots), viewOf(exportKind), viewOf(hosts)],
  Objects: [viewOf(buckets), viewOf(accessKeys)],
  Network: [viewOf(listeners), viewOf(connections), gateway],
  System: [appliance, audit],
};
const HEALTH = { ok: ["Healthy", "good"], degraded: ["Degraded", "warn"], down: ["Down", "bad"] };

/** Only a narrow window hides it. */
let isMenuOpen = false;

function place() {
  const [, view = "", name] = location.hash.match(/^#\/([^/]*)(?:\/(.+))?$/) ?? [];
  try {
    return {
      name: name && decodeURIComponent(name),
      found: Object.values(MENU)
        .flat()
        .find((each) => each.view === view),
    };
  } catch {
    return {};
  }
}

function health() {
  if (store.isStale) return badge("No answer", "bad");
  if (store.isLocked || !store.status) return badge(store.isLocked ? "Locked" : "Connecting");
  const [text, mood] = HEALTH[store.status.health];
  const { length } = store.status.problems;
  return badge(length ? `${text}: ${plural(length, "problem")}` : text, mood);
}

function session() {
  const token = (!store.isLocked && store.status?.token) || "none";
  const leave = () => {
    signOut();
    location.reload();
  };
  return [
    token === "monitor" && quiet("Read-only"),
    h(
      "button.plain",
      { type: "button", key: "session", onclick: token === "none" ? () => askForToken(false) : leave },
      token === "none" ? "Sign in" : "Sign out",
    ),
  ];
}

/** @returns {Content} */
function alert() {
  if (store.isStale) {
    const since = store.time
      ? `has not answered since ${clock(store.time)}. What you see is from then.`
      : "does not answer.";
    return [
      `The appliance ${since} `,
      store.failure ? prose(store.failure) : "It may be stopped, frozen or cut off. The console keeps trying.",
    ];
  }
  if (store.isLocked || !store.downSince) return null;
  return [
    `No I/O has been served since ${clock(store.downSince)} or earlier. `,
    prose(store.status.problems[0]?.cause ?? ""),
    ".",
  ];
}

/** @type {(current?: View) => Content} */
const menu = (current) =>
  Object.entries(MENU).map(([group, views]) =>
    h(
      "div",
      null,
      h("p", null, group),
      views.map(({ view, title }) => {
        const { length } = store.status.problems.filter(({ resource }) => isAbout(resource, view));
        const mark =
          length > 0 &&
          h("span.badge.bad", null, length, h("span.unseen", null, length > 1 ? " problems" : " problem"));
        return h("a", { href: address(view), "aria-current": view === current?.view && "page" }, title, mark);
      }),
    ),
  );

/** @type {(view?: View, name?: string) => Content} */
function page(view, name) {
  if (store.isLocked) {
    return h(
      "div.card.welcome",
      null,
      heading("Sign in", "This appliance shows nothing without a token."),
      button("Enter the token", () => askForToken(false), "primary"),
    );
  }
  if (!store.status) return heading("Rocewell", "Waiting for the appliance.");
  return view ? view.draw(name) : heading("No such page", h("a", { href: address("") }, "Go to the overview"));
}

function draw() {
  const { found, name } = place();
  const hasMenu = store.status && !store.isLocked;
  const toggle = () => {
    isMenuOpen = !isMenuOpen;
    redraw();
  };
  document.title = visible([name, found?.title, `Rocewell on ${location.host}`].filter(Boolean).join(" · "));
  render(find("#console"), [
    h(
      "header",
      null,
      button("Skip to the content", () => find("h1").focus(), "skip"),
      h(
        "a.brand",
        { href: address("") },
        h("img", { src: "console/icon.svg", alt: "", width: 26, height: 26 }),
        "Rocewell",
      ),
      h("span.quiet.host", null, location.host),
      h("a", { id: "health", href: address(""), "aria-live": "polite" }, health()),
      session(),
      hasMenu &&
        h(
          "button.plain.menu",
          { type: "button", key: "menu", "aria-expanded": String(isMenuOpen), onclick: toggle },
          "Menu",
        ),
    ),
    hasMenu &&
      h(isMenuOpen ? "nav.open" : "nav", { "aria-label": "Views", onclick: () => isMenuOpen && toggle() }, menu(found)),
    h(
      "main",
      null,
      h("p.callout.bad", { id: "alert", role: "alert" }, alert()),
      h("div.page", { key: location.hash }, page(found, name)),
    ),
  ]);
}

addEventListener("redraw", () => watching(draw));
addEventListener("hashchange", () => {
  redraw();
  scrollTo(0, 0);
  find("h1").focus({ preventScroll: true });
});
// An open dialog hands the focus back to its button, which the change may have removed.
document.addEventListener(
  "close",
  () => setTimeout(() => document.activeElement === document.body && find("h1").focus({ preventScroll: true })),
  true,
);
redraw();
refresh();
