import { route } from "../api.js";
import { perform, remove } from "../changes.js";
import { action, tell } from "../dialog.js";
import { h } from "../dom.js";
import { LABELS, NAME } from "../fields.js";
import { size } from "../figures.js";
import { card, copyable, joined, link } from "../parts.js";
import { store, watchList } from "../store.js";
import { table } from "../table.js";
import { traffic } from "../traffic.js";

/** @import {Content} from "../dom.js" */
/** @import {Field} from "../fields.js" */

const RIGHTS_IN_A_LIST = 3;
const TARGETS = "A bucket, a pattern such as run-*, or a prefix such as data/team-a/*.";

/** @type {(target: string) => Content} */
function targetLink(target) {
  const [bucket] = target.split("/");
  return bucket.includes("*") ? target : link("buckets", bucket, target);
}

/** @type {(id: string, right?: [string, string]) => void} */
function putRight(id, right) {
  /** @type {Field} */
  const target = {
    name: "target",
    standsFor: "buckets",
    label: "In",
    isRequired: true,
    hint: TARGETS,
    options: store.status.buckets.map((each) => each.name),
  };
  perform(
    {
      title: right ? `The right of ${id} in ${right[0]}` : `Give ${id} a right`,
      fields: [
        ...(right ? [] : [target]),
        {
          name: "access",
          label: "Access",
          type: "select",
          options: ["read", "read-write", "manage"],
          hint: "manage also creates and deletes buckets, and sets their rules.",
        },
      ],
      values: { access: right?.[1] },
      verb: right ? "Save" : "Add",
    },
    `Saved access key ${id}.`,
    ({ target = right?.[0], access }) => [
      "PUT",
      route`access-keys/${id}/buckets/${target ?? ""}`,
      { query: { access } },
    ],
  );
}

/** @type {(id: string, target: string) => void} */
const removeRight = (id, target) =>
  perform(
    {
      title: `Remove the right of ${id} in ${target}`,
      intro: "Requests that need it are refused from now on.",
      verb: "Remove",
      isDisruptive: true,
    },
    `Saved access key ${id}.`,
    () => ["DELETE", route`access-keys/${id}/buckets/${target}`],
  );

/** @type {(key: AccessKey) => Content} */
function rightsCard({ id, owner, buckets }) {
  const buttons = (/** @type {[string, string]} */ right) => [
    action("Change", () => putRight(id, right), "plain", `Change ${right[0]}`),
    action("Remove", () => removeRight(id, right[0]), "danger", `Remove ${right[0]}`),
  ];
  const list = table({
    name: "rights",
    rows: Object.entries(buckets),
    key: ([target]) => target,
    columns: [
      { title: "In", cell: ([target]) => targetLink(target) },
      { title: "Access", cell: ([, access]) => access },
      { title: "", cell: (right) => owner === "api" && buttons(right) },
    ],
  });
  return card("Rights", list, owner === "api" && action("Add right", () => putRight(id)));
}

/** @type {(key: AccessKey) => Content} */
function rights(key) {
  const all = Object.entries(key.buckets);
  const shown = all.slice(0, RIGHTS_IN_A_LIST).map(([target, access]) => [targetLink(target), ` (${access})`]);
  return [joined(shown), all.length > shown.length && ` and ${all.length - shown.length} more`];
}

/** @type {import("../resource.js").Kind<AccessKey>} */
export const accessKeys = {
  view: "access-keys",
  noun: "access key",
  article: "an",
  about: "An access key is what an S3 client signs with. It has rights in buckets.",
  hasPrivateNames: true,
  items: () => watchList("access-keys"),
  key: (key) => key.id,
  keyTitle: "Id",
  columns: [{ title: "Rights", cell: rights }],
  traffic: ({ id }) => (store.status.token === "none" ? null : traffic((stats) => [[id, stats.s3.keys?.[id]]])),
  facts: (key) => [
    ["Secret", key.owner === "file" ? "in its secret_file" : "shown only when the key was made"],
    ["Buckets that it may make", key.max_buckets ?? "100, with the right to manage"],
    ["Quota of each of those", key.bucket_quota === null ? "none" : size(key.bucket_quota)],
  ],
  sections: rightsCard,
  concerns: (event, key) => event.access_key === key.id,
  fields: (key) => [
    ...(key
      ? []
      : [
          { ...NAME, name: "id", label: "Id" },
          /** @type {Field} */ ({
            name: "buckets",
            label: "Rights",
            type: "pairs",
            likelyValue: "read",
            hint: `One on each line, as models=read, read-write or manage. ${TARGETS}`,
          }),
        ]),
    {
      name: "max_buckets",
      label: "Buckets that it may make",
      type: "number",
      isAdvanced: !key,
      hint: "The default is 100. It needs the right to manage.",
    },
    { name: "bucket_quota", label: "Quota of each of those", type: "size", isAdvanced: !key },
    { ...LABELS, isAdvanced: !key },
  ],
  created: ({ id, secret }) =>
    tell(`The secret of access key ${id}`, [
      h("p.callout.warn", null, "Copy it now. It is not shown again."),
      copyable(secret ?? "", "the secret"),
      h("p", null, "For a shell:"),
      copyable(`export AWS_ACCESS_KEY_ID=${id} AWS_SECRET_ACCESS_KEY='${secret}'`, "the variables"),
    ]),
  remove: (name) =>
    remove(accessKeys, name, () => ({
      intro:
        "Clients that use it are refused from now on, and its secret cannot be brought back. No object is deleted.",
    })),
};
