import { remove } from "../changes.js";
import { h } from "../dom.js";
import { allWith, choice, LABELS } from "../fields.js";
import { plural } from "../figures.js";
import { card, code, prose, yesNo } from "../parts.js";
import { listOf } from "../resource.js";
import { store } from "../store.js";
import { connectionCount, connectionTraffic, objectTraffic } from "../traffic.js";
import { buckets } from "./buckets.js";
import { connectionsCard } from "./connections.js";
import { exportKind } from "./exports.js";

/** @import {Field, Values} from "../fields.js" */

/** @type {(...protocols: string[]) => (values: Values) => boolean} */
const on =
  (...protocols) =>
  (values) =>
    protocols.includes(values.protocol);

/** @type {(name: string, label: string, hint?: string) => Field} */
const number = (name, label, hint) => ({ name, label, hint, type: "number" });

/** @type {Field[]} */
const SETTINGS = [
  {
    name: "discovery_only",
    label: "Discovery only",
    type: "check",
    when: on("nvme-rdma", "nvme-tcp"),
    hint: "It serves no export. nvme discover tries port 8009.",
  },
  { name: "tls", label: "TLS", type: "select", options: ["off", "optional", "required"], when: on("nvme-tcp") },
  {
    name: "tls_cert_file",
    label: "Certificate file",
    when: on("s3"),
    hint: "With its key file, the listener speaks only HTTPS.",
  },
  { name: "tls_key_file", label: "Key file", when: on("s3") },
  ...allWith({ isAdvanced: true }, [
    { name: "cores", label: "Cores", hint: "Such as 2-3,8. The default is those near the NIC." },
    { name: "in_capsule_size", label: "In-capsule data size", type: "size", when: on("nvme-rdma", "nvme-tcp") },
    number("dscp", "DSCP", "From 0 to 63."),
    { ...choice("send_with_invalidate", "Send with invalidate"), when: on("nvme-rdma") },
    { name: "default_export", label: "Default export", when: on("direct") },
    { name: "access_log", label: "Access log", type: "check", when: on("s3", "direct") },
    ...allWith({ when: on("s3") }, [
      {
        name: "domains",
        label: "Domains",
        type: "lines",
        hint: "One on each line. Beneath these, a host name gives the bucket.",
      },
      choice("rdma", "Objects by RDMA"),
      { name: "rdma_address", label: "RDMA address" },
      number("rdma_mtu", "RDMA MTU", "256, 512, 1024, 2048 or 4096."),
    ]),
    ...allWith({ when: on("nvme-rdma", "direct", "s3") }, [
      {
        name: "provider",
        label: "RDMA provider",
        type: "select",
        options: [[null, "Default"], "auto", "verbs", "soft"],
      },
      number("traffic_class", "Traffic class", "From 0 to 255, in place of the DSCP."),
      number("service_level", "Service level", "From 0 to 7."),
      number("hop_limit", "Hop limit"),
      number("ack_timeout", "ACK time-out", "4.096 µs times two to this power."),
      number("retry_count", "Retries"),
      number("rnr_retry_count", "Retries while the host is not ready"),
      number("read_depth", "RDMA READs at once"),
      number("completion_queue_depth", "Completion queue depth"),
      choice("shared_receives", "Shared receives"),
      choice("relaxed_ordering", "Relaxed ordering"),
    ]),
    LABELS,
  ]),
];

/** @param {Listener} listener */
const isS3 = ({ protocol }) => protocol === "s3";

/** @type {import("../resource.js").Kind<Listener>} */
export const listeners = {
  view: "listeners",
  noun: "listener",
  about: "A listener is an address on which the appliance speaks one protocol.",
  items: () => store.status.listeners,
  key: (listener) => listener.name,
  columns: [
    {
      title: "Protocol",
      cell: (listener) => listener.protocol + (listener.discovery_only ? ", discovery" : ""),
      style: "short",
    },
    { title: "Address", cell: (listener) => listener.address, style: "short" },
    { title: "Provider", cell: (listener) => listener.provider },
  ],
  traffic: (listener) => (isS3(listener) ? objectTraffic() : connectionTraffic("listener", listener.name)),
  facts: (listener) => [
    ["Protocol", listener.protocol],
    ["Address", code(listener.address)],
    ["Provider", listener.provider],
    ["Why that provider", listener.state === "listening" && listener.reason && prose(listener.reason)],
    ["Cores", listener.cores.join(", ")],
    ["Encryption", listener.tls_cert_file ? "HTTPS" : listener.tls === "off" ? "none" : `TLS, ${listener.tls}`],
    ...SETTINGS.flatMap(({ name, label }) => {
      const value = Reflect.get(listener, name);
      const isSaid =
        ["provider", "cores", "tls", "labels"].includes(name) || (name === "in_capsule_size" && value === 4096);
      if (isSaid || value === null || value === undefined || (name === "discovery_only" && !value)) return [];
      return [/** @type {[string, string]} */ ([label, typeof value === "boolean" ? yesNo(value) : String(value)])];
    }),
  ],
  sections: (listener) => [
    isS3(listener)
      ? [
          h("p.callout", null, "This traffic is that of all S3 listeners and Arrow streams together."),
          card("Buckets", listOf(buckets, store.status.buckets)),
        ]
      : card(
          "Exports",
          listOf(
            exportKind,
            store.status.exports.filter((each) => each.listeners.includes(listener.name)),
          ),
        ),
    connectionsCard((each) => each.listener === listener.name, "Listener"),
  ],
  fields: (listener) => [
    {
      name: "protocol",
      label: "Protocol",
      type: "select",
      options: [
        ["nvme-tcp", "NVMe over TCP"],
        ["nvme-rdma", "NVMe over RoCE"],
        ["s3", "S3"],
        ["direct", "Direct, and Arrow"],
      ],
    },
    {
      name: "address",
      label: "Address",
      isRequired: true,
      hint: "An IP address of the appliance and a port, such as 192.0.2.1:4420. Without a port it is 4420, even for S3.",
    },
    ...(listener
      ? []
      : [{ name: "name", label: "Name", hint: "The default is made from the protocol and the address." }]),
    ...SETTINGS,
  ],
  editNote: "Most changes close its connections, and hosts must then reconnect.",
  remove: (name) =>
    remove(listeners, name, (listener) => ({
      intro: `Its connections are closed at once. It has ${plural(connectionCount("listener", name) + (isS3(listener) ? (store.stats?.s3.connections ?? 0) : 0), "connection")} now, at most. No data is lost.`,
    })),
};
