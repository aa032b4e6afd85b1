import { Refusal, request, route } from "../api.js";
import { confirm, remove } from "../changes.js";
import { action, ask, done } from "../dialog.js";
import { LABELS, NAME } from "../fields.js";
import { clock, size } from "../figures.js";
import { card, code, link, time } from "../parts.js";
import { listOf } from "../resource.js";
import { store, watchList } from "../store.js";
import { figure } from "../table.js";
import { cloneButton, volumes } from "./volumes.js";

/** @import {Content} from "../dom.js" */

/** @type {(volume: string, choices: [string, string][]) => Content} */
export const rollBackButton = (volume, choices) =>
  action(
    "Roll back",
    () =>
      confirm(volumes, volume, () => ({
        title: `Roll back volume ${volume}`,
        intro: "No host may be connected to an export that has it. Later snapshots stay.",
        fields: [{ name: "snapshot", label: "To the snapshot", type: "select", options: choices }],
        loss: ({ snapshot }) =>
          `All that was written to volume ${volume} since snapshot ${snapshot} was taken is destroyed.`,
        verb: "Roll back",
        method: "POST",
        path: "/rollback",
        options: (body) => ({ body }),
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
      // A name that two share has no ETag, so the list must show that it is still the one that was asked about.
      const asked = twins.find((each) => each.pool === pool);
      /** @type {{body: Snapshot[]}} */
      const { body } = await request("GET", "snapshots", { query: { volume: asked?.volume, pool } });
      if (!body.some((each) => each.name === name && each.pool === pool && each.created === asked?.created)) {
        const error = "this snapshot has changed since you were asked, so nothing was done. Cancel, and look again.";
        throw new Refusal({ code: "precondition_failed", error });
      }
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
  actions: ({ name, volume, pool, block_size, created }) => [
    pool && cloneButton({ pool, from_snapshot: name, block_size }),
    rollBackButton(volume, [[name, `${name}, taken ${clock(created)}`]]),
  ],
  fields(snapshot) {
    if (snapshot) return [{ ...LABELS, isAdvanced: false }];
    const options = store.status.volumes
      .filter(({ backend }) => backend === "pool" || backend === "file")
      .map((each) => each.name);
    return [{ name: "volume", label: "Volume", isRequired: true, options }, NAME, LABELS];
  },
  remove: removeSnapshot,
};
