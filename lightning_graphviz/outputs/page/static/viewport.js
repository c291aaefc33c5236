// Pans and zooms a sheet inside its frame.

const READABLE = 0.8; // the scale at which the smallest text has 10 px
const LEAST_SCALE = 0.01;
const MARGIN = 12;

export class Viewport {
  #x = 0;
  #y = 0;
  #scale = 1;
  wasDragged = false; // then the click that ends it is none
  wasMoved = false; // by the user, since the last fit

  constructor(frame, sheet) {
    Object.assign(this, { frame, sheet });
    frame.addEventListener("pointerdown", (event) => this.#drag(event));
    frame.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
  }

  get position() {
    return [this.#x, this.#y, this.#scale];
  }

  set position(position) {
    [this.#x, this.#y, this.#scale] = position;
    this.move(0, 0);
  }

  /** All of the sheet; or, if that would be too small to read, its top at a readable size. */
  fit({ readable = false } = {}) {
    const { clientWidth: width, clientHeight: height } = this.frame;
    const { offsetWidth: wide, offsetHeight: tall } = this.sheet;
    if (!wide || !width) return;
    const whole = Math.min(1.15, (width - 2 * MARGIN) / wide, (height - 2 * MARGIN) / tall);
    this.#scale = Math.max(whole, readable ? READABLE : LEAST_SCALE);
    this.#x = (width - wide * this.#scale) / 2;
    this.#y = Math.max(MARGIN, (height - tall * this.#scale) / 2);
    this.move(0, 0);
    this.wasMoved = false;
  }

  zoom(factor, x = this.frame.clientWidth / 2, y = this.frame.clientHeight / 2) {
    const by = Math.min(4, Math.max(LEAST_SCALE, this.#scale * factor)) / this.#scale;
    this.#scale *= by;
    this.move((this.#x - x) * (by - 1), (this.#y - y) * (by - 1));
  }

  move(dx, dy) {
    this.#x += dx;
    this.#y += dy;
    this.wasMoved = true;
    this.sheet.style.transform = `translate(${this.#x}px, ${this.#y}px) scale(${this.#scale})`;
  }

  bringIntoView(element, { centre = false } = {}) {
    if (centre && this.#scale < READABLE) this.zoom(READABLE / this.#scale);
    const [box, view, sheet] = [element, this.frame, this.sheet].map((one) => one.getBoundingClientRect());
    const seen = box.top > view.top && box.top + 100 < view.bottom && box.right < view.right && box.left > view.left;
    if (seen && !centre) return;
    const across = sheet.width < view.width ? sheet : box;
    const down = sheet.height < view.height ? (view.height - sheet.height) / 2 + box.y - sheet.y : Math.max(24, (view.height - box.height) / 2);
    this.move(view.x + view.width / 2 - across.x - across.width / 2, view.y + down - box.y);
  }

  #wheel(event) {
    event.preventDefault();
    const view = this.frame.getBoundingClientRect();
    const factor = Math.exp(-Math.max(-50, Math.min(50, event.deltaY)) / 200);
    if (event.ctrlKey || event.metaKey) this.zoom(factor, event.clientX - view.x, event.clientY - view.y);
    else this.move(-event.deltaX, -event.deltaY);
  }

  #drag(start) {
    if (start.button !== 0 || !start.isPrimary) return;
    let last = start;
    this.wasDragged = false;
    const until = new AbortController();
    const move = (event) => {
      if (!event.isPrimary) return;
      this.wasDragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > 4;
      if (!this.wasDragged) return;
      this.move(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    addEventListener("pointermove", move, { signal: until.signal });
    for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => until.abort(), { signal: until.signal });
  }
}
