// A form's fields: how each type shows a value of the API's, and reads one back. The appliance does the checking, so
// what cannot be read as its type is sent as it was typed.

import { Refusal } from "./api.js";
import { h } from "./dom.js";
import { exactSize } from "./figures.js";

/** @import {Content} from "./dom.js" */
/** @typedef {Record<string, any>} Values */
/**
 * @typedef {object} Field
 * @property {string} name The API's.
 * @property {string} [standsFor] The field that refusals name, if that is another.
 * @property {string} label
 * @property {"text" | "secret" | "number" | "size" | "check" | "select" | "several" | "lines" | "pairs"} [type]
 * @property {Content} [hint]
 * @property {string} [likelyValue] For pairs: what to suggest for a line that has only a key.
 * @property {(string | [unknown, string])[]} [options] Values, perhaps with their labels. For text, suggestions.
 * @property {(values: Values) => boolean} [when] Otherwise it is hidden, and not sent.
 * @property {boolean} [isRequired]
 * @property {boolean} [isAdvanced]
 */

/** @type {Field} */
export const LABELS = {
  name: "labels",
  label: "Labels",
  type: "pairs",
  hint: "One KEY=VALUE on each line.",
  isAdvanced: true,
};
/** @type {Field} */
export const NAME = {
  name: "name",
  label: "Name",
  isRequired: true,
  hint: "Letters, digits, dots, dashes and underscores.",
};

/** @type {Field[]} */
export const CEPH_FIELDS = [
  { name: "ceph_config", label: "Ceph config", hint: "The default is /etc/ceph/ceph.conf." },
  { name: "ceph_user", label: "Ceph user", hint: "The default is admin." },
];

/** @type {(name: string, label: string, hint?: string) => Field} A truth value that may be left to its default. */
export const choice = (name, label, hint) => ({
  name,
  label,
  hint,
  type: "select",
  options: [
    [null, "Default"],
    [true, "Yes"],
    [false, "No"],
  ],
});

/** @type {(shared: Partial<Field>, fields: Field[]) => Field[]} */
export const allWith = (shared, fields) => fields.map((field) => ({ ...shared, ...field }));

/** @type {(field: Field) => [unknown, string][]} */
const optionsOf = ({ options = [] }) => options.map((each) => (typeof each === "string" ? [each, each] : each));

/** A value with spaces at its ends, or with characters that cannot be seen, is written as JSON. */
const quoted = (/** @type {string} */ text) =>
  /^["\s]|\s$|[\p{C}\p{Zl}\p{Zp}]/u.test(text) ? JSON.stringify(text).replace(/[\p{C}\p{Zl}\p{Zp}]/gu, escaped) : text;
const escaped = (/** @type {string} */ text) =>
  text
    .split("")
    .map((unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, "0")}`)
    .join("");

/** @type {(field: Field, value: any, attributes: Record<string, unknown>) => Content} */
function control(field, value, attributes) {
  const typed = { ...attributes, autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
  const options = optionsOf(field);
  switch (field.type) {
    case "check":
      return h("input", { ...attributes, type: "checkbox", checked: Boolean(value) });
    case "select":
      return h(
        "select",
        attributes,
        options.map(([each, label], index) => h("option", { value: index, selected: each === value }, label)),
      );
    case "several":
      return h(
        "div.several",
        null,
        options.map(([each, label], index) =>
          h(
            "label",
            null,
            h("input", { type: "checkbox", name: field.name, value: index, checked: Boolean(value?.includes(each)) }),
            label,
          ),
        ),
      );
    case "lines":
      return h("textarea", { ...typed, rows: 3 }, (value ?? []).join("\n"));
    case "pairs":
      return h(
        "textarea",
        { ...typed, rows: 3 },
        Object.entries(value ?? {})
          .map(([key, each]) => `${key}=${quoted(each)}`)
          .join("\n"),
      );
    default: {
      const list = options.length > 0 && `${attributes.id}-options`;
      const text = field.type === "size" && typeof value === "number" ? exactSize(value) : String(value ?? "");
      return [
        h("input", { ...typed, type: field.type === "secret" ? "password" : "text", value: text, list }),
        list &&
          h(
            "datalist",
            { id: list },
            options.map(([each]) => h("option", { value: each })),
          ),
      ];
    }
  }
}

/** @type {(field: Field, initial: unknown, isShown: boolean, error: Content) => Content} */
export function show(field, initial, isShown, error) {
  const { name, label, type, hint, isRequired } = field;
  const id = `field-${name}`;
  const described = { "aria-describedby": `${id}-error ${id}-hint`, "aria-invalid": error ? "true" : null };
  const input = control(field, initial, { id, name, required: isRequired && isShown, ...described });
  const notes = [h("p.bad.refusal", { id: `${id}-error` }, error), h("p.quiet.hint", { id: `${id}-hint` }, hint)];
  if (type === "several")
    return h("fieldset.field", { key: name, hidden: !isShown, ...described }, h("legend", null, label), input, notes);
  const title = h("label", { for: id }, label);
  return h(
    type === "check" ? "div.field.check" : "div.field",
    { key: name, hidden: !isShown },
    type === "check" ? [input, title] : [title, input],
    notes,
  );
}

/** @type {(field: Field, data: FormData) => unknown} Null if it is empty. */
export function read(field, data) {
  const text = String(data.get(field.name) ?? "").trim();
  const lines = text
    .split("\n")
    .map((line) => line.trim())
    .filter(Boolean);
  const chosen = () => data.getAll(field.name).map((index) => optionsOf(field)[Number(index)][0]);
  switch (field.type) {
    case "check":
      return data.has(field.name);
    case "select":
      return chosen()[0] ?? null;
    case "several":
      return chosen().length ? chosen() : null;
    case "lines":
      return lines.length ? lines : null;
    case "pairs":
      return lines.length ? Object.fromEntries(lines.map((line) => pair(field, line))) : null;
    case "number":
    case "size":
      return /^\d{1,15}$/.test(text) ? Number(text) : text || null;
    default:
      return text || null;
  }
}

/** @type {(field: Field, line: string) => [string, string]} */
function pair(field, line) {
  try {
    const [, key, value] = /** @type {RegExpMatchArray} */ (line.match(/^([^=]+?)\s*=\s*(.*)$/s));
    return [key, value.startsWith('"') ? JSON.parse(value) : value];
  } catch {
    const form = field.likelyValue && !line.includes("=") ? `${line}=${field.likelyValue}` : "KEY=VALUE";
    throw new Refusal({ code: "invalid", field: field.name, error: `write ${JSON.stringify(line)} as ${form}` });
  }
}
