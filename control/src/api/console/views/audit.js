import { h } from "../dom.js";
import { badge, code, heading, prose, time } from "../parts.js";
import { store, watchList } from "../store.js";
import { table } from "../table.js";

const ENTRIES = 400;

/** @type {import("../table.js").Column<AuditEntry>[]} */
const columns = [
  { title: "Time", cell: (entry) => time(entry.time), order: (entry) => Date.parse(entry.time), style: "short" },
  { title: "From", cell: (entry) => entry.from, style: "short" },
  { title: "Token", cell: (entry) => entry.token, style: "short" },
  { title: "Request", cell: (entry) => code(entry.request), style: "wide" },
  {
    title: "Outcome",
    cell: ({ error, event, status }) => [
      badge(String(status ?? event), error ? "bad" : "plain"),
      error && h("span.cause", null, " ", prose(error)),
    ],
  },
];

function requests() {
  /** @type {AuditEntry[] | undefined} */
  const entries = watchList(`audit?limit=${ENTRIES}`);
  // A request's last entry tells how it ended.
  const rows = entries && [...new Map(entries.map((entry) => [entry.id, entry])).values()].reverse();
  return h("div.card", null, table({ name: "requests", rows, columns, key: (entry) => entry.id }));
}

/** @type {import("../main.js").View} */
export const audit = {
  view: "audit",
  title: "Audit",
  draw: () => [
    heading(
      "Audit",
      prose("the latest changes and refused tokens, also from before a restart. `rocewell audit` has them all."),
    ),
    store.status.token === "none" ? h("p.callout", null, "Sign in to read the audit record.") : requests(),
  ],
};
