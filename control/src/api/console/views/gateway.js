import { perform } from "../changes.js";
import { action } from "../dialog.js";
import { h } from "../dom.js";
import { badge, card, facts, heading, link, prose, stateBadge } from "../parts.js";
import { store } from "../store.js";
import { table, trafficColumns } from "../table.js";
import { volumeTraffic } from "../traffic.js";
import { handOver, isImage } from "./volumes.js";

const drain = () =>
  perform(
    {
      title: "Drain this gateway",
      intro:
        "It gives up every image, and takes none until you resume it, even after a restart. Hosts wait for each image that no other gateway takes.",
      verb: "Drain",
      isDisruptive: true,
    },
    "This gateway is drained.",
    () => ["POST", "gateway/drain"],
  );

const resume = () =>
  perform(
    {
      title: "Resume this gateway",
      intro: "It stands by again. Images do not move back by themselves.",
      verb: "Resume",
    },
    "This gateway stands by again.",
    () => ["POST", "gateway/resume"],
  );

/** @param {Volume} volume */
const isOwned = ({ name }) => store.status.gateway.owned.includes(name);

/** @type {import("../table.js").Column<Volume>[]} */
const columns = [
  { title: "Volume", cell: (volume) => link("volumes", volume.name) },
  { title: "State", cell: (volume) => stateBadge(volume.state ?? "") },
  { title: "Image", cell: (volume) => `${volume.pool}/${volume.image ?? volume.name}` },
  { title: "Owned by", cell: (volume) => (isOwned(volume) ? "this gateway" : (volume.holder ?? "–")) },
  ...trafficColumns((/** @type {Volume} */ volume) => volumeTraffic(volume.name)),
  { title: "", cell: (volume) => isOwned(volume) && handOver(volume) },
];

/** @type {import("../main.js").View} */
export const gateway = {
  view: "gateway",
  title: "Gateway",
  draw() {
    const { id, drained, owned } = store.status.gateway;
    const rows = store.status.volumes.filter(isImage);
    const hasProblem = (/** @type {Volume} */ { state }) => state !== "online" && state !== "standby";
    return [
      heading(
        "Gateway",
        "Several appliances can serve the same Ceph images. One owns each image, and the others stand by.",
        drained
          ? action("Resume", resume, "primary")
          : (id !== null || rows.length > 0) && action("Drain", drain, "danger"),
      ),
      id === null &&
        h(
          "p.callout",
          null,
          prose(
            "this appliance shares no images. For that, give it an `id` under `[gateway]` in the config file, and restart it.",
          ),
        ),
      card(
        "Details",
        facts([
          ["Id", id ?? "none"],
          ["State", drained ? badge("drained", "warn") : badge("in service", "good")],
          ["Images owned", `${owned.length} of ${rows.length}`],
        ]),
      ),
      card("Images", table({ name: "images", rows, columns, key: (volume) => volume.name, hasProblem })),
    ];
  },
};
