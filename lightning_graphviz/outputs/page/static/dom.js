// Builds elements. Text only ever becomes text nodes, so a module's name can't become markup.

export const el = (tag, ...rest) => equip(document.createElement(tag), ...rest);
export const svg = (tag, ...rest) => equip(document.createElementNS("http://www.w3.org/2000/svg", tag), ...rest);

function equip(node, props = {}, ...children) {
  for (const [key, value] of Object.entries(props)) {
    if (key.startsWith("on")) node.addEventListener(key.slice(2), value);
    else if (key === "style") Object.assign(node.style, value); // TensorBoard's policy forbids the attribute
    else if (value !== false && value != null) node.setAttribute(key, value);
  }
  return fill(node, ...children);
}

export function fill(node, ...children) {
  node.replaceChildren(...children.flat().filter(Boolean));
  return node;
}

const lastFocused = new WeakMap(); // by region, the name of a control

/** As `fill`, and the focus stays on the control with the same name. While there is none, the region holds it. */
export function refill(node, ...children) {
  const name = (control) => control.getAttribute("value") ?? control.getAttribute("aria-label") ?? control.textContent;
  const hadFocus = node.contains(document.activeElement);
  if (hadFocus && document.activeElement !== node) lastFocused.set(node, name(document.activeElement));
  fill(node, ...children);
  if (!hadFocus) return;
  const again = [...node.querySelectorAll("button, select, summary")].find((control) => name(control) === lastFocused.get(node));
  node.tabIndex = -1;
  (again ?? node).focus();
}

/** Tab stops at one of a region's buttons, and the arrow keys go to the others. */
export function oneTabStop(region) {
  const buttons = () => [...region.querySelectorAll("button")];
  const settle = () => {
    const all = buttons();
    const stop = all.find((one) => one === document.activeElement) ?? region.querySelector('[aria-current="true"]') ?? all[0];
    for (const one of all) one.tabIndex = one === stop ? 0 : -1;
  };
  settle();
  new MutationObserver(settle).observe(region, { childList: true });
  region.addEventListener("focusin", settle);
  region.addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    if (!step || event.altKey) return;
    event.preventDefault();
    buttons()[buttons().indexOf(event.target) + step]?.focus();
  });
  return region;
}

export const hint = (text) => el("p", { class: "hint" }, text);

/** A part's id is its path from the root. */
export const parentOf = (id) => id?.slice(0, Math.max(0, id.lastIndexOf("-")));

export function button(text, onclick, props = {}) {
  return el("button", { type: "button", onclick, ...props }, text);
}

/** A labelled <select>. `set` takes [value, text] pairs; a choice that is not among them is shown as missing. */
export function picker(label, onchange) {
  const select = el("select", { "aria-label": label, onchange: () => onchange(select.value) });
  const node = el("label", { class: "picker" }, el("span", {}, label), select);
  let shown;
  node.set = (options, chosen) => {
    const missing = options.some(([value]) => value === chosen) ? [] : [[chosen, `${chosen} (missing)`]];
    const all = JSON.stringify([...missing, ...options]);
    if (all !== shown) fill(select, [...missing, ...options].map(([value, text]) => el("option", { value }, text)));
    shown = all; // filling it again would close it in the user's hand
    select.value = select.title = chosen;
    node.hidden = options.length === 0;
  };
  return node;
}

export const plural = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;
