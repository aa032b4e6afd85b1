import { confirm, create, remove } from "../changes.js";
import { action } from "../dialog.js";
import { allWith, CEPH_FIELDS, LABELS, NAME } from "../fields.js";
import { size } from "../figures.js";
import { card, code, space, yesNo } from "../parts.js";
import { createButton, listOf } from "../resource.js";
import { store } from "../store.js";
import { figure, table } from "../table.js";
import { volumeTraffic } from "../traffic.js";
import { snapshots } from "./snapshots.js";
import { volumes } from "./volumes.js";

/** @import {Field} from "../fields.js" */

/** @type {Field[]} */
const PLACE = [
  {
    name: "path",
    label: "Directory",
    isRequired: true,
    when: ({ backend }) => backend === "directory",
    hint: "Within the config file's data_dirs. Snapshots need XFS or btrfs.",
  },
  ...allWith({ when: ({ backend }) => backend === "rbd" }, [
    { name: "ceph_pool", label: "Ceph pool", isRequired: true },
    ...CEPH_FIELDS,
  ]),
];

/** @param {Pool} pool */
const volumesIn = (pool) =>
  store.status.volumes.filter((volume) => volume.backend === "pool" && volume.pool === pool.name);

/** @param {string} name */
const accept = (name) =>
  confirm(pools, name, () => ({
    title: `Accept pool ${name}`,
    intro:
      "Do this after you have replaced its disk. If the disk is only not mounted, mount it, and the pool returns by itself.",
    loss: () =>
      "The pool becomes whatever is in its place now, or an empty pool. The volumes and snapshots of the lost pool are given up.",
    verb: "Accept",
    method: "POST",
    path: "/accept",
    outcome: `Accepted pool ${name}.`,
  }));

/** @param {Pool} pool */
const undeclared = (pool) =>
  table({
    name: "undeclared volumes",
    rows: pool.undeclared,
    key: (name) => name,
    columns: [
      { title: "Name", cell: (name) => name },
      {
        title: "",
        cell: (name) => action("Serve", () => create(volumes, { name, own_pool: pool.name }), "plain", `Serve ${name}`),
      },
    ],
  });

/** @type {import("../resource.js").Kind<Pool>} */
export const pools = {
  view: "pools",
  noun: "pool",
  about: "A pool is a directory or a Ceph pool that holds volumes and their snapshots.",
  items: () => store.status.pools,
  key: (pool) => pool.name,
  columns: [
    {
      title: "Used",
      cell: (pool) => space(pool.used, pool.capacity),
      order: (pool) => (pool.used ?? 0) / (pool.capacity || 1),
      style: "short",
    },
    figure("Provisioned", (pool) => pool.provisioned, size),
    figure("Available", (pool) => pool.available, size),
    figure("Volumes", (pool) => pool.volumes),
  ],
  traffic: (pool) => volumeTraffic(...volumesIn(pool).map((volume) => volume.name)),
  facts: (pool) => [
    [pool.backend === "rbd" ? "Used in Ceph" : "Used on its filesystem", space(pool.used, pool.capacity)],
    ["Provisioned", size(pool.provisioned)],
    ["Available for volumes", size(pool.available)],
    ["Overcommit", yesNo(pool.overcommit)],
    ["Directory", code(pool.path)],
    ["Ceph pool", code(pool.ceph_pool)],
    ["Ceph config", code(pool.ceph_config)],
    ["Ceph user", pool.ceph_user],
  ],
  sections: (pool) => [
    card(
      "Volumes",
      listOf(volumes, volumesIn(pool), { without: ["Stored in"] }),
      createButton(volumes, { own_pool: pool.name }),
    ),
    pool.undeclared.length > 0 && card("Volumes that it holds, and that are not served", undeclared(pool)),
    card(
      "Snapshots",
      listOf(
        snapshots,
        snapshots.items()?.filter((each) => each.pool === pool.name),
        { without: ["Pool"] },
      ),
    ),
  ],
  actions: (pool) => pool.state === "offline" && action("Accept", () => accept(pool.name)),
  fields: (pool) => [
    ...(pool
      ? []
      : [
          NAME,
          /** @type {Field} */ ({
            name: "backend",
            label: "Backend",
            type: "select",
            options: [
              ["directory", "A directory"],
              ["rbd", "A Ceph pool"],
            ],
          }),
        ]),
    ...(!pool || pool.state === "offline" ? PLACE : []),
    {
      name: "overcommit",
      label: "Overcommit",
      type: "check",
      hint: "Admit volumes that it could not hold in full. Writes then fail when it runs out.",
    },
    { ...LABELS, isAdvanced: !pool },
  ],
  remove: (name) =>
    remove(pools, name, () => ({
      intro:
        "No data is lost. A pool that holds anything is not deleted. One that is offline, or in Ceph, is only forgotten.",
    })),
};
