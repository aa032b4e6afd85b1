// Health first, then traffic and space. An appliance that serves nothing yet is shown how to begin.

import { h } from "../dom.js";
import { eventsCard } from "../events.js";
import { plural } from "../figures.js";
import { address, badge, card, heading, problemList, prose } from "../parts.js";
import { totalPlots } from "../plot.js";
import { createButton, listOf } from "../resource.js";
import { store, watchList } from "../store.js";
import { table, trafficColumns } from "../table.js";
import { connectionTraffic, objectTraffic } from "../traffic.js";
import { accessKeys } from "./access-keys.js";
import { buckets } from "./buckets.js";
import { exportKind } from "./exports.js";
import { listeners } from "./listeners.js";
import { pools } from "./pools.js";
import { volumes } from "./volumes.js";

/** @import {Content} from "../dom.js" */

/** More than these are behind a disclosure, so that the rest of the page stays within reach. */
const PROBLEMS_SHOWN = 5;
const BLOCK_PROTOCOLS = { "nvme-rdma": "NVMe over RoCE", "nvme-tcp": "NVMe over TCP", direct: "Direct blocks" };

function healthCard() {
  const { problems, notices } = store.status;
  const more = problems.slice(PROBLEMS_SHOWN);
  return card(problems.length ? "Problems" : "Health", [
    problems.length
      ? problemList(problems.slice(0, PROBLEMS_SHOWN))
      : h(
          "p",
          null,
          store.isStale
            ? "There were no problems when the appliance last answered."
            : [badge("Healthy", "good"), " There are no problems."],
        ),
    more.length > 0 && h("details", null, h("summary", null, plural(more.length, "more problem")), problemList(more)),
    notices.map((notice) => h("p.quiet.notice", null, h("b", null, "Notice: "), prose(notice))),
  ]);
}

/** @type {(title: string, steps: [boolean, string, Content][]) => Content} */
const steps = (title, steps) =>
  h(
    "div",
    null,
    h("h3", null, title),
    h(
      "ol",
      null,
      steps.map(([isDone, text, control]) =>
        h("li", null, h("div", null, h("span", null, text), isDone ? badge("done", "good") : control)),
      ),
    ),
  );

function beginning() {
  const { status } = store;
  if (status.exports.length) return null;
  const hasKey = Boolean(watchList("access-keys")?.length);
  const isS3 = (/** @type {Listener} */ each) => each.protocol === "s3";
  const hasBlockListener = status.listeners.some((each) => !isS3(each) && !each.discovery_only);
  if (hasKey && status.buckets.length && status.listeners.some(isS3)) return null;
  return card("How to begin", [
    h(
      "div.steps",
      null,
      steps("Serve a disk", [
        [
          status.pools.length > 0,
          "Make a pool, from a directory or a Ceph pool. A trial in RAM needs none.",
          createButton(pools),
        ],
        [status.volumes.length > 0, "Make a volume, which a host sees as a disk.", createButton(volumes)],
        [hasBlockListener, "Listen on an address that hosts can reach.", createButton(listeners)],
        [false, "Export the volume. The export shows the command that connects to it.", createButton(exportKind)],
      ]),
      steps("Serve objects by S3", [
        [status.buckets.length > 0, "Make a bucket.", createButton(buckets)],
        [hasKey, "Make an access key with a right in it.", createButton(accessKeys)],
        [status.listeners.some(isS3), "Listen for S3.", createButton(listeners, { protocol: "s3" })],
      ]),
    ),
    h(
      "p.quiet",
      null,
      prose("Pools, files and buckets that you make here must be within the `data_dirs` of the config file."),
    ),
  ]);
}

function protocols() {
  const { listeners, buckets } = store.status;
  const rows = Object.entries(BLOCK_PROTOCOLS).flatMap(([protocol, name]) => {
    const names = listeners.filter((each) => each.protocol === protocol).map((each) => each.name);
    return names.length ? [{ name, traffic: connectionTraffic("listener", ...names) }] : [];
  });
  if (buckets.length) rows.push({ name: "S3 and Arrow", traffic: objectTraffic() });
  /** @type {import("../table.js").Column<typeof rows[0]>[]} */
  const columns = [
    { title: "Protocol", cell: (row) => row.name },
    ...trafficColumns((/** @type {typeof rows[0]} */ row) => row.traffic),
  ];
  return (
    rows.length > 0 && card("Traffic by protocol", table({ name: "protocols", rows, columns, key: (row) => row.name }))
  );
}

function summary() {
  const { status } = store;
  const counts = {
    volume: status.volumes.length,
    export: status.exports.length,
    bucket: status.buckets.length,
    connection: status.connections,
  };
  const parts = Object.entries(counts).map(([noun, number]) => [
    " · ",
    h("a", { href: address(`${noun}s`) }, plural(number, noun)),
  ]);
  return [`Version ${status.version}`, parts];
}

/** @type {import("../main.js").View} */
export const overview = {
  view: "",
  title: "Overview",
  draw: () => [
    heading("Overview", summary()),
    healthCard(),
    beginning(),
    totalPlots(),
    eventsCard(() => true),
    protocols(),
    store.status.pools.length > 0 &&
      card("Pools", listOf(pools, store.status.pools, { without: ["Labels", "Mean latency", "Errors in all"] })),
  ],
};
