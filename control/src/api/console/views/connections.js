import { Refusal, request, route } from "../api.js";
import { action, ask, done } from "../dialog.js";
import { card, code, link, prose, time } from "../parts.js";
import { listOf } from "../resource.js";
import { store, watchList } from "../store.js";
import { table } from "../table.js";
import { connectionTraffic } from "../traffic.js";

/** @import {Content} from "../dom.js" */

/** @type {(subsystem: string | null) => Content} */
function exportLink(subsystem) {
  const found = store.status.exports.find((each) => each.nqn === subsystem);
  return found ? link("exports", found.name) : subsystem;
}

/** @type {(connection: Connection) => Content} */
function client({ protocol, host }) {
  if (protocol === "s3" || protocol === "arrow") return link("access-keys", host);
  // One that came in through "any" has no page.
  return store.status.exports.some((each) => each.hosts !== "any" && host && each.hosts.includes(host))
    ? link("hosts", host)
    : host;
}

/** @param {{queue: number | null}} connection */
const queueOf = ({ queue }) => (queue === 0 ? "admin" : queue);

/** @type {(isWanted: (connection: Connection) => boolean, known: string) => Content} `known` is the column to leave out. */
export const connectionsCard = (isWanted, known) =>
  card(
    "Connections",
    listOf(connections, connections.items()?.filter(isWanted), { without: [known, "Errors in all"] }),
  );

const ended = () =>
  table({
    name: "ended connections",
    // The events have the refusals.
    rows: store.status.recent_disconnects.filter((each) => !each.code),
    key: (each) => `${each.time} ${each.peer}`,
    columns: [
      { title: "Time", cell: (each) => time(each.time), order: (each) => Date.parse(each.time), style: "short" },
      { title: "Host or key", cell: (each) => each.host, style: "wide" },
      { title: "Export", cell: (each) => exportLink(each.subsystem) },
      { title: "From", cell: (each) => each.peer, style: "short" },
      { title: "Why", cell: (each) => prose(each.reason), style: "wide" },
    ],
  });

/** @param {Connection} connection */
function drop({ id, peer }) {
  ask({
    title: `Drop connection ${id}`,
    intro: `The connection from ${peer} is closed at once. Its host may connect again, and Linux does so by itself.`,
    verb: "Drop",
    isDisruptive: true,
    async send() {
      const path = route`connections/${id}`;
      // A new dataplane gives the same ids to other connections.
      if ((await request("GET", path)).body.peer !== peer) {
        throw new Refusal({ code: "precondition_failed", error: "that connection has ended, so nothing was done" });
      }
      await done(await request("DELETE", path), `Dropped connection ${id}.`);
    },
  });
}

/** @type {import("../resource.js").Kind<Connection>} */
export const connections = {
  view: "connections",
  noun: "connection",
  about: "Each NVMe queue, direct session and RDMA channel. Refused hosts are among the events.",
  hasPrivateNames: true,
  items: () => watchList("connections"),
  key: (connection) => String(connection.id),
  keyTitle: "Id",
  columns: [
    { title: "Host or key", cell: client, style: "wide" },
    { title: "Export", cell: (connection) => exportLink(connection.subsystem) },
    { title: "Listener", cell: (connection) => link("listeners", connection.listener) },
    { title: "From", cell: (connection) => connection.peer, style: "short" },
    { title: "Queue", cell: queueOf },
  ],
  traffic: ({ id }) => connectionTraffic("id", id),
  facts: (connection) => [
    ["Host or key", client(connection)],
    ["Export", exportLink(connection.subsystem)],
    ["Listener", link("listeners", connection.listener)],
    ["Protocol", connection.protocol],
    ["From", code(connection.peer)],
    ["Queue", queueOf(connection)],
    ["CPU", connection.core],
    ["TLS", connection.tls ?? "no"],
    ["It could not be closed", connection.teardown_error],
  ],
  sections: () => null,
  actions: (connection) => action("Drop", () => drop(connection), "danger"),
  beneathList: () => card("Recently ended", ended()),
};
