// The tables. Strings become text nodes here, and nowhere do they become markup.

import { bandwidth, count, duration, percent, size, visible } from "./figures.js";

const ROWS_MAX = 100;

export function element(name, className, ...children) {
  const node = document.createElement(name);
  node.className = className;
  node.append(...children);
  return node;
}

function bar(share) {
  const filled = element("span", "");
  filled.style.width = percent(share);
  return element("span", "", element("span", "bar", filled), percent(share));
}

function state({ state, reason }) {
  const badge = element("span", `badge ${{ online: "good", standby: "good", offline: "bad" }[state] ?? "warn"}`, state);
  return element("span", "", badge, element("span", "quiet", reason ? ` ${visible(reason)}` : ""));
}

const alarm = (value) => element("span", value ? "bad" : "quiet", count(value));
const name = (title, read) => ({ title, kind: "name", read: (row) => visible(read(row) ?? "–") });
const number = (title, read) => ({ title, kind: "number", read });

const TRAFFIC = [
  number("Read IOPS", (row) => count(row.iops.read)),
  number("Write IOPS", (row) => count(row.iops.write)),
  number("Bandwidth", (row) => bandwidth(row.bandwidth.total)),
  number("Mean", (row) => duration(row.latency.mean)),
  number("p99", (row) => duration(row.latency.p99)),
  number("Errors", (row) => alarm(row.errors)),
];

const COLUMNS = {
  volumes: [
    name("Name", (row) => row.name),
    { title: "State", kind: "name", read: state },
    name("Backend", (row) => row.backend),
    number("Size", (row) => size(row.size)),
    ...TRAFFIC,
  ],
  buckets: [
    name("Name", (row) => row.name),
    number("Objects", (row) => count(row.objects)),
    number("Size", (row) => size(row.bytes)),
    number("Quota", (row) => size(row.quota)),
    ...TRAFFIC,
  ],
  keys: [name("Id", (row) => row.name), ...TRAFFIC],
  connections: [
    name("Host", (row) => row.host),
    name("Export", (row) => row.export),
    name("Address", (row) => row.peer),
    name("Listener", (row) => row.listener),
    name("Queue", (row) => (row.queue === 0 ? "admin" : row.queue)),
    number("CPU", (row) => row.core),
    ...TRAFFIC,
  ],
  cores: [
    name("CPU", (row) => row.cpu),
    { title: "Busy", kind: "", read: (row) => bar(row.busy) },
    number("Hits/s", (row) => count(row.hits)),
    number("Misses/s", (row) => count(row.misses)),
    number("Operations/s", (row) => count(row.operations)),
    number("Sleeps/s", (row) => count(row.sleeps)),
  ],
  transports: [
    name("Name", (row) => row.name),
    number("Commands", (row) => count(row.commands)),
    number("Retransmitted", (row) => alarm(row.packets_retransmitted)),
    number("Time-outs", (row) => alarm(row.timeouts)),
    name("Dropped", (row) => row.drops),
  ],
};

export class Table {
  #rows = [];

  constructor(card, { hasFilter }) {
    this.columns = COLUMNS[card.id];
    this.summary = element("span", "quiet");
    this.filter = Object.assign(element("input", ""), { type: "search", placeholder: "Filter", hidden: !hasFilter });
    this.filter.ariaLabel = `Filter the ${card.id}`;
    this.filter.addEventListener("input", () => this.show(this.#rows));
    this.body = element("tbody", "");
    const titles = element("tr", "", ...this.columns.map(({ title, kind }) => element("th", kind, title)));
    const table = element("table", "", element("thead", "", titles), this.body);
    card.append(this.summary, this.filter, element("div", "scroll", table));
  }

  show(rows) {
    this.#rows = rows;
    const wanted = this.filter.value.toLowerCase();
    const isWanted = (value) => typeof value === "string" && value.toLowerCase().includes(wanted);
    const shown = rows.filter((row) => !wanted || Object.values(row).some(isWanted)).slice(0, ROWS_MAX);
    this.summary.textContent = shown.length < rows.length ? `${shown.length} of ${rows.length}` : rows.length || "none";
    // Cells that have not changed are left alone, so that a name can be selected and copied.
    shown.forEach((row, index) => {
      const line = this.body.rows[index] ?? this.body.insertRow();
      this.columns.forEach(({ kind, read }, place) => {
        const [cell, old] = [element("td", kind, read(row)), line.cells[place]];
        if (kind === "name") cell.title = cell.textContent;
        if (!old) line.append(cell);
        else if (!old.isEqualNode(cell)) old.replaceWith(cell);
      });
    });
    while (this.body.rows.length > shown.length) this.body.deleteRow(-1);
  }
}
