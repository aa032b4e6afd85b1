// The appliance as a whole: its processes, its config, its cores and its transports.

import { Refusal, request } from "../api.js";
import { changedMeanwhile, perform } from "../changes.js";
import { action, ask, done, tell } from "../dialog.js";
import { h } from "../dom.js";
import { count } from "../figures.js";
import { card, copyable, facts, heading, meter } from "../parts.js";
import { store, watch } from "../store.js";
import { alarm, figure, table } from "../table.js";
import { increase, secondsBetween } from "../traffic.js";

/** @import {Column} from "../table.js" */
/** @typedef {[string, Record<string, number>]} Counters */

/** @type {(text: string) => boolean} */
const advisesForce = (text) => text.includes("`rocewell reload --force`");

/** @type {(status: {problems: Problem[]}) => string} The problems that any forced reload ends. */
const endedByForce = ({ problems }) =>
  problems
    .filter(({ cure }) => advisesForce(cure))
    .map(({ resource, cause }) => `${resource} (${cause})`)
    .join("; ");

function reload() {
  /** @type {string | undefined} The refusal on show, which names what force would destroy. */
  let shown;
  const waiting = endedByForce(store.status);
  /** @param {boolean} force */
  async function attempt(force) {
    try {
      // Even so the file is tried without, as it may have changed since its refusal.
      const answer = await request("POST", "reload");
      if (!force) return answer;
    } catch (error) {
      const before = shown;
      shown = error instanceof Refusal && advisesForce(error.message) ? error.message : undefined;
      if (!force || shown === undefined || shown !== before) throw error;
    }
    if (endedByForce((await request("GET", "status")).body) !== waiting) throw changedMeanwhile("appliance");
    return request("POST", "reload", { query: { force } });
  }
  ask({
    title: "Reload the config file",
    intro:
      "The whole file is applied, or none of it. What has been taken out of it is no longer served. No file is deleted.",
    fields: [
      {
        name: "force",
        label: "Force it",
        type: "check",
        when: () => Boolean(shown || waiting),
        hint: "Only to let data be destroyed, or an NSID move to other data.",
      },
    ],
    verb: "Reload",
    name: "force",
    loss: ({ force }) =>
      force &&
      (shown || waiting) &&
      `Each of these loses its data, or if it is an NSID, moves to other data: ${[shown && "what the refusal names", waiting].filter(Boolean).join("; ")}.`,
    send: async ({ force }) => done(await attempt(Boolean(force)), "Reloaded the config file."),
  });
}

/** @param {string} level */
const setLogLevel = (level) =>
  perform(
    {
      title: "Set the log level",
      intro: "It holds until the appliance stops.",
      fields: [
        { name: "level", label: "Level", type: "select", options: ["off", "error", "warn", "info", "debug", "trace"] },
      ],
      values: { level },
      verb: "Set",
    },
    "Set the log level.",
    (body) => ["PUT", "log-level", { body }],
  );

async function showConfig() {
  const { body } = await request("GET", "config");
  tell("The running config", [
    h("p", null, "All that runs, as a config file. It holds no secret."),
    copyable(body, "the config"),
  ]);
}

/** @type {(cpu: number, counter: string) => number | null} */
const rate = (cpu, counter) =>
  store.readings &&
  increase(...store.readings.map(({ cores }) => cores[cpu]?.[counter])) / secondsBetween(store.readings);

/** @type {Column<Status["cores"][0]>[]} */
const CORES = [
  { title: "CPU", cell: (core) => core.cpu },
  figure(
    "Busy",
    (core) => rate(core.cpu, "busy_nanoseconds"),
    (busy) => (typeof busy === "number" ? meter(Math.min(1, busy / 1e9), "Busy") : "–"),
    "rate",
  ),
  figure("I/O queues", (core) => core.io_queues),
  ...Object.entries({ operations: "Operations/s", hits: "Hits/s", misses: "Misses/s", sleeps: "Sleeps/s" }).map(
    ([counter, title]) => figure(title, (/** @type {{cpu: number}} */ core) => rate(core.cpu, counter), count, "rate"),
  ),
];

/** @type {Column<Counters>[]} */
const TRANSPORTS = [
  { title: "Transport", cell: ([name]) => name },
  figure("Commands", ([, counters]) => counters.commands),
  figure("Packets retransmitted", ([, counters]) => counters.packets_retransmitted, alarm),
  figure("Time-outs", ([, counters]) => counters.timeouts, alarm),
  {
    title: "Packets dropped",
    cell: ([, counters]) =>
      Object.entries(counters)
        .filter(([counter, value]) => counter.startsWith("dropped_") && value)
        .map(([counter, value]) => `${count(value)} ${counter.split("_").slice(1).join(" ")}`)
        .join(", ") || "–",
  },
];

/** @type {import("../main.js").View} */
export const appliance = {
  view: "appliance",
  title: "Appliance",
  draw() {
    const { version, processes, cores } = store.status;
    const level = watch("log-level")?.level;
    return [
      heading("Appliance", "Its config, its processes and their counters.", [
        action("Show the running config", showConfig),
        action("Set the log level", () => setLogLevel(level)),
        action("Reload the config file", reload),
      ]),
      card(
        "Details",
        facts([
          ["Version", version],
          ["Log level", level],
          ["Supervisor's pid", processes.supervisor],
          ["Control's pid", processes.control],
          ["Dataplane's pid", processes.dataplane ?? "not running"],
          ["S3 connections", store.stats?.s3.connections],
        ]),
      ),
      card("Cores", table({ name: "cores", rows: cores, columns: CORES, key: (core) => core.cpu })),
      card(
        "Transports, in all since the dataplane started",
        table({
          name: "transports",
          rows: Object.entries(store.stats?.transports ?? {}),
          columns: TRANSPORTS,
          key: ([name]) => name,
        }),
      ),
    ];
  },
};
