import { isRefusal, Refusal, request, route } from "../api.js";
import { changedMeanwhile, confirm, create, perform, remove, withoutEmpty } from "../changes.js";
import { action } from "../dialog.js";
import { h } from "../dom.js";
import { allWith, CEPH_FIELDS, LABELS, NAME } from "../fields.js";
import { count, exactSize, plural, size } from "../figures.js";
import { address, card, code, facts, link, links, prose, yesNo } from "../parts.js";
import { createButton, listOf } from "../resource.js";
import { store, watch } from "../store.js";
import { figure, table } from "../table.js";
import { volumeTraffic } from "../traffic.js";
import { exportKind } from "./exports.js";
import { rollBackButton, snapshots } from "./snapshots.js";

/** @import {Content} from "../dom.js" */
/** @import {Field, Values} from "../fields.js" */

/** @type {(...backends: string[]) => (values: Values) => boolean} */
const on =
  (...backends) =>
  (values) =>
    backends.includes(values.backend);

/** @param {Volume} volume */
export const isImage = ({ backend, pool }) =>
  backend === "rbd" ||
  (backend === "pool" && store.status.pools.some((each) => each.name === pool && each.backend === "rbd"));

/** @type {WeakMap<Status, Map<string, Export[]>>} */
const exportIndexes = new WeakMap();

/** @type {(name: string) => Export[]} */
export function exportsOf(name) {
  let index = exportIndexes.get(store.status);
  if (!index) {
    index = new Map();
    for (const each of store.status.exports) {
      for (const volume of each.volumes) index.get(volume.name)?.push(each) ?? index.set(volume.name, [each]);
    }
    exportIndexes.set(store.status, index);
  }
  return index.get(name) ?? [];
}

/** @type {(volume: Volume) => Content} */
const storedIn = ({ backend, pool }) => (backend === "pool" ? ["pool ", link("pools", pool)] : backend);

/** @type {(volume?: Volume, preset?: Values) => Field[]} */
function fields(volume, preset = {}) {
  const { pools, volumes } = store.status;
  /** @type {Field[]} */
  const place = [
    { name: "pool", label: "Ceph pool", when: on("rbd"), isRequired: true },
    {
      name: "image",
      label: "Image",
      when: on("rbd"),
      isRequired: true,
      hint: "It must exist, and have the exclusive-lock feature.",
    },
    ...allWith({ when: on("rbd"), isAdvanced: true }, CEPH_FIELDS),
    {
      name: "path",
      label: "File or device",
      when: on("file"),
      isRequired: true,
      hint: "Within the config file's data_dirs.",
    },
  ];
  /** @type {Field[]} */
  const settings = [
    {
      name: "max_iops",
      label: "IOPS limit",
      type: "number",
      hint: "From all hosts together. At least 100, or empty for none.",
    },
    {
      name: "max_bandwidth",
      label: "Bandwidth limit, a second",
      type: "size",
      hint: "At least 10 MiB, or empty for none.",
    },
    {
      name: "write_cache",
      label: "Write cache",
      type: "check",
      when: on("pool", "file"),
      hint: "Acknowledge writes before they are durable. A power cut then loses those that were not flushed.",
    },
    {
      name: "overcommit",
      label: "Overcommit",
      type: "check",
      when: on("file"),
      hint: "Even if its filesystem could not hold it in full.",
    },
    LABELS,
  ];
  if (volume) {
    const grow = {
      name: "size",
      label: "Size",
      type: /** @type {const} */ ("size"),
      hint: "A volume can grow, and never shrinks.",
    };
    return [
      ...(volume.state === "offline" ? place : [grow]),
      ...settings.map((each) => ({ ...each, isAdvanced: false })),
    ];
  }
  const backends = {
    pool: "A pool",
    ram: "RAM, which is lost at a stop",
    file: "A file or a device",
    rbd: "A Ceph image",
    null: "Nothing: it discards writes",
  };
  const offered = Object.entries(backends).filter(([backend]) => backend !== "pool" || pools.length);
  return [
    NAME,
    { name: "backend", label: "Stored in", type: "select", options: offered },
    {
      name: "own_pool",
      standsFor: "pool",
      label: "Pool",
      type: "select",
      when: on("pool"),
      options: pools.map((each) => [each.name, `${each.name} (${size(each.available)} available)`]),
    },
    ...place,
    {
      name: "size",
      label: "Size",
      type: "size",
      when: on("pool", "ram", "file", "null"),
      hint: "Such as 100 GiB. Leave it empty for a clone, or to serve data that exists.",
    },
    ...allWith({ isAdvanced: true }, [
      { name: "from_snapshot", label: "Clone of the snapshot", when: on("pool"), isAdvanced: !preset.from_snapshot },
      {
        name: "from_volume",
        label: "Clone of the volume",
        when: on("pool"),
        isAdvanced: !preset.from_volume,
        options: volumes.map((each) => each.name),
      },
      { name: "block_size", label: "Block size", type: "size", options: ["512", "4096"], hint: "The default is 4096." },
      { name: "read_only", label: "Read-only", type: "check" },
      ...settings,
      { name: "uuid", label: "UUID", hint: "Only to keep the identity of a disk that comes from another target." },
      { name: "nguid", label: "NGUID" },
    ]),
  ];
}

/** @type {(source: Values & {pool: string | null, block_size: number}) => Content} */
export const cloneButton = ({ pool, ...source }) =>
  action("Clone", () => create(volumes, { own_pool: pool, ...source }));

/** @type {(volume: Volume) => Content} */
export const handOver = ({ name }) =>
  action("Hand over", () =>
    perform(
      {
        title: `Hand over volume ${name}`,
        intro: "Another gateway takes its image, and no connection breaks. If none does, this one takes it again.",
        verb: "Hand over",
      },
      `Another gateway has volume ${name}.`,
      () => ["POST", route`volumes/${name}/hand-over`],
    ),
  );

/** @param {string} name */
const accept = (name) =>
  confirm(volumes, name, () => ({
    title: `Accept volume ${name}`,
    intro:
      "It is served with whatever is in its place now. Hosts see a new disk, unless its identity is fixed or you keep it.",
    fields: [
      {
        name: "keep_identity",
        label: "Keep its identity",
        type: "check",
        hint: "Only for a true copy. Hosts go on as they were, and would corrupt any other data.",
      },
    ],
    loss: () => "The data that it had before is given up, and so is a deleted file that waits to be rescued.",
    verb: "Accept",
    method: "POST",
    path: "/accept",
    options: (query) => ({ query }),
    outcome: `Accepted volume ${name}.`,
  }));

/** @type {Reservation} A record that is damaged is a conflict, and can be cleared too. */
const DAMAGED = { type: null, holder: null, persists_through_power_loss: false, registrants: [] };

/** @type {(name: string, reservation: Reservation) => unknown} */
const clearReservation = (name, shown) =>
  confirm(volumes, name, () => ({
    title: `Clear the reservation of ${name}`,
    loss: () =>
      `The reservation and ${plural(shown.registrants.length, "registration")} are removed, so a host that was fenced can write again.`,
    verb: "Clear",
    method: "DELETE",
    path: "/reservation",
    async recheck() {
      const { body } = await request("GET", route`volumes/${name}/reservation`).catch((error) => {
        if (isRefusal(error, "conflict")) return { body: DAMAGED };
        throw error;
      });
      // The names are withheld in what was read before signing in.
      /** @type {(it: Reservation) => string} */
      const state = (it) => JSON.stringify([it.type, it.registrants.map((each) => [each.key, each.is_holder])]);
      if (state(body) !== state(shown)) throw changedMeanwhile("reservation");
    },
    outcome: `Cleared the reservation of ${name}.`,
  }));

/** @type {(volume: Volume) => Content} */
function reservationCard({ name, state }) {
  const found = state === "online" ? watch(route`volumes/${name}/reservation`) : undefined;
  if (found instanceof Refusal ? found.code !== "conflict" : !found?.registrants.length) return null;
  /** @type {Reservation} */
  const held = found instanceof Refusal ? DAMAGED : found;
  const registrants = table({
    name: "registrants",
    rows: held.registrants,
    key: (each) => each.host_id,
    empty: found instanceof Refusal && prose(found.message),
    columns: [
      { title: "Host", cell: (each) => each.host_nqn },
      { title: "Key", cell: (each) => code(each.key) },
      { title: "Holds it", cell: (each) => yesNo(each.is_holder) },
    ],
  });
  const summary =
    held.type &&
    facts([
      ["Type", held.type],
      ["Outlasts a power cut", yesNo(held.persists_through_power_loss)],
    ]);
  return card(
    "Reservation",
    [summary, registrants],
    action("Clear", () => clearReservation(name, held), "danger", "Clear the reservation"),
  );
}

/** @type {(volume: Volume) => import("../changes.js").Deletion} */
function deletion({ name, backend, path, size: bytes, allocated }) {
  const exported = exportsOf(name).map((each) => each.name);
  const intro = exported.length > 0 && `It must first be taken out of the export ${exported.join(", ")}.`;
  const data = `All data of volume ${name} is destroyed: ${size(bytes)}${allocated === null ? "" : `, of which ${size(allocated)} is allocated`}.`;
  const options = (/** @type {Values} */ values) => ({ query: withoutEmpty(values) });
  switch (backend) {
    case "pool":
      return {
        intro,
        fields: [
          {
            name: "keep_data",
            label: "Keep its data in the pool",
            type: "check",
            hint: "It is then only no longer served.",
          },
        ],
        loss: ({ keep_data }) => !keep_data && `${data} Its snapshots stay.`,
        options,
      };
    case "file":
      return {
        intro: intro || ["It is no longer served. ", code(path), " stays, unless you delete that too."],
        fields: [{ name: "delete_file", label: "Delete its file too", type: "check" }],
        loss: ({ delete_file }) => delete_file && data,
        options,
      };
    case "ram":
      return { intro, loss: () => data };
    default:
      return {
        intro: intro || (backend === "rbd" ? "Its image stays in Ceph." : "It stores nothing, so nothing is lost."),
      };
  }
}

/** @type {import("../resource.js").Kind<Volume>} */
export const volumes = {
  view: "volumes",
  noun: "volume",
  about: "A volume is a disk. Hosts reach it through an export.",
  items: () => store.status.volumes,
  key: (volume) => volume.name,
  columns: [
    { title: "Stored in", cell: storedIn },
    {
      title: "Exports",
      cell: (volume) =>
        links(
          "exports",
          exportsOf(volume.name).map((each) => each.name),
        ),
    },
    figure("Size", (volume) => volume.size, size),
  ],
  traffic: (volume) => volumeTraffic(volume.name),
  facts: (volume) => [
    ["Stored in", storedIn(volume)],
    ["Size", size(volume.size)],
    ["Allocated", volume.allocated !== null && size(volume.allocated)],
    ["Block size", `${volume.block_size} bytes`],
    ["Read-only", yesNo(volume.read_only)],
    ["Write cache", yesNo(volume.write_cache)],
    ["IOPS limit", volume.max_iops ? count(volume.max_iops) : "none"],
    ["Bandwidth limit", volume.max_bandwidth ? `${exactSize(volume.max_bandwidth)}/s` : "none"],
    ["Clone of", link("snapshots", volume.from_snapshot) ?? link("volumes", volume.from_volume)],
    ["File", code(volume.path ?? volume.stored_at)],
    ["Image", volume.image && h("a", { href: address("gateway") }, `${volume.pool}/${volume.image}`)],
    ["Its lock's holder", volume.holder],
    ["UUID", code(volume.uuid)],
    ["NGUID", code(volume.nguid)],
    ["The last rollback was given up", volume.rollback_error && h("span.bad", null, prose(volume.rollback_error))],
  ],
  sections(volume) {
    const { name, backend } = volume;
    const own = snapshots.items()?.filter((each) => each.volume === name);
    const takesSnapshots = backend === "pool" || backend === "file";
    const ready =
      own
        ?.filter((each) => each.state === "ready")
        .toSorted((one, other) => other.created.localeCompare(one.created)) ?? [];
    const rollBack = ready.length > 0 && rollBackButton(name, ready);
    return [
      card(
        "Exports",
        listOf(exportKind, exportsOf(name), { empty: "It is in no export, so no host can reach it." }),
        createButton(exportKind, { name, volumes: [name] }),
      ),
      takesSnapshots &&
        card("Snapshots", listOf(snapshots, own, { without: ["Volume", "Pool"] }), [
          rollBack,
          createButton(snapshots, { volume: name }),
        ]),
      reservationCard(volume),
    ];
  },
  actions: (volume) => [
    volume.state === "offline" && action("Accept", () => accept(volume.name)),
    isImage(volume) && handOver(volume),
    volume.backend === "pool" &&
      cloneButton({ pool: volume.pool, from_volume: volume.name, block_size: volume.block_size }),
  ],
  fields,
  request: ({ own_pool, ...body }) => ({ body: withoutEmpty({ pool: own_pool ?? null, ...body }) }),
  remove: (name) => remove(volumes, name, deletion),
};
