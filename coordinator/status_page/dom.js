// Building elements. A string only ever becomes a text node, so no text can become markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

// A function among the attributes listens for the event of that name.
export function html(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svg(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

export function smallButton(label, click) {
  return html("button", { type: "button", class: "small", click }, label);
}

// Writing the same text again would drop a selection, and make a screen reader repeat it.
export function setText(node, text) {
  if (node.textContent !== text) node.textContent = text;
}

// Keeps `list` in step with `items`. A row that stays is never moved, so it keeps the focus.
// `makeRow(item)` gives {node, update(item)}.
export function keyedList(list, keyOf, makeRow) {
  const rows = new Map();
  return (items) => {
    const keys = new Set(items.map(keyOf));
    for (const [key, row] of rows) {
      if (keys.has(key)) continue;
      row.node.remove();
      rows.delete(key);
    }
    items.forEach((item, index) => {
      if (!rows.has(keyOf(item))) {
        rows.set(keyOf(item), makeRow(item));
        list.insertBefore(rows.get(keyOf(item)).node, list.children[index] ?? null);
      }
      rows.get(keyOf(item)).update(item);
    });
  };
}
