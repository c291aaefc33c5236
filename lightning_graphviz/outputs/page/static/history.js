// The chart of a run's history, or of two: its marks, its lanes, and the cursor that reads them.
import { get } from "./api.js";
import { button, el, fill, oneTabStop, picker, refill } from "./dom.js";
import { axisLane, curveLanes, lane, ModuleLane, spanAt } from "./lanes.js";
import { spanText, stepScale, stepText } from "./scales.js";

const LABEL = "History. Left and right move along the steps, up and down along the modules, and Enter goes there.";
const SIGNS = { parted: "≠", finding: "!", graph: "◆", capture: "●" }; // by which of them a crowd is shown
const MEASURES = [["gradient", "gradient norm"], ["update", "update ‖Δw‖ / ‖w‖"]];
const AXES = [["linear", "linear"], ["log", "log steps"]];
const MARK_GAP = 28; // pixels between the middles of two marks
const MOST_TOLD = 8; // of a crowd of marks
const [LEFT, RIGHT] = [48, 14]; // pixels beside the plots, for the ticks and for half a mark

const rank = (mark) => Object.keys(SIGNS).indexOf(mark.kind) + (mark.severity === "note" ? 0.5 : 0);

/** The runs of a place, each with the key under which the place names its capture. */
function sidesOf({ mode, run, capture, base_run, base_capture }) {
  const to = { side: "to", key: "capture", run, capture };
  return mode === "compare" ? [{ side: "from", key: "base_capture", run: base_run, capture: base_capture }, to] : [to];
}

/** The capture whose graph held at a step. */
function heldAt({ marks }, step) {
  const graphs = marks.filter((mark) => mark.kind !== "finding");
  return (graphs.findLast((mark) => mark.step <= step) ?? graphs[0])?.capture;
}

/** Marks that would cover each other are one crowd, which stands where its weightiest does. */
function crowds(marks, x) {
  const found = [];
  for (const mark of marks.toSorted((a, b) => rank(a) - rank(b))) {
    const near = found.find(([first]) => Math.abs(x.middle(first.step) - x.middle(mark.step)) < MARK_GAP);
    if (near) near.push(mark);
    else found.push([mark]);
  }
  return found.sort(([a], [b]) => a.step - b.step);
}

export class HistoryChart {
  #request = 0;
  #shown = "";
  #names = "";
  #runs = [];
  #parted = null;
  #choices = { measure: "gradient", axis: "linear" };
  #x = null;
  #width = 0; // as last drawn
  #curves = [];
  #modules = null;
  #at = { step: 0, row: -1 }; // of the cursor

  #pickers = { measure: this.#picker("Modules", "measure"), axis: this.#picker("Axis", "axis") };
  #legend = el("span", { class: "legend" });
  #marks = oneTabStop(el("div", { class: "marks" }));
  #lanes = el("div", { class: "lanes", tabindex: 0, role: "group", "aria-label": LABEL });
  #axis = el("div", { class: "axis" });
  #cursor = el("div", { class: "rule cursor", hidden: true });
  #rowCursor = el("div", { class: "row-cursor", hidden: true });
  #readout = el("div", { class: "readout", role: "status" });
  node = el(
    "details",
    { class: "history", hidden: true, open: innerHeight > 600 && innerWidth > 700 },
    el("summary", {}, "History"),
    el("div", { class: "options" }, this.#pickers.axis, this.#pickers.measure, this.#legend),
    el("div", { class: "chart" }, this.#marks, this.#lanes, this.#axis),
    this.#readout,
  );

  constructor(onGo) {
    this.onGo = onGo;
    this.#lanes.addEventListener("pointermove", (event) => this.#point(event));
    this.#lanes.addEventListener("click", (event) => {
      this.#point(event);
      this.#goToCursor();
    });
    this.#lanes.addEventListener("keydown", (event) => this.#key(event));
    for (const name of ["pointerleave", "blur"]) this.#lanes.addEventListener(name, () => this.#hideCursor());
    new ResizeObserver(() => requestAnimationFrame(() => this.#fitWidth())).observe(this.#axis);
  }

  #picker(label, choice) {
    return picker(label, (value) => {
      this.#choices[choice] = value;
      this.#draw();
    });
  }

  /** Null hides it. The picture is shown whether or not this can be. */
  async load(place) {
    const request = ++this.#request;
    const sides = place ? sidesOf(place) : [];
    const names = JSON.stringify(sides.map(({ run }) => run));
    if (names !== this.#names) [this.#names, this.#shown, this.node.hidden] = [names, "", true];
    const histories = await Promise.all(sides.map(({ run, capture }) => get("history", { run, capture }).catch(() => null)));
    const shown = JSON.stringify([histories, sides]);
    if (request !== this.#request || shown === this.#shown) return;
    this.#shown = shown;
    this.#runs = sides.map((side, at) => ({ ...side, ...histories[at] })).filter(({ spans }) => spans?.length);
    const isOneRun = sides[0]?.run === sides[1]?.run && JSON.stringify(histories[0]) === JSON.stringify(histories[1]);
    if (isOneRun) this.#runs.shift();
    this.node.hidden = !this.#runs.length;
    this.#draw();
  }

  markParting(parted) {
    if (JSON.stringify(parted ?? null) === JSON.stringify(this.#parted)) return;
    this.#parted = parted ?? null;
    this.#draw();
  }

  #fitWidth() {
    if (this.#axis.clientWidth !== this.#width) this.#draw();
  }

  #draw() {
    const runs = this.#runs;
    this.#width = this.#axis.clientWidth;
    if (!runs.length || !this.#width) return;
    const probe = fill(this.#axis, lane(null, el("div"))).firstChild;
    const [keyWidth, width] = [...probe.children].map((column) => column.clientWidth);
    const [first, last] = [Math.min(...runs.map(({ spans }) => spans[0].first)), Math.max(...runs.map(({ spans }) => spans.at(-1).last))];
    const x = (this.#x = { ...stepScale(first, last, LEFT, width - RIGHT, this.#choices.axis === "log"), offset: keyWidth });
    this.#curves = curveLanes(runs, x);
    this.#modules = new ModuleLane(runs, this.#choices.measure, x, keyWidth);
    const parting = this.#parted && el("div", { class: "rule parted", style: { left: `${keyWidth + x.middle(this.#parted.step)}px` } });
    fill(this.#axis, axisLane(x));
    fill(this.#lanes, this.#curves.map(({ node }) => node), this.#modules.node, parting, this.#cursor, this.#rowCursor);
    fill(this.#legend, this.#modules.legend);
    refill(this.#marks, runs.map((run) => this.#markLane(run)));
    this.#pickers.measure.set(MEASURES, this.#choices.measure);
    this.#pickers.axis.set(AXES, this.#choices.axis);
  }

  #markLane(run) {
    const marks = [...run.marks];
    if (this.#parted && run.side === "to") marks.push({ kind: "parted", step: this.#parted.step, text: "The runs part" });
    const buttons = crowds(marks, this.#x).map((crowd) => {
      const [first] = crowd;
      const told = crowd.slice(0, MOST_TOLD).map(({ step, text }) => `Step ${stepText(step)}: ${text}`);
      const label = [...told, ...(crowd.length > MOST_TOLD ? [`and ${crowd.length - MOST_TOLD} more`] : [])].join("\n");
      const isCurrent = crowd.some((mark) => mark.kind === "capture" && mark.capture === run.capture);
      const props = { class: `${first.kind} ${first.severity ?? ""}`, title: label, "aria-label": label, "aria-current": isCurrent && "true", value: `${run.side} ${first.step}` };
      const more = crowd.some(({ step }) => step !== first.step) && el("small", {}, "+");
      const signs = [...new Set(crowd.filter(({ kind }) => kind === first.kind || kind === "finding").map(({ kind }) => SIGNS[kind]))].join("");
      const go = () => (first.kind === "parted" ? this.#goTo(first.step, this.#parted.target) : this.onGo({ [run.key]: first.capture, code: first.code, text: first.text }));
      return button([signs, more], go, { ...props, style: { left: `${this.#x.middle(first.step)}px` } });
    });
    const name = `${run.side === "to" ? "To" : "From"} ${run.run}`;
    const key = this.#runs.length > 1 && el("span", { title: name }, el("i", { class: `line tone-0 ${run.side}` }), name);
    return lane(key, el("div", {}, buttons));
  }

  #goTo(step, target) {
    this.onGo({ ...Object.fromEntries(this.#runs.map((run) => [run.key, heldAt(run, step)])), target });
  }

  #goToCursor() {
    const module = this.#modules.modules[this.#at.row];
    this.#goTo(this.#at.step, module && `path:${module}`);
  }

  #point({ clientX, clientY }) {
    const step = this.#x.stepAt(clientX - this.#lanes.getBoundingClientRect().left - this.#x.offset);
    this.#moveCursor(step, Math.floor((clientY - this.#modules.node.lastChild.getBoundingClientRect().top) / this.#modules.rowHeight));
  }

  #key(event) {
    const starts = [...new Set(this.#runs.flatMap(({ spans }) => spans.map(({ first }) => first)))].sort((a, b) => a - b);
    const { step, row } = this.#at;
    const now = starts.findLastIndex((start) => start <= step);
    const by = (count) => [starts[Math.min(starts.length - 1, Math.max(0, now + count))], row];
    const moves = { ArrowLeft: by(-1), ArrowRight: by(1), PageUp: by(-10), PageDown: by(10), Home: by(-Infinity), End: by(Infinity) };
    Object.assign(moves, { ArrowUp: [by(0)[0], row - 1], ArrowDown: [by(0)[0], row + 1] });
    if (event.altKey || event.ctrlKey || event.metaKey) return;
    if (event.key === "Enter") this.#goToCursor();
    else if (event.key === "Escape") this.#hideCursor();
    else if (moves[event.key]) this.#moveCursor(...moves[event.key]);
    else return;
    event.preventDefault();
    (this.#rowCursor.hidden ? this.#lanes.firstChild : this.#rowCursor).scrollIntoView({ block: "nearest" });
  }

  /** A row of -1 is above the modules. */
  #moveCursor(step, wanted) {
    const { modules, rowHeight, node } = this.#modules;
    const row = Math.max(-1, Math.min(wanted, modules.length - 1));
    this.#at = { step, row };
    const left = this.#x.offset + this.#x.middle(step);
    [this.#cursor.hidden, this.#rowCursor.hidden] = [false, row < 0];
    this.#cursor.style.left = `${left}px`;
    Object.assign(this.#rowCursor.style, { top: `${node.offsetTop + node.clientTop + row * rowHeight}px`, height: `${rowHeight}px` });
    const heads = this.#runs.map(({ spans, side }) => {
      const span = spans[spanAt(spans, step)];
      return (this.#runs.length > 1 ? `${side === "to" ? "To" : "From"}, ` : "") + (span ? spanText(span) : `no step ${stepText(step)}`);
    });
    const rows = [...this.#curves.flatMap((curves) => curves.read(step)), ...this.#modules.read(step, row)];
    const line = (tag, texts) => el("tr", {}, texts.map((text) => el(tag, {}, text)));
    fill(this.#readout, el("table", {}, line("th", ["", ...heads]), rows.map((texts) => line("td", texts))));
    this.#readout.style.left = "0"; // so that it is measured at its full width
    this.#readout.style.left = `${Math.max(0, Math.min(left, this.node.clientWidth - this.#readout.offsetWidth - 4))}px`;
  }

  #hideCursor() {
    this.#cursor.hidden = this.#rowCursor.hidden = true;
    fill(this.#readout);
  }
}
