// Strings among the children become text nodes, so nothing that a model or a client wrote is parsed.
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

export function svg(tag, attributes) {
  return setAttributes(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes);
}

export function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Writing the same text again would clear a selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

export const byId = (id) => document.getElementById(id);

// A name and its value, for a <dl>.
export const term = (name, ...value) =>
  element("div", "", element("dt", "", name), element("dd", "", ...value));

// The heading of a table's "col", "row" or "rowgroup".
export const heading = (scope, text) => setAttributes(element("th", "", text), { scope });

// One part of a bar, as wide as its share of the whole.
export function segment(colour, share) {
  const node = element("span", colour);
  node.style.width = `${100 * share}%`;
  return node;
}
