// Forms in a modal dialog, which no refresh touches. A refusal appears beside its field, and all that was typed stays.

import { Refusal, signIn } from "./api.js";
import { announce, h, render } from "./dom.js";
import { read, show } from "./fields.js";
import { button, code, prose } from "./parts.js";
import { refresh, store } from "./store.js";

/** @import {Content} from "./dom.js" */
/** @import {Field, Values} from "./fields.js" */
/**
 * @typedef {object} Form
 * @property {string} title
 * @property {Content} [intro]
 * @property {Field[]} [fields]
 * @property {Values} [values] What the fields begin with.
 * @property {string} verb The label of the button that sends it.
 * @property {boolean} [isDisruptive]
 * @property {(values: Values) => Content} [loss] The data that it would destroy. If any, `name` must be typed.
 * @property {string} [name]
 * @property {(values: Values, changed: Values) => Promise<unknown>} send Has only the fields that are shown.
 */

const CONFIRMATION = "confirmation";

/** @param {string} title */
function openDialog(title) {
  const dialog = document.body.appendChild(document.createElement("dialog"));
  dialog.ariaLabel = title;
  dialog.addEventListener("close", () => dialog.remove());
  return dialog;
}

/** @type {(title: string, content: Content) => void} */
export function tell(title, content) {
  const dialog = openDialog(title);
  render(dialog, [
    h("h2", null, title),
    content,
    h("div.toast", { role: "status" }),
    h(
      "div.actions",
      null,
      button("Close", () => dialog.close(), "primary"),
    ),
  ]);
  dialog.showModal();
}

/** @type {(error: unknown) => string} */
const explain = (error) =>
  error instanceof Refusal
    ? error.message
    : "the appliance did not answer. A change may still have been made, so look before you repeat it";

/** @type {(form: Form) => Promise<boolean>} Whether it was sent, and accepted. */
export function ask({ title, intro, fields = [], values: initial = {}, verb, isDisruptive, loss, name, send }) {
  const dialog = openDialog(title);
  let values = initial;
  let isBusy = false;
  /** @type {{field?: string, text: string} | null} */
  let refusal = null;

  const data = () => new FormData(dialog.querySelector("form") ?? undefined);
  const isShown = (/** @type {Field} */ field) => field.when?.(values) ?? true;
  /** @type {(fields: Field[], from?: FormData) => Values} */
  const readAll = (fields, from = data()) => Object.fromEntries(fields.map((field) => [field.name, read(field, from)]));

  function draw() {
    const lost = loss?.(values);
    const shown = (/** @type {Field} */ field) =>
      show(field, initial[field.name], isShown(field), refusal?.field === field.name && prose(refusal.text));
    const advanced = fields.filter((field) => field.isAdvanced);
    const style = lost || isDisruptive ? "button.danger.filled" : "button.primary";
    render(
      dialog,
      h(
        "form",
        { onsubmit, oninput, "aria-busy": String(isBusy) },
        h("h2", null, title),
        intro && h("p", { key: "intro" }, intro),
        fields.filter((field) => !field.isAdvanced).map(shown),
        advanced.length > 0 && h("details", null, h("summary", null, "More settings"), advanced.map(shown)),
        lost && h("p.callout.bad.loss", { key: "loss" }, lost, " This cannot be undone."),
        shown({ name: CONFIRMATION, label: `Type ${name} to confirm`, when: () => Boolean(lost) }),
        h("p.callout.bad.refusal", { key: "refusal", role: "alert" }, refusal && !refusal.field && prose(refusal.text)),
        h(
          "div.actions",
          { key: "actions" },
          button(isBusy ? "Close" : "Cancel", () => dialog.close()),
          h(style, { "aria-disabled": String(isBusy) }, isBusy ? "Working…" : verb),
        ),
      ),
    );
  }

  function oninput() {
    values = { ...initial, ...readAll(fields.filter(({ type }) => type !== "pairs")) };
    draw();
  }

  /** @param {Event} event */
  async function onsubmit(event) {
    event.preventDefault();
    if (isBusy) return;
    [isBusy, refusal] = [true, null];
    oninput();
    try {
      if (loss?.(values) && data().get(CONFIRMATION) !== name) {
        throw new Refusal({ code: "invalid", field: CONFIRMATION, error: `that is not \`${name}\`` });
      }
      const [before, now] = [readAll(fields, untouched), readAll(fields.filter(isShown))];
      const isChanged = (/** @type {string} */ name) =>
        JSON.stringify(now[name] ?? null) !== JSON.stringify(before[name]);
      // What was set, and no longer applies, returns to its default.
      const changed = Object.keys(before).filter(
        (name) => isChanged(name) && (name in now || (before[name] && wasShown.has(name))),
      );
      await send(now, Object.fromEntries(changed.map((name) => [name, now[name] ?? null])));
      dialog.close("accepted");
    } catch (error) {
      refuse(error);
    }
  }

  /** @param {unknown} error */
  function refuse(error) {
    // Of `volumes[1].nsid`, the first or the last part.
    const parts = (error instanceof Refusal && error.field?.split(/[.[]/)) || [];
    const blamed = (/** @type {string} */ part) =>
      fields.find((each) => isShown(each) && [each.name, each.standsFor].includes(part));
    const field =
      parts[0] === CONFIRMATION ? CONFIRMATION : (blamed(parts[0] ?? "") ?? blamed(parts.at(-1) ?? ""))?.name;
    [isBusy, refusal] = [false, { field, text: explain(error) }];
    if (!dialog.open) return tell(`${title}: refused`, h("p.callout.bad", null, prose(refusal.text)));
    draw();
    const input = /** @type {HTMLElement | null} */ (field ? dialog.querySelector(`[name="${field}"]`) : null);
    input?.closest("details")?.setAttribute("open", "");
    input?.focus();
    (input?.closest(".field") ?? dialog.querySelector("[role=alert]"))?.scrollIntoView({ block: "nearest" });
  }

  draw();
  const untouched = data();
  oninput();
  const wasShown = new Set(fields.filter(isShown).map((field) => field.name));
  dialog.showModal();
  return new Promise((resolve) => dialog.addEventListener("close", () => resolve(dialog.returnValue === "accepted")));
}

/** @type {(needsAdmin: boolean) => Promise<boolean>} */
export const askForToken = (needsAdmin) =>
  ask({
    title: needsAdmin ? "Sign in to make changes" : "Sign in",
    intro: [
      [
        "The token is in ",
        code("admin.token"),
        " in the appliance's state directory, which for the package is ",
        code("/var/lib/rocewell"),
        ". ",
      ],
      !needsAdmin && ["The one in ", code("monitor.token"), " can only read. "],
      !isSecureContext && h("strong.bad", null, "This is plain HTTP, so the token will cross the network unencrypted."),
    ],
    fields: [{ name: "token", label: "Token", type: "secret", isRequired: true }],
    verb: "Sign in",
    async send({ token }) {
      const found = await signIn(token ?? "");
      if (found !== "none") await refresh();
      if (found === "none" || (found === "monitor" && needsAdmin)) {
        const error = found === "none" ? "that is not the token" : "that token can only read";
        throw new Refusal({ code: "unauthorized", field: "token", error });
      }
    },
  });

let isOpening = false;

/**
 * A button that begins a change, and first asks for the admin token if need be.
 * @type {(label: string, begin: () => unknown, style?: string, name?: string) => Content}
 */
export const action = (label, begin, style, name) =>
  button(
    label,
    async () => {
      if (isOpening || (store.status.token !== "admin" && !(await askForToken(true)))) return;
      isOpening = true;
      try {
        await begin();
      } catch (error) {
        tell(
          label,
          h("p.callout.bad", null, prose(error instanceof Refusal ? error.message : "the appliance does not answer")),
        );
      } finally {
        isOpening = false;
      }
    },
    style,
    name,
  );

/**
 * Shows the outcome of a change that was accepted.
 * @type {(answer: import("./api.js").Answer, text: string) => Promise<void>}
 */
export async function done({ status }, text) {
  await refresh();
  announce(status === 202 ? "That is accepted, and is not in effect yet. The work goes on." : text);
}
