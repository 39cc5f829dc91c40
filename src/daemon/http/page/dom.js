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

/** Changes only what differs, and at once. So a live region speaks only when its text has changed. */
export function patch(parent, ...children) {
  patchChildren(parent, element("div", "", children));
}

/** The content that waits for the reader to finish with an element, by that element. */
const postponed = new Map();
/** The element on which a button of the pointer is being held down. */
let pressed = null;

function hasSelectedText(parent) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(parent, true);
}

/** Like `patch`, but waits while text in `parent` is selected, or a click in it is under way. */
export function update(parent, ...children) {
  const isSelected = hasSelectedText(parent);
  parent.toggleAttribute("data-paused", isSelected);
  if (isSelected || parent.contains(pressed)) {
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

document.addEventListener("selectionchange", resume);
document.addEventListener("pointerdown", (event) => (pressed = event.target));
// After a context menu the page gets no `pointerup`.
for (const type of ["pointerup", "pointercancel", "contextmenu"]) {
  document.addEventListener(type, () => {
    pressed = null;
    // The click comes after this event, and must still find its element.
    setTimeout(resume);
  });
}
