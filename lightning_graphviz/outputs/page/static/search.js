// The search field and its list of matches.
import { button, el, fill } from "./dom.js";

export function searchBox(find, onChoose) {
  const label = "Search modules, parameters, ops";
  const input = el("input", { type: "search", placeholder: `${label} ( / )`, "aria-label": label });
  const list = el("div", { class: "matches", hidden: true });
  const node = el("div", { class: "search" }, input, list);
  let pending = Promise.resolve();

  const row = ({ name, kind, target }) =>
    button([el("span", {}, name), el("small", {}, kind)], () => {
      input.focus();
      list.hidden = true;
      onChoose(target);
    });

  async function update() {
    const query = input.value.trim();
    const found = query && (await find(query));
    if (query !== input.value.trim()) return;
    list.hidden = !found;
    if (!found) return;
    const more = found.total - found.matches.length;
    const hint = found.total === 0 ? "Nothing matches." : more > 0 && `${more} more. Type on to narrow it down.`;
    fill(list, found.matches.map(row), hint && el("p", { class: "hint" }, hint));
  }

  input.addEventListener("input", () => (pending = update()));
  node.addEventListener("focusout", (event) => (list.hidden ||= !node.contains(event.relatedTarget)));
  list.addEventListener("mousedown", (event) => event.preventDefault());
  node.addEventListener("keydown", async (event) => {
    const stops = [input, ...list.querySelectorAll("button")];
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (step) {
      event.preventDefault();
      stops[stops.indexOf(event.target) + step]?.focus();
    } else if (event.key === "Enter" && event.target === input) {
      await pending;
      list.querySelector("button")?.click();
    } else if (event.key === "Escape") {
      input.focus();
      list.hidden = true;
    }
  });
  return Object.assign(node, { focusInput: () => input.focus() });
}
