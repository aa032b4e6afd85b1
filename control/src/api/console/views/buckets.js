import { request, route } from "../api.js";
import { changedMeanwhile, confirm, remove, withoutEmpty } from "../changes.js";
import { action } from "../dialog.js";
import { h } from "../dom.js";
import { LABELS } from "../fields.js";
import { count, plural, size } from "../figures.js";
import { card, code, copyable, link, space } from "../parts.js";
import { createButton, listOf } from "../resource.js";
import { store } from "../store.js";
import { figure } from "../table.js";
import { traffic } from "../traffic.js";
import { accessKeys } from "./access-keys.js";

/** @import {Content} from "../dom.js" */
/** @import {Field} from "../fields.js" */

/** @param {Listener} listener */
function endpoint({ address, tls_cert_file }) {
  // Of the addresses that a wildcard covers, the browser is known to reach this one.
  const reachable = address.replace(/^(0\.0\.0\.0|\[::\])/, location.hostname);
  const url = `${tls_cert_file ? "https" : "http"}://${reachable}`;
  return url.includes("[") ? `'${url}'` : url;
}

/** @type {(bucket: Bucket) => Content} */
function connectCard({ name }) {
  const commands = store.status.listeners
    .filter((each) => each.protocol === "s3")
    .map((each) =>
      h(
        "div.command",
        null,
        h("p", null, "With an access key, through listener ", link("listeners", each.name), ":"),
        copyable(`aws --endpoint-url ${endpoint(each)} s3 ls s3://${name}`, `the command for ${each.name}`),
      ),
    );
  return card(
    "Connect",
    commands.length ? commands : h("p.quiet", null, "There is no S3 listener, so no client can reach it by S3."),
  );
}

/** @param {string} name */
const accept = (name) =>
  confirm(buckets, name, () => ({
    title: `Accept bucket ${name}`,
    intro: "If its disk is only not mounted, mount it, and the bucket returns by itself.",
    loss: () =>
      "It is served as it is now, or made afresh if nothing is there. Objects that the present index lacks are given up.",
    verb: "Accept",
    method: "POST",
    path: "/accept",
    outcome: `Accepted bucket ${name}.`,
  }));

/** @type {Field[]} */
const CREATION = [
  { name: "name", label: "Name", isRequired: true, hint: "3 to 63 lower-case letters, digits, dots and dashes." },
  {
    name: "path",
    label: "Directory",
    hint: "Within the config file's data_dirs. The default is the bucket's name, in the first of them.",
  },
  {
    name: "layout",
    label: "Layout",
    type: "select",
    options: [
      ["store", "Store objects"],
      ["files", "Serve the files that are there, read-only"],
    ],
  },
  {
    name: "existing",
    label: "Serve the bucket that the directory holds already",
    type: "check",
    when: ({ layout }) => layout === "store",
    isAdvanced: true,
  },
];

/** @type {import("../resource.js").Kind<Bucket>} */
export const buckets = {
  view: "buckets",
  noun: "bucket",
  about: "A bucket holds objects, for S3 and Arrow clients that have an access key.",
  items: () => store.status.buckets,
  key: (bucket) => bucket.name,
  columns: [
    { title: "Layout", cell: (bucket) => bucket.layout },
    {
      title: "Used",
      cell: (bucket) => space(bucket.bytes, bucket.quota),
      order: (bucket) => bucket.bytes,
      style: "short",
    },
    figure("Objects", (bucket) => bucket.objects),
  ],
  traffic: ({ name }) => traffic((stats) => [[name, stats.s3.buckets[name]]]),
  facts: (bucket) => [
    ["Used", space(bucket.bytes, bucket.quota)],
    ["Quota", bucket.quota === null ? "none" : size(bucket.quota)],
    ["Objects", count(bucket.objects)],
    ["Unfinished uploads", bucket.uploads ? `${bucket.uploads}, of ${size(bucket.upload_bytes)}` : bucket.uploads],
    ["Layout", bucket.layout],
    ["Directory", code(bucket.path)],
    ["Made by the access key", link("access-keys", bucket.created_by)],
  ],
  lead: connectCard,
  sections: (bucket) =>
    card(
      "Access keys",
      listOf(
        accessKeys,
        accessKeys
          .items()
          ?.filter((key) => (store.status.token === "none" ? false : bucket.access_keys.includes(key.id))),
        {
          empty: store.status.token === "none" ? "Sign in to see them." : "No key has a right in it.",
        },
      ),
      createButton(accessKeys, { buckets: { [bucket.name]: bucket.layout === "files" ? "read" : "read-write" } }),
    ),
  concerns: (event, bucket) => event.bucket === bucket.name,
  actions: (bucket) => bucket.state === "offline" && action("Accept", () => accept(bucket.name)),
  fields: (bucket) => [
    ...(bucket ? [] : CREATION),
    {
      name: "quota",
      label: "Quota",
      type: "size",
      when: ({ layout }) => layout === "store",
      hint: "Such as 500 GiB, or empty for none.",
    },
    { ...LABELS, isAdvanced: !bucket },
  ],
  request: ({ existing, ...body }) => ({
    body: { path: body.name, ...body },
    query: withoutEmpty({ existing: existing ?? null }),
  }),
  remove: (name) =>
    remove(buckets, name, (bucket) => ({
      intro: [
        "It is no longer served, and keys lose their rights in it. ",
        code(bucket.path),
        bucket.layout === "store" ? " keeps its objects, unless you delete them too." : " is not touched.",
      ],
      fields:
        bucket.layout === "store" ? [{ name: "delete_objects", label: "Delete its objects too", type: "check" }] : [],
      loss: ({ delete_objects }) =>
        delete_objects &&
        `All objects in bucket ${name} are destroyed${bucket.objects === null ? "" : `: ${plural(bucket.objects, "object")}, of ${size(bucket.bytes)}`}.`,
      options: (values) => ({ query: withoutEmpty(values) }),
      async recheck({ delete_objects }) {
        const { body } = await request("GET", route`buckets/${name}`);
        if (delete_objects && (body.objects !== bucket.objects || body.bytes !== bucket.bytes)) {
          throw changedMeanwhile("bucket");
        }
      },
    })),
};
