// Builds elements. Text only ever becomes text nodes, so a module's name can't become markup.

export function el(tag, props = {}, ...children) {
  const node = document.createElement(tag);
  for (const [key, value] of Object.entries(props)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
  return node;
}

export function button(text, onclick, props = {}) {
  return el("button", { type: "button", onclick, ...props }, text);
}

/** A labelled <select>. `set` takes [value, text] pairs. */
export function picker(label, onchange) {
  const select = el("select", { "aria-label": label, onchange: () => onchange(select.value) });
  const node = el("label", { class: "picker" }, el("span", {}, label), select);
  node.set = (options, chosen) => {
    fill(select, options.map(([value, text]) => el("option", { value }, text)));
    select.value = chosen;
    node.hidden = options.length === 0;
  };
  return node;
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
