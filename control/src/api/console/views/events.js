import { h } from "../dom.js";
import { eventTable, recentEvents } from "../events.js";
import { heading } from "../parts.js";
import { store } from "../store.js";

/** @type {import("../main.js").View} */
export const events = {
  view: "events",
  title: "Events",
  draw: () => [
    heading("Events", "The latest refusals, restarts, changes and problems. Look here when a host does not connect."),
    store.status.token !== "admin" &&
      h("p.callout", null, "Some events and names are withheld until you sign in with the admin token."),
    h("div.card", null, eventTable(recentEvents())),
  ],
};
