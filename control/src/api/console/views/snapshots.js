import { request, route } from "../api.js";
import { changedMeanwhile, confirm, remove } from "../changes.js";
import { action, ask, done } from "../dialog.js";
import { LABELS, NAME } from "../fields.js";
import { clock, size } from "../figures.js";
import { card, code, link, time } from "../parts.js";
import { listOf } from "../resource.js";
import { store, watchList } from "../store.js";
import { figure } from "../table.js";
import { cloneButton, volumes } from "./volumes.js";

/** @import {Content} from "../dom.js" */

/**
 * A snapshot may have been deleted, and taken again under its name.
 * @param {Snapshot | undefined} asked
 */
async function requireSame(asked) {
  /** @type {{body: Snapshot[]}} */
  const { body } = await request("GET", "snapshots", { query: { volume: asked?.volume } });
  if (!body.some((each) => each.name === asked?.name && each.pool === asked.pool && each.created === asked.created)) {
    throw changedMeanwhile("snapshot");
  }
}

/** @type {(snapshot: Snapshot) => [string, string]} */
const asOption = ({ name, created }) => [name, `${name}, taken ${clock(created)}`];

/** @type {(volume: string, choices: Snapshot[]) => Content} */
export const rollBackButton = (volume, choices) =>
  action(
    "Roll back",
    () =>
      confirm(volumes, volume, () => ({
        title: `Roll back volume ${volume}`,
        intro: "No host may be connected to an export that has it. Later snapshots stay.",
        fields: [{ name: "snapshot", label: "To the snapshot", type: "select", options: choices.map(asOption) }],
        loss: ({ snapshot }) =>
          `All that was written to volume ${volume} since snapshot ${snapshot} was taken is destroyed.`,
        verb: "Roll back",
        method: "POST",
        path: "/rollback",
        options: (body) => ({ body }),
        recheck: ({ snapshot }) => requireSame(choices.find((each) => each.name === snapshot)),
        outcome: `Rolled back volume ${volume}.`,
      })),
    "danger",
  );

/** @param {Snapshot} snapshot */
const loss = ({ volume, created }) =>
  `The data that volume ${volume} had at ${clock(created)} is destroyed. The volume itself, and clones, are not affected.`;

/** @param {string} name */
function removeSnapshot(name) {
  const twins = snapshots.items()?.filter((each) => each.name === name) ?? [];
  if (twins.length < 2) return remove(snapshots, name, (snapshot) => ({ loss: () => loss(snapshot) }));
  // A pool that came from another appliance can bring a name that is taken.
  return ask({
    title: `Delete snapshot ${name}`,
    intro: "More than one pool has a snapshot of this name.",
    fields: [
      {
        name: "pool",
        label: "Pool",
        type: "select",
        options: twins.map((each) => [each.pool, each.pool ?? "(none)"]),
      },
    ],
    loss: ({ pool }) => loss(twins.find((each) => each.pool === pool) ?? twins[0]),
    name,
    verb: "Delete",
    async send({ pool }) {
      // A name that two share has no ETag.
      await requireSame(twins.find((each) => each.pool === pool));
      await done(await request("DELETE", route`snapshots/${name}`, { query: { pool } }), `Deleted snapshot ${name}.`);
    },
  });
}

/** @type {import("../resource.js").Kind<Snapshot>} */
export const snapshots = {
  view: "snapshots",
  noun: "snapshot",
  about: "A snapshot keeps a volume's data as it was at one moment. To read one, clone it.",
  items: () => watchList("snapshots"),
  key: (snapshot) => snapshot.name,
  columns: [
    { title: "Volume", cell: (snapshot) => link("volumes", snapshot.volume) },
    { title: "Pool", cell: (snapshot) => link("pools", snapshot.pool) },
    {
      title: "Taken",
      cell: (snapshot) => time(snapshot.created),
      order: (snapshot) => Date.parse(snapshot.created),
      style: "short",
    },
    figure("Size", (snapshot) => snapshot.size, size),
    figure("Allocated", (snapshot) => snapshot.allocated, size),
  ],
  facts: (snapshot) => [
    ["Volume", link("volumes", snapshot.volume)],
    ["Pool", link("pools", snapshot.pool)],
    ["Taken", time(snapshot.created)],
    ["Size", size(snapshot.size)],
    ["Allocated", size(snapshot.allocated)],
    ["Raw image", code(snapshot.stored_at)],
  ],
  sections: ({ name }) =>
    card(
      "Clones",
      listOf(
        volumes,
        store.status.volumes.filter((each) => each.from_snapshot === name),
        { empty: "No clones." },
      ),
    ),
  actions(snapshot) {
    const { name, volume, pool, block_size } = snapshot;
    return [pool && cloneButton({ pool, from_snapshot: name, block_size }), rollBackButton(volume, [snapshot])];
  },
  fields(snapshot) {
    if (snapshot) return [{ ...LABELS, isAdvanced: false }];
    const options = store.status.volumes
      .filter(({ backend }) => backend === "pool" || backend === "file")
      .map((each) => each.name);
    return [{ name: "volume", label: "Volume", isRequired: true, options }, NAME, LABELS];
  },
  remove: removeSnapshot,
};
