// Creates elements, and updates the page without disturbing its reader. Text always becomes text nodes, never markup.

export const find = (selector) => document.querySelector(selector);

const present = (children) => children.flat(Infinity).filter((child) => ![null, undefined, false].includes(child));

/** Creates an element. `attributes` is an object, or else the element's classes. Null and false are left out. */
export function element(name, attributes, ...children) {
  const made = document.createElement(name);
  const all = typeof attributes === "string" ? { class: attributes || null } : attributes;
  for (const [key, value] of Object.entries(all)) {
    if (present([value]).length > 0) made.setAttribute(key, value);
  }
  made.append(...present(children));
  return made;
}

/** Creates a coloured label. The class `good` is for a claim that all is well now, which `panel` can take back. */
export const tag = (className, text) => element("span", `tag ${className}`, text);

/** Creates the element for a name that a user chose. It wraps, so that it is shown whole. */
export const name = (text, href) => element(href ? "a" : "span", { class: "name", href }, text);

const identity = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

function patchNode(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeType === Node.TEXT_NODE) {
    old.data = fresh.data;
    return;
  }
  // Whether a `details` element is open is the reader's choice.
  if (old instanceof HTMLDetailsElement) fresh.open = old.open;
  for (const key of old.getAttributeNames()) if (!fresh.hasAttribute(key)) old.removeAttribute(key);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
  patchChildren(old, fresh);
}

/** Makes the children of `parent` equal to those of `fresh`, and keeps each node that has a counterpart there. */
function patchChildren(parent, fresh) {
  const spare = Map.groupBy(parent.childNodes, identity);
  const wanted = [...fresh.childNodes].map((child) => {
    const old = spare.get(identity(child))?.shift();
    if (old) patchNode(old, child);
    return old ?? child;
  });
  for (const left of [...spare.values()].flat()) left.remove();
  // A node that is moved loses the focus, so the others move around the one that has it.
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Gives `parent` these children at once, and changes only what differs. It is for what the reader has asked for. */
export function patch(parent, ...children) {
  patchChildren(parent, element("div", "", children));
}

/** The content that waits for the reader to finish, by the element that is to get it. */
const postponed = new Map();
/** Whether a click is under way. Any change could then move its target from under the pointer. */
let isPressed = false;

/** Only the views wait for a selection to end. The warnings above them must always appear. */
function hasSelectedText(parent) {
  const selection = getSelection();
  return !selection.isCollapsed && find("main").contains(parent) && selection.containsNode(parent, true);
}

/**
 * Refreshes `parent` as `patch` does, so the focus stays, and a live region speaks only when its text has changed. It
 * waits while a click is under way, or while text in `parent` is selected.
 */
export function update(parent, ...children) {
  const isSelected = hasSelectedText(parent);
  parent.toggleAttribute("data-paused", isSelected);
  if (isSelected || isPressed) {
    postponed.set(parent, children);
    return;
  }
  postponed.delete(parent);
  const hadFocus = parent.contains(document.activeElement);
  patch(parent, children);
  // If the element that had the focus is gone, the next Tab should go on from here and not from the top of the page.
  if (hadFocus && !parent.contains(document.activeElement)) {
    parent.closest("[tabindex]")?.focus({ preventScroll: true });
  }
}

function resume() {
  for (const [parent, children] of [...postponed]) update(parent, children);
}

function release() {
  if (!isPressed) return;
  isPressed = false;
  // The click comes after `pointerup`, and must still find its element.
  setTimeout(resume);
}

document.addEventListener("selectionchange", resume);
document.addEventListener("pointerdown", () => (isPressed = true));
// A menu that the press opens keeps the `pointerup` for itself, so other events end the press too.
for (const type of ["pointerup", "pointercancel", "contextmenu", "change", "keydown"]) addEventListener(type, release);
addEventListener("pointermove", (event) => event.buttons === 0 && release());
