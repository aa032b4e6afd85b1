// Views describe elements, and `render` changes only what differs. So a refresh keeps the focus, the selection and
// what was typed. Strings become text nodes here, and nowhere do they become markup.

/** @typedef {{tag: string, attributes: Record<string, any>, children: (Markup | string)[]}} Markup */
/** @typedef {Markup | string | number | null | undefined | false | Content[]} Content */

const SVG_TAGS = new Set(["svg", "path", "line"]);
/** @type {WeakMap<Node, Markup>} */
const shown = new WeakMap();

/**
 * `key` tells siblings apart, and `onclick` and its kin are handlers.
 * @param {string} selector A tag and its classes, such as `p.quiet`.
 * @param {Record<string, any> | null} [attributes]
 * @param {Content[]} children
 * @returns {Markup}
 */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  return { tag, attributes: { class: classes.join(" ") || null, ...attributes }, children: flat(children) };
}

/** @type {(content: Content) => (Markup | string)[]} */
function flat(content) {
  if (Array.isArray(content)) return content.flatMap(flat);
  if (typeof content === "number") return [String(content)];
  return content ? [content] : [];
}

/** @type {(content: Content) => string} */
export const textOf = (content) =>
  flat(content)
    .map((each) => (typeof each === "string" ? visible(each) : textOf(each.children)))
    .join("");

/**
 * Spells out the characters that would hide or reorder the text of a name that a peer chose.
 * @param {string} text
 */
export const visible = (text) =>
  text.replace(/(?![\n\t])[\p{Cc}\p{Cf}\p{Zl}\p{Zp}]/gu, (each) => `\\u{${each.codePointAt(0)?.toString(16)}}`);

/** @type {(markup: Markup | string | undefined) => string} */
const identity = (markup) => (typeof markup === "object" ? `${markup.tag} ${markup.attributes.key ?? ""}` : "");

/** @type {(parent: Element, content: Content) => void} */
export function render(parent, content) {
  /** @type {Map<string, ChildNode[]>} */
  const spare = new Map();
  for (const node of parent.childNodes) {
    const id = identity(shown.get(node));
    spare.get(id)?.push(node) ?? spare.set(id, [node]);
  }
  const nodes = flat(content).map((markup) => update(spare.get(identity(markup))?.shift(), markup));
  for (const node of [...spare.values()].flat()) node.remove();

  let next = parent.firstChild;
  for (const node of nodes) {
    // To move a node would cost it the focus or the selection, so its siblings move around it.
    if (node === next || (next && node.parentNode === parent && isInUse(node))) {
      while (next && next !== node) {
        next = next.nextSibling;
        next?.previousSibling?.remove();
      }
      next = node.nextSibling;
    } else {
      parent.insertBefore(node, next);
    }
  }
}

/** @type {(node: Node) => boolean} */
const isInUse = (node) => node.contains(document.activeElement) || node.contains(getSelection()?.anchorNode ?? null);

/** @type {(old: ChildNode | undefined, markup: Markup | string) => ChildNode} */
function update(old, markup) {
  if (typeof markup === "string") {
    const [node, text] = [old ?? document.createTextNode(""), visible(markup)];
    if (node.nodeValue !== text) node.nodeValue = text;
    return node;
  }
  const { tag, attributes } = markup;
  const namespace = SVG_TAGS.has(tag) ? "http://www.w3.org/2000/svg" : "http://www.w3.org/1999/xhtml";
  const element = old instanceof Element ? old : document.createElementNS(namespace, tag);
  const before = shown.get(element)?.attributes ?? {};
  for (const name of Object.keys({ ...before, ...attributes })) {
    const value = attributes[name] ?? false;
    if (name === "key" || value === (before[name] ?? false)) continue;
    if (name.startsWith("on")) Reflect.set(element, name, value || null);
    else if (value === false) element.removeAttribute(name);
    else element.setAttribute(name, value === true ? "" : value);
  }
  shown.set(element, markup);
  render(element, markup.children);
  return element;
}

/** @param {string} selector */
export const find = (selector) => /** @type {HTMLElement} */ (document.querySelector(selector));

/** Has the present view drawn again. */
export const redraw = () => dispatchEvent(new Event("redraw"));

/** @param {string} text */
export function announce(text) {
  // What is behind a dialog is neither seen nor read out.
  const toast = find("dialog[open] .toast") ?? find("#toast");
  const message = h("p", { key: performance.now() }, text);
  render(toast, message);
  setTimeout(() => toast.firstChild && shown.get(toast.firstChild) === message && render(toast, null), 6000);
}
