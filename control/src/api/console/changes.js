// The changes that every kind of resource has.

import { isRefusal, Refusal, request } from "./api.js";
import { ask, done } from "./dialog.js";
import { address } from "./parts.js";

/** @import {Options} from "./api.js" */
/** @import {Form} from "./dialog.js" */
/** @import {Values} from "./fields.js" */
/** @import {Kind} from "./resource.js" */

/** @type {(kind: Kind<any>, name: string) => string} */
const pathOf = (kind, name) => `${kind.view}/${encodeURIComponent(name)}`;

/** @type {(values: Values) => Values} */
export const withoutEmpty = (values) =>
  Object.fromEntries(Object.entries(values).filter(([, value]) => value !== null && value !== false));

/**
 * @template {Resource} T
 * @param {Kind<T>} kind
 * @param {Values} [values] What the fields begin with.
 */
export function create(kind, values) {
  ask({
    title: `Create ${kind.article ?? "a"} ${kind.noun}`,
    fields: kind.fields?.(undefined, values),
    values,
    verb: "Create",
    async send(values) {
      const given = Object.fromEntries(Object.entries(values).filter(([, value]) => value !== null));
      const answer = await request("POST", kind.view, kind.request?.(given) ?? { body: given });
      // Before all else, as it may hold a secret that no later answer has.
      setTimeout(() => kind.created?.(answer.body));
      await done(answer, `Created ${kind.noun} ${kind.key(answer.body)}.`);
      location.hash = address(kind.view, kind.key(answer.body));
    },
  });
}

/**
 * The resource as it was stated: a value that the appliance chose shows as an empty field.
 * @type {(item: Resource) => Values}
 */
const stated = (item) => ({
  ...item,
  ...Object.fromEntries(Object.entries(item.chosen ?? {}).map(([name, { stated }]) => [name, stated])),
});

/**
 * Sends only the fields that were changed, and only if nobody else has changed the resource.
 * @template {Resource} T
 * @param {Kind<T>} kind
 * @param {string} name
 */
export async function edit(kind, name) {
  const path = pathOf(kind, name);
  let seen = await request("GET", path);
  const fields = kind.fields?.(seen.body) ?? [];
  ask({
    title: `Edit ${kind.noun} ${name}`,
    intro: kind.editNote,
    fields,
    values: { ...stated(seen.body), ...kind.values?.(seen.body) },
    verb: "Save",
    async send(values, changed) {
      try {
        const body = kind.patch?.(changed, values) ?? changed;
        await done(await request("PATCH", path, { body, tag: seen.tag }), `Saved ${kind.noun} ${name}.`);
      } catch (error) {
        if (!isRefusal(error, "precondition_failed")) throw error;
        const before = seen.body;
        seen = await request("GET", path);
        const differences = fields
          .map(({ name, label }) => [label, JSON.stringify(before[name]), JSON.stringify(seen.body[name] ?? null)])
          .filter(([, old, now]) => (old ?? "null") !== now)
          .map(([label, , now]) => ` ${label} is now \`${now}\`.`);
        const text = `somebody else has changed this ${kind.noun}, so nothing was saved.${differences.join("")} Save again to make your changes as well.`;
        throw new Refusal({ code: "precondition_failed", error: text });
      }
    },
  });
}

/** @type {(noun: string) => Refusal} */
export const changedMeanwhile = (noun) =>
  new Refusal({
    code: "precondition_failed",
    error: `this ${noun} has changed since you were asked, so nothing was done. Cancel, and look again.`,
  });

/**
 * @typedef {object} Question
 * @property {string} method
 * @property {string} [path] Beneath the resource's.
 * @property {(values: Values) => Options} [options]
 * @property {(values: Values) => Promise<void>} [recheck] Throws if what the ETag does not cover has changed.
 * @property {string} outcome
 */

/**
 * A question about the resource as it is now. If that has changed by the time of the answer, nothing is done.
 * @template {Resource} T
 * @param {Kind<T>} kind
 * @param {string} name
 * @param {(item: T) => Omit<Form, "send"> & Question} describe
 */
export async function confirm(kind, name, describe) {
  const { body, tag } = await request("GET", pathOf(kind, name));
  const { method, path, options, recheck, outcome, ...form } = describe(body);
  ask({
    ...form,
    name,
    async send(values) {
      await recheck?.(values);
      const answer = await request(method, pathOf(kind, name) + (path ?? ""), { ...options?.(values), tag }).catch(
        (error) => {
          throw isRefusal(error, "precondition_failed") ? changedMeanwhile(kind.noun) : error;
        },
      );
      if (method === "DELETE" && !path) location.hash = address(kind.view);
      await done(answer, outcome);
    },
  });
}

/** @typedef {Pick<Form, "intro" | "fields" | "loss"> & Pick<Question, "options" | "recheck">} Deletion */

/** @type {<T extends Resource>(kind: Kind<T>, name: string, describe: (item: T) => Deletion) => Promise<void>} */
export const remove = (kind, name, describe) =>
  confirm(kind, name, (item) => ({
    title: `Delete ${kind.noun} ${name}`,
    verb: "Delete",
    isDisruptive: true,
    method: "DELETE",
    outcome: `Deleted ${kind.noun} ${name}.`,
    ...describe(item),
  }));

/**
 * A change that is one request, and needs no precondition.
 * @type {(form: Omit<Form, "send">, outcome: string, what: (values: Values) => [string, string, Options?]) => void}
 */
export const perform = (form, outcome, what) => {
  ask({ ...form, send: async (values) => done(await request(...what(values)), outcome) });
};
