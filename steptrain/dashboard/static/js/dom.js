// Builds elements, and brings those on the page up to date in place. Strings only ever become text nodes.

const SVG_TAGS = new Set(["svg", "g", "path", "line", "text", "title"]);

/** An element. `onclick` and the like are listeners, `style` is an object, and `key` names it across patches. */
export function h(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (attributes?.constructor !== Object) [attributes, children] = [{}, [attributes, ...children]];
  if (classes.length) element.classList.add(...classes);
  element.listeners = {};
  for (const [name, value] of Object.entries(attributes)) {
    if (value == null || value === false) continue;
    if (name === "key") element.key = value;
    else if (name === "class") element.classList.add(value);
    else if (name === "style") for (const pair of Object.entries(value)) element.style.setProperty(...pair);
    else if (name.startsWith("on")) element[name] = element.listeners[name] = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  for (const child of asNodes(children)) element.append(child);
  return element;
}

function asNodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child != null && child !== false)
    .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));
}

/** Update `parent` to match `children`, keeping its nodes, so that focus, scroll and selection survive. */
export function patch(parent, ...children) {
  const focused = document.activeElement;
  patchChildren(parent, asNodes(children));
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

function patchChildren(parent, wanted) {
  const spare = Map.groupBy([...parent.childNodes].reverse(), identityOf);
  const nodes = wanted.map((next) => {
    const old = spare.get(identityOf(next))?.pop();
    return old ? patchNode(old, next) : next;
  });
  for (const unused of [...spare.values()].flat()) unused.remove();
  let place = parent.firstChild;
  for (const node of nodes) {
    if (node === place) place = place.nextSibling;
    else parent.insertBefore(node, place);
  }
}

function identityOf(node) {
  return `${node.nodeName} ${node.key ?? ""}`;
}

function patchNode(old, next) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== next.data) old.data = next.data;
    return old;
  }
  for (const name of old.getAttributeNames()) {
    if (name !== "open" && !next.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of next.attributes) {
    if (name === "open" || old.getAttribute(name) === value) continue;
    // The content security policy forbids the style attribute, but not the style object.
    if (name === "style") old.style.cssText = next.style.cssText;
    else old.setAttribute(name, value);
  }
  for (const name of Object.keys({ ...old.listeners, ...next.listeners })) old[name] = next.listeners[name] ?? null;
  old.listeners = next.listeners;
  const { value, checked } = next;
  patchChildren(old, [...next.childNodes]);
  if (old.type === "checkbox") old.checked = checked;
  if (old.nodeName === "SELECT" && old.value !== value) old.value = value;
  return old;
}

/** Change a scrolling box, and stay at its end if it was scrolled there. */
export function followingEnd(box, change) {
  const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (atEnd) box.scrollTop = box.scrollHeight;
}
