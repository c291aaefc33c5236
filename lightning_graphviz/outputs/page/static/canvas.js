// The picture: its selection, what that lights, and its mouse and key handling.
import { el, parentOf, svg } from "./dom.js";
import { DIRECTIONS, neighbour } from "./neighbours.js";
import { Viewport } from "./viewport.js";

const LABEL = "Graph. Arrows move along it, Enter opens, Backspace closes, plus and minus zoom, 0 fits, R resets.";
const PAN = 80; // pixels for a key

const inside = (id, part) => id === part || id.startsWith(`${part}-`);

export class Canvas {
  #sheet = el("div", { class: "sheet" });
  #view = null;
  #selected = null;
  #hasToggled = false; // by the first click of a double click
  #windowSize = "";
  node = el("div", { class: "canvas", tabindex: 0, role: "group", "aria-label": LABEL }, this.#sheet);
  #viewport = new Viewport(this.node, this.#sheet);

  constructor({ onSelect, onToggle }) {
    Object.assign(this, { onSelect, onToggle });
    this.node.addEventListener("click", (event) => this.#viewport.wasDragged || this.#click(event));
    this.node.addEventListener("keydown", (event) => this.#key(event));
    new ResizeObserver(() => this.#resized()).observe(this.node);
  }

  /** The part `anchor` stays where it is on the screen. */
  show(view, anchor) {
    const before = this.#topMiddle(anchor);
    const hadFocus = this.node.contains(document.activeElement);
    const picture = new DOMParser().parseFromString(view.svg, "image/svg+xml").documentElement;
    for (const title of picture.querySelectorAll("title")) title.remove();
    picture.querySelector("polygon")?.remove(); // the white page
    this.#sheet.replaceChildren(picture);
    this.#view = view;
    for (const group of picture.querySelectorAll(".node, .cluster")) this.#equip(group, view.parts[group.id]);
    const after = before && this.#topMiddle(anchor);
    if (after) this.#viewport.move(before.x - after.x, before.y - after.y);
    if (hadFocus) (this.#part(anchor) ?? this.node).focus({ preventScroll: true });
  }

  clear() {
    if (this.#sheet.contains(document.activeElement)) this.node.focus();
    this.#sheet.replaceChildren();
    this.#view = null;
  }

  /** A term lights the modules that it trains, and any other part its ways to the loss. */
  select(id) {
    this.#selected = id;
    const lights = this.#view?.parts[id]?.lights;
    const own = this.#boxes().map((box) => box.id).filter((box) => id && inside(box, id));
    const reached = new Set(own);
    const flows = this.#view?.links.filter(([, , kind]) => kind !== "shared") ?? [];
    if (!lights) {
      // A Set's loop also visits what is added to it.
      for (const from of reached) {
        for (const [source, target] of flows) if (source === from) reached.add(target);
      }
    }
    this.#sheet.classList.toggle("selecting", reached.size > 1 && !lights);
    this.#sheet.classList.toggle("lighting", Boolean(lights));
    for (const edge of this.#sheet.querySelectorAll(".edge")) {
      const [source, , kind] = edge.id.split("_");
      edge.classList.toggle("path", reached.has(source) && kind !== "shared");
    }
    for (const box of this.#boxes()) {
      box.classList.toggle("path", reached.has(box.id));
      box.classList.toggle("lit", lights?.includes(box.id) ?? false);
    }
    this.#sheet.querySelector(".selected")?.classList.remove("selected");
    this.#part(id)?.classList.add("selected");
  }

  focus() {
    (this.#part(this.#selected) ?? this.node).focus({ preventScroll: true });
  }

  fit(options) {
    this.#viewport.fit(options);
    const [first] = this.#boxes();
    const isWider = this.#sheet.getBoundingClientRect().width > this.node.clientWidth;
    if (first && isWider) this.#viewport.bringIntoView(first); // the middle of a wide picture may be empty
    this.#viewport.wasMoved = false;
  }

  get position() {
    return this.#viewport.position;
  }

  set position(position) {
    this.#viewport.position = position;
  }

  zoom(factor) {
    this.#viewport.zoom(factor);
  }

  bringIntoView(id, options) {
    if (this.#part(id)) this.#viewport.bringIntoView(this.#part(id), options);
  }

  /** A panel that opens leaves the user's own zoom alone. Behind another of TensorBoard's tabs there is no size. */
  #resized() {
    if (!this.node.clientWidth) return;
    const size = `${innerWidth}×${innerHeight}`;
    if (size !== this.#windowSize || !this.#viewport.wasMoved) this.fit({ readable: true });
    this.#windowSize = size;
    this.bringIntoView(this.#selected ?? (this.#viewport.wasMoved ? null : this.#view?.start));
  }

  #equip(group, part) {
    const isFrame = group.classList.contains("cluster");
    group.setAttribute("tabindex", -1);
    group.setAttribute("role", "button");
    group.setAttribute("aria-label", part.title);
    if (part.opens) group.setAttribute("aria-expanded", isFrame);
    if (!isFrame) return;
    const { x, y, width } = group.getBBox(); // the whole strip of a frame's title closes it
    group.append(svg("rect", { x, y, width, height: 28, rx: 10, class: "handle" }));
  }

  /** The first click selects, and the second, however late, opens or closes. */
  #click(event) {
    const group = event.target.closest(".node, .cluster");
    if (event.detail > 1 && this.#hasToggled) return;
    const isOnBox = event.detail > 1 || group?.matches(".node") || event.target.matches("text, .handle");
    this.#hasToggled = group?.id === this.#selected && isOnBox && this.#view.parts[group.id].opens;
    if (this.#hasToggled) this.onToggle(group.id);
    else this.onSelect(group?.id ?? null);
  }

  #key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey || !this.#view) return;
    const [direction, selected] = [DIRECTIONS[event.key], this.#selected];
    if (event.key === "Tab") return this.node.focus(); // from there it leaves the picture at once, either way
    if (direction && event.shiftKey) this.#viewport.move(...direction.map((sign) => -sign * PAN));
    else if (direction) this.#walk(direction);
    else if (event.key === "+" || event.key === "=") this.zoom(1.25);
    else if (event.key === "-") this.zoom(0.8);
    else if (event.key === "0") this.fit();
    else if (["Enter", " "].includes(event.key) && this.#view.parts[selected]?.opens) this.onToggle(selected);
    else if (event.key === "Backspace" && this.#view.parts[parentOf(selected)]) this.onToggle(parentOf(selected));
    else if (event.key === "Escape") this.onSelect(null);
    else return;
    event.preventDefault();
  }

  /** From nothing it starts at the first box, and from a frame at the first inside. */
  #walk(direction) {
    const [boxes, from] = [this.#boxes(), this.#part(this.#selected)];
    const next = from?.matches(".node") ? neighbour(from, boxes, this.#view.links, direction) : boxes.find((box) => !from || inside(box.id, from.id));
    if (!next) return;
    this.onSelect(next.id);
    this.focus();
    this.bringIntoView(next.id);
  }

  /** From the top down. */
  #boxes() {
    return [...this.#sheet.querySelectorAll(".node")].sort((a, b) => a.getBBox().y - b.getBBox().y);
  }

  #part(id) {
    return id ? this.#sheet.querySelector(`[id="${CSS.escape(id)}"]`) : null;
  }

  /** The middle of a part's top, without the width of its line. */
  #topMiddle(id) {
    const outline = this.#part(id)?.querySelector("path");
    if (!outline) return null;
    const { x, y, width } = outline.getBBox();
    return new DOMPoint(x + width / 2, y).matrixTransform(outline.getScreenCTM());
  }
}
