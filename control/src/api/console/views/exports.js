import { Refusal, route } from "../api.js";
import { perform, remove } from "../changes.js";
import { action } from "../dialog.js";
import { h } from "../dom.js";
import { allWith, LABELS, NAME } from "../fields.js";
import { plural, size } from "../figures.js";
import { card, code, copyable, link, links, prose, stateBadge, WITHHELD } from "../parts.js";
import { store, watch } from "../store.js";
import { figure, table } from "../table.js";
import { connectionCount, connectionTraffic } from "../traffic.js";
import { connectionsCard } from "./connections.js";

/** @import {Content} from "../dom.js" */
/** @import {Field, Values} from "../fields.js" */

/** @type {(hosts: Export["hosts"]) => Content} */
const admitted = (hosts) =>
  hosts === "any" ? "any host" : hosts.length === 1 ? link("hosts", hosts[0]) : plural(hosts.length, "host");

/** @type {(item: Export) => Content} */
function connectCard({ name, hosts: all }) {
  /** @type {ConnectCommand[] | Refusal | undefined} */
  const commands = watch(route`exports/${name}/connect`);
  if (!commands || commands instanceof Refusal)
    return card("Connect", h("p.quiet", null, prose(commands?.message ?? "Loading…")));
  const shown = commands.map(({ listener, protocol, hosts, command, note }) =>
    h(
      "div.command",
      null,
      h(
        "p",
        null,
        `By ${protocol}, through listener `,
        link("listeners", listener),
        hosts !== "any" && hosts.length < all.length && [", for ", links("hosts", hosts)],
        ":",
      ),
      copyable(command, `the command for ${listener}`),
      note && h("p.quiet", null, prose(note)),
    ),
  );
  return card(
    "Connect",
    commands.length
      ? shown
      : h("p.quiet", null, "No host can connect yet. The export needs a host, and a listener that this host can use."),
  );
}

/** @type {(name: string, namespace?: Namespace) => void} */
function putVolume(name, namespace) {
  /** @type {Field[]} */
  const which = [
    {
      name: "volume",
      standsFor: "volumes",
      label: "Volume",
      isRequired: true,
      options: store.status.volumes.map((each) => each.name),
    },
    { name: "nsid", label: "NSID", type: "number", hint: "The default is the lowest that is free." },
  ];
  perform(
    {
      title: namespace ? `Volume ${namespace.name} in export ${name}` : `Add a volume to export ${name}`,
      fields: [
        ...(namespace ? [] : which),
        { name: "read_only", label: "Read-only for this export's hosts", type: "check" },
      ],
      values: namespace,
      verb: namespace ? "Save" : "Add",
    },
    `Saved export ${name}.`,
    ({ volume = namespace?.name, ...query }) => ["PUT", route`exports/${name}/volumes/${volume ?? ""}`, { query }],
  );
}

/** @type {(name: string, part: "volumes" | "hosts", member: string, intro: string) => Content} */
const removeButton = (name, part, member, intro) =>
  action(
    "Remove",
    () =>
      perform(
        { title: `Remove ${member} from export ${name}`, intro, verb: "Remove", isDisruptive: true },
        `Removed ${member}.`,
        () => ["DELETE", route`exports/${name}/${part}/${member}`],
      ),
    "danger",
    `Remove ${member}`,
  );

/** @type {(item: Export) => Content} */
function volumesCard({ name, owner, volumes }) {
  const known = new Map(store.status.volumes.map((each) => [each.name, each]));
  const buttons = (/** @type {Namespace} */ each) => [
    action("Change", () => putVolume(name, each), "plain", `Change ${each.name}`),
    removeButton(
      name,
      "volumes",
      each.name,
      "Its hosts lose this disk at once, so unmount it there first. The volume keeps its data.",
    ),
  ];
  const list = table({
    name: "volumes",
    rows: volumes,
    key: (each) => each.name,
    hasProblem: (each) => known.get(each.name)?.state === "offline",
    columns: [
      { title: "Volume", cell: (each) => link("volumes", each.name) },
      { title: "State", cell: (each) => stateBadge(known.get(each.name)?.state ?? "offline") },
      {
        title: "Access",
        cell: (each) => (each.read_only || known.get(each.name)?.read_only ? "read-only" : "read-write"),
      },
      figure("NSID", (each) => each.nsid, String),
      figure("Size", (each) => known.get(each.name)?.size, size),
      { title: "", cell: (each) => owner === "api" && buttons(each) },
    ],
  });
  return card("Volumes", list, owner === "api" && action("Add volume", () => putVolume(name)));
}

/** @type {(item: Export) => Content} */
function hostsCard({ name, owner, hosts }) {
  if (hosts === "any") return card("Hosts", h("p", null, "Any host that can reach a listener may connect."));
  const add = () =>
    perform(
      {
        title: `Add a host to export ${name}`,
        fields: [
          {
            name: "nqn",
            standsFor: "hosts",
            label: "Host NQN",
            isRequired: true,
            hint: "It is in /etc/nvme/hostnqn on the host.",
          },
        ],
        verb: "Add",
      },
      `Saved export ${name}.`,
      ({ nqn }) => ["PUT", route`exports/${name}/hosts/${nqn ?? ""}`],
    );
  const intro = "Its connections to this export are closed at once, so unmount the disks there first.";
  const list = table({
    name: "hosts",
    rows: hosts,
    key: (nqn) => nqn,
    empty: "No host may connect yet.",
    columns: [
      { title: "Host", cell: (nqn) => link("hosts", nqn) },
      { title: "", cell: (nqn) => owner === "api" && nqn !== WITHHELD && removeButton(name, "hosts", nqn, intro) },
    ],
  });
  return card("Hosts", list, owner === "api" && action("Add host", add));
}

/** @type {(values: Values) => Export["hosts"]} */
const hostsOf = ({ any_host, hosts }) => (any_host ? "any" : (hosts ?? []));

/** @type {import("../resource.js").Kind<Export>} */
export const exportKind = {
  view: "exports",
  noun: "export",
  article: "an",
  about: "An export is an NVMe subsystem. It shows volumes to the hosts that it admits.",
  hasPrivateNames: true,
  items: () => store.status.exports,
  key: (item) => item.name,
  columns: [
    {
      title: "Volumes",
      cell: (item) =>
        links(
          "volumes",
          item.volumes.map((each) => each.name),
        ),
    },
    { title: "Hosts", cell: (item) => admitted(item.hosts) },
    figure("Connections", (item) => connectionCount("subsystem", item.nqn)),
  ],
  traffic: (item) => connectionTraffic("subsystem", item.nqn),
  facts: (item) => [
    ["NQN", code(item.nqn)],
    ["Serial", code(item.serial)],
    ["Model", item.model ?? "Rocewell"],
    ["Listeners", item.listeners.length ? links("listeners", item.listeners, Infinity) : "none"],
  ],
  lead: connectCard,
  sections: (item) => [
    volumesCard(item),
    hostsCard(item),
    connectionsCard((each) => each.subsystem === item.nqn, "Export"),
  ],
  concerns: (event, item) => event.subsystem === item.nqn,
  fields(item) {
    const usable = store.status.listeners.filter((each) => each.protocol !== "s3" && !each.discovery_only);
    return [
      ...(item
        ? []
        : [
            NAME,
            /** @type {Field} */ ({
              name: "volumes",
              label: "Volumes",
              type: "lines",
              hint: "One name on each line. You can add more later.",
            }),
          ]),
      {
        name: "any_host",
        label: "Admit any host",
        type: "check",
        hint: "Whoever can reach a listener can then read and write its volumes.",
      },
      {
        name: "hosts",
        label: "Hosts",
        type: "lines",
        when: ({ any_host }) => !any_host,
        hint: "One NQN on each line. A host has its own in /etc/nvme/hostnqn.",
      },
      ...allWith({ isAdvanced: true }, [
        {
          name: "listeners",
          label: "Listeners",
          type: "several",
          options: usable.map((each) => each.name),
          hint: "With none ticked it is on all, also on later ones.",
        },
        { name: "nqn", label: "NQN", hint: "The default is made from the name." },
        { name: "serial", label: "Serial" },
        { name: "model", label: "Model" },
        LABELS,
      ]),
    ];
  },
  editNote: "Connections that lose their access are closed at once.",
  request({ any_host, ...body }) {
    if (!any_host && !body.hosts) {
      throw new Refusal({
        code: "invalid",
        field: "hosts",
        error: "give the NQNs that may connect, or admit any host",
      });
    }
    return { body: { ...body, hosts: hostsOf({ any_host, ...body }) } };
  },
  values: ({ hosts }) => ({ any_host: hosts === "any", hosts: hosts === "any" ? [] : hosts }),
  patch: ({ any_host, ...changed }, values) =>
    any_host === undefined && !("hosts" in changed) ? changed : { ...changed, hosts: hostsOf(values) },
  remove: (name) =>
    remove(exportKind, name, ({ nqn }) => ({
      intro: `Its hosts lose their disks at once. It has ${plural(connectionCount("subsystem", nqn), "connection")} now. Its volumes keep their data.`,
    })),
};
