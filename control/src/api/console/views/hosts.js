import { remove } from "../changes.js";
import { LABELS } from "../fields.js";
import { plural } from "../figures.js";
import { card, links } from "../parts.js";
import { listOf } from "../resource.js";
import { store, watchList } from "../store.js";
import { figure } from "../table.js";
import { traffic } from "../traffic.js";
import { connectionsCard } from "./connections.js";
import { exportKind } from "./exports.js";

/** @import {Field} from "../fields.js" */

/** @type {(host?: Host) => [Field, boolean][]} With whether the host has it. */
const keys = (host) => [
  [
    { name: "secret", label: "Host key", hint: "From nvme gen-dhchap-key. The host must then prove that it has it." },
    host?.authentication !== "none",
  ],
  [
    { name: "controller_secret", label: "Controller key", hint: "Another such key, which the appliance proves." },
    host?.authentication === "two-way",
  ],
  [
    { name: "tls_key", label: "TLS key", hint: "From nvme gen-tls-key. The host must then use TLS." },
    Boolean(host?.tls_required),
  ],
];

/** @type {(host?: Host) => Field[]} */
const keyFields = (host) =>
  keys(host).flatMap(([field, isSet]) => {
    /** @type {Field} */
    const input = { ...field, type: "secret" };
    if (!host || !isSet) return [input];
    const removal = `remove_${field.name}`;
    return [
      { ...input, hint: "It has one, which stays unless you give another.", when: (values) => !values[removal] },
      {
        name: removal,
        label: `Remove the ${field.label.replace(/^[A-Z](?![A-Z])/, (first) => first.toLowerCase())}`,
        type: "check",
      },
    ];
  });

/** @type {import("../resource.js").Kind<Host>} */
export const hosts = {
  view: "hosts",
  noun: "host",
  about: "The machines that exports list, and their keys. A host without a key is taken at its word about its NQN.",
  hasPrivateNames: true,
  // PATCH works on a host that the file only lists in an export.
  mayEditDeclared: true,
  items: () => watchList("hosts"),
  key: (host) => host.nqn,
  keyTitle: "NQN",
  columns: [
    { title: "Keys", cell: (host) => host.authentication + (host.tls_required ? ", TLS" : ""), style: "short" },
    { title: "Exports", cell: (host) => links("exports", host.exports) },
    figure("Connections", (host) => host.connections),
  ],
  traffic: ({ nqn }) => (store.status.token === "admin" ? traffic((stats) => [[nqn, stats.hosts[nqn]]]) : null),
  facts: (host) => [
    ["Authentication", host.authentication],
    ["TLS", host.tls_required ? "required" : "no key"],
    ["Connections", host.connections],
  ],
  sections: (host) => [
    card(
      "Exports",
      listOf(
        exportKind,
        store.status.exports.filter((each) => host.exports.includes(each.name)),
        { without: ["Hosts"], empty: "No export lists it." },
      ),
    ),
    connectionsCard((each) => each.host === host.nqn, "Host or key"),
  ],
  concerns: (event, host) => event.host === host.nqn,
  fields: (host) => [
    ...(host
      ? []
      : [
          {
            name: "nqn",
            label: "NQN",
            isRequired: true,
            hint: "It is in /etc/nvme/hostnqn on the host. This admits it to no export yet.",
          },
        ]),
    ...keyFields(host),
    {
      name: "tls_key_derivation",
      label: "TLS key derivation",
      type: "select",
      options: ["standard", "compat"],
      isAdvanced: true,
      hint: "compat is for libnvme before 1.15.",
    },
    LABELS,
  ],
  editNote: "A host's first key, or a change in whether it has a TLS key, closes its connections.",
  patch: (changed) =>
    Object.fromEntries(
      Object.entries(changed).map(([name, value]) =>
        name.startsWith("remove_") ? [name.slice("remove_".length), null] : [name, value],
      ),
    ),
  remove: (name) =>
    remove(hosts, name, (host) => ({
      intro: `It is taken out of ${plural(host.exports.length, "export")}, its keys are forgotten, and its connections are closed at once. An export for any host would admit it again.`,
    })),
};
