// The picture: pan, zoom, selection, and the paths from the selection to the loss.
import { el } from "./dom.js";

const ARROWS = { ArrowLeft: [1, 0], ArrowRight: [-1, 0], ArrowUp: [0, 1], ArrowDown: [0, -1] };
const inside = (id, part) => id === part || id.startsWith(`${part}-`);

export class Canvas {
  #sheet = el("div", { class: "sheet" });
  #x = 0;
  #y = 0;
  #scale = 1;
  #dragged = false;

  /** `onActivate(id, onTitle)` for a click or Enter; `onSelect(id)` when the keyboard moves. */
  constructor({ onActivate, onSelect, onClose }) {
    const label = "Graph. Arrows pan, plus and minus zoom, 0 fits, Tab moves between boxes, Enter opens.";
    this.node = el("div", { class: "canvas", tabindex: 0, role: "group", "aria-label": label }, this.#sheet);
    const on = (type, listener, options) => this.node.addEventListener(type, listener, options);
    const partOf = (event) => event.target.closest(".node, .cluster")?.id ?? null;
    on("pointerdown", (event) => this.#drag(event));
    on("click", (event) => this.#dragged || onActivate(partOf(event), event.target.matches("text, .handle")));
    on("wheel", (event) => this.#wheel(event), { passive: false });
    on("focusin", (event) => {
      if (!partOf(event) || !event.target.matches(":focus-visible")) return;
      onSelect(partOf(event));
      this.bringIntoView(partOf(event));
    });
    on("keydown", (event) => {
      if (event.ctrlKey || event.metaKey || event.altKey) return;
      if (event.key in ARROWS) this.#move(...ARROWS[event.key].map((sign) => sign * 80));
      else if (event.key === "+" || event.key === "=") this.zoom(1.25);
      else if (event.key === "-") this.zoom(0.8);
      else if (event.key === "0") this.fit();
      else if (event.key === "Enter" || event.key === " ") onActivate(partOf(event), true);
      else if (event.key === "Backspace") onClose();
      else if (event.key === "Escape") onSelect(null);
      else return;
      event.preventDefault();
    });
  }

  /** Show a picture. The part `anchor` stays where it is on the screen. */
  show(svg, parts, anchor) {
    const before = anchor && this.#box(anchor);
    const focused = this.#sheet.contains(document.activeElement) && document.activeElement.matches(":focus-visible");
    const picture = new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
    for (const title of picture.querySelectorAll("title")) title.remove();
    picture.querySelector("polygon")?.remove(); // the white page
    this.#sheet.replaceChildren(picture);
    for (const group of picture.querySelectorAll(".node, .cluster")) this.#equip(group, parts[group.id]);
    const after = before && this.#box(anchor);
    if (after) this.#move(before.x + before.width / 2 - after.x - after.width / 2, before.y - after.y);
    if (focused) (this.#part(anchor) ?? this.node).focus({ preventScroll: true });
  }

  #equip(group, part) {
    const isFrame = group.classList.contains("cluster");
    group.setAttribute("tabindex", 0);
    group.setAttribute("role", "button");
    group.setAttribute("aria-label", part.title);
    if (part.opens) group.setAttribute("aria-expanded", isFrame);
    if (!isFrame) return;
    const { x, y, width } = group.getBBox(); // the whole strip of a frame's title closes it
    const handle = document.createElementNS(group.namespaceURI, "rect");
    for (const [key, value] of Object.entries({ x, y, width, height: 28, rx: 10, class: "handle" })) {
      handle.setAttribute(key, value);
    }
    group.append(handle);
  }

  clear() {
    this.#sheet.replaceChildren();
  }

  select(id) {
    const edges = [...this.#sheet.querySelectorAll(".edge")].map((edge) => [edge, ...edge.id.split("_")]);
    const boxes = [...this.#sheet.querySelectorAll(".node")];
    const reached = new Set(boxes.map((box) => box.id).filter((box) => id && inside(box, id)));
    for (const from of reached) {
      for (const [, source, target, kind] of edges) if (source === from && kind !== "shared") reached.add(target);
    }
    this.#sheet.classList.toggle("selecting", reached.size > 1);
    for (const [edge, source, , kind] of edges) edge.classList.toggle("path", reached.has(source) && kind !== "shared");
    for (const box of boxes) box.classList.toggle("path", reached.has(box.id));
    this.#sheet.querySelector(".selected")?.classList.remove("selected");
    this.#part(id)?.classList.add("selected");
  }

  /** All of the picture; or, if that would be too small to read, its top at a readable size. */
  fit({ readable = false } = {}) {
    const { clientWidth: width, clientHeight: height } = this.node;
    const { offsetWidth: wide, offsetHeight: tall } = this.#sheet;
    if (!wide || !width) return;
    const across = Math.min(1.15, (width - 24) / wide);
    this.#scale = Math.min(across, Math.max((height - 24) / tall, readable ? 0.8 : 0));
    this.#x = (width - wide * this.#scale) / 2;
    this.#y = Math.max(12, (height - tall * this.#scale) / 2);
    this.#move(0, 0);
  }

  zoom(factor, x = this.node.clientWidth / 2, y = this.node.clientHeight / 2) {
    const by = Math.min(4, Math.max(0.03, this.#scale * factor)) / this.#scale;
    this.#scale *= by;
    this.#move((this.#x - x) * (by - 1), (this.#y - y) * (by - 1));
  }

  bringIntoView(id, { centre = false } = {}) {
    if (centre && this.#scale < 0.8) this.zoom(0.8 / this.#scale);
    const box = this.#box(id);
    const view = this.node.getBoundingClientRect();
    if (!box) return;
    const seen = box.top > view.top && box.top + 60 < view.bottom && box.right > view.left && box.left < view.right;
    if (seen && !centre) return;
    const down = Math.max(24, (view.height - box.height) / 2);
    const sheet = this.#sheet.getBoundingClientRect();
    const across = sheet.width < view.width ? sheet : box;
    this.#move(view.x + view.width / 2 - across.x - across.width / 2, view.y + down - box.y);
  }

  #part(id) {
    return id ? this.#sheet.querySelector(`[id="${id}"]`) : null;
  }

  #box(id) {
    return this.#part(id)?.getBoundingClientRect();
  }

  #move(dx, dy) {
    this.#x += dx;
    this.#y += dy;
    this.#sheet.style.transform = `translate(${this.#x}px, ${this.#y}px) scale(${this.#scale})`;
  }

  #wheel(event) {
    event.preventDefault();
    const view = this.node.getBoundingClientRect();
    const factor = Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 200);
    if (event.ctrlKey || event.metaKey) this.zoom(factor, event.clientX - view.x, event.clientY - view.y);
    else this.#move(-event.deltaX, -event.deltaY);
  }

  #drag(start) {
    if (start.button !== 0) return;
    let last = start;
    this.#dragged = false;
    const until = new AbortController();
    const move = (event) => {
      this.#dragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 4;
      if (!this.#dragged) return;
      this.#move(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    addEventListener("pointermove", move, { signal: until.signal });
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => until.abort(), { signal: until.signal });
  }
}
