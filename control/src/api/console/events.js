// Recent events, as several views show them.

import { h } from "./dom.js";
import { clock } from "./figures.js";
import { address, badge, card, code, joined, prose, resourceLink, time } from "./parts.js";
import { watchList } from "./store.js";
import { table } from "./table.js";

/** @import {Content} from "./dom.js" */

const MOODS = { refusal: "bad", problem: "warn", restart: "warn", change: "plain" };
const SHOWN_IN_A_CARD = 5;

/** @returns {RecentEvent[] | undefined} */
export const recentEvents = () => watchList("events");

/** @type {(event: RecentEvent) => Content} */
function account({ cause, cure, count, first_time, peer, host, subsystem, access_key, bucket, code: reason }) {
  const who = Object.entries({ from: peer, host, subsystem, "access key": access_key, bucket, code: reason });
  const details = who.map(([name, value]) => value && [`${name} `, code(value)]);
  return [
    h("p", null, prose(cause), " "),
    cure && h("p.cure", null, h("b", null, "Cure: "), prose(cure), " "),
    h("p.quiet", null, joined([count > 1 && `${count} times since ${clock(first_time)}`, ...details], " · ")),
  ];
}

/** @type {(rows: RecentEvent[] | undefined) => Content} */
export const eventTable = (rows) =>
  table({
    name: "events",
    rows,
    key: (event) => `${event.first_time} ${event.resource}`,
    columns: [
      { title: "Time", cell: (event) => time(event.time), order: (event) => Date.parse(event.time), style: "short" },
      { title: "Kind", cell: (event) => badge(event.kind, MOODS[event.kind]), style: "short" },
      { title: "About", cell: (event) => resourceLink(event.resource) },
      { title: "What happened", cell: account, style: "wide" },
    ],
  });

/** @type {(isWanted: (event: RecentEvent) => boolean) => Content} */
export function eventsCard(isWanted) {
  const events = recentEvents()?.filter(isWanted) ?? [];
  const all = h("a", { href: address("events") }, "All events");
  return events.length > 0 && card("Recent events", eventTable(events.slice(0, SHOWN_IN_A_CARD)), all);
}
