// The page: holds what is chosen, and asks the server for the picture of it.
import { download, get, url } from "./api.js";
import { Canvas } from "./canvas.js";
import { button, el, fill, picker } from "./dom.js";
import { Panel } from "./panel.js";
import { groupRuns, RunList } from "./runs.js";
import { searchBox } from "./search.js";

const COLORS = [["kind", "kind"], ["gradient", "gradient size"], ["memory", "saved memory"]];
const NO_RUNS = "No graphs yet. Train with Trainer(callbacks=[GraphCallback()]), then press Refresh.";

class Page {
  runs = [];
  choice = { run: null, capture: null, loss: null, color: "kind", base_run: null, base_capture: null };
  comparing = false;
  view = null;
  selected = null;
  #request = 0;

  list = new RunList((run) => this.choose({ run, capture: null }), () => this.refresh());
  panel = new Panel();
  canvas = new Canvas({
    onActivate: (id, onTitle) => this.activate(id, onTitle),
    onSelect: (id) => this.select(id),
    onClose: () => this.closeAround(this.selected),
  });
  search = searchBox((q) => get("search", { ...this.query, q }).catch((e) => this.tell(e)), (reveal) => this.go({ target: reveal }));
  status = el("div", { class: "status", role: "status" });
  modes = ["Explore", "Compare"].map((text, index) => button(text, () => this.setComparing(index === 1)));
  pickers = {
    base_run: picker("From", (base_run) => this.choose({ base_run, base_capture: null })),
    base_capture: picker("From step", (base_capture) => this.choose({ base_capture })),
    run: picker("To", (run) => this.choose({ run, capture: null })),
    capture: picker("Step", (capture) => this.choose({ capture })),
    loss: picker("Loss", (loss) => this.choose({ loss })),
    color: picker("Colour", (color) => this.setColor(color)),
  };

  constructor() {
    const save = (format) => () => download({ ...this.query, open: this.view?.open, format }).catch((e) => this.tell(e));
    const tools = [
      button("−", () => this.canvas.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => this.canvas.zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => this.canvas.fit()),
      button("Reset", () => this.choose({}), { title: "Fold as at first" }),
    ];
    const saves = ["svg", "png", "dot"].map((f) => button(f.toUpperCase(), save(f), { title: `Download this view as ${f}` }));
    this.tools = el("div", { class: "tools" }, el("div", { class: "row" }, tools), el("div", { class: "row" }, saves));
    this.bar = el("div", { class: "bar" }, el("div", { class: "row" }, this.modes), Object.values(this.pickers), this.search);
    const stage = el("div", { class: "stage" }, this.canvas.node, this.tools, this.status);
    this.node = el("div", { class: "page" }, this.list.node, el("main", {}, this.bar, stage), this.panel.node);
    addEventListener("keydown", (event) => {
      if (event.key !== "/" || event.target.matches("input")) return;
      event.preventDefault();
      this.search.focusInput();
    });
  }

  get query() {
    const { run, capture, loss, color, base_run, base_capture } = this.choice;
    return this.comparing ? { run, capture, base_run, base_capture } : { run, capture, loss, color };
  }

  tell(message, kind = message instanceof Error ? "error" : "info") {
    this.status.className = `status ${kind}${this.view ? " over" : ""}`;
    fill(this.status, message?.message ?? message);
    this.tools.hidden = !this.view;
  }

  async refresh() {
    const before = JSON.stringify(this.runs.filter((run) => Object.values(this.query).includes(run.name)));
    try {
      this.runs = await get("runs");
    } catch (error) {
      return this.tell(error);
    }
    const after = JSON.stringify(this.runs.filter((run) => Object.values(this.query).includes(run.name)));
    if (!this.view || before !== after) return this.choose({});
    this.settle();
    this.tell(null);
  }

  /** Make each choice one that exists, and show it in the controls. Returns the captures chosen. */
  settle() {
    const { choice, runs, pickers, comparing } = this;
    const largest = groupRuns(runs)[0]?.[1] ?? [];
    const run = runs.find(({ name }) => name === choice.run) ?? runs.findLast((r) => !r.captures[0].error) ?? runs[0];
    const base = runs.find(({ name }) => name === choice.base_run) ?? [...largest, ...runs].find((r) => r !== run) ?? run;
    const captureOf = (of, id) => of?.captures.find((capture) => capture.id === id) ?? of?.captures[0];
    const [capture, baseCapture] = [captureOf(run, choice.capture), captureOf(base, choice.base_capture)];
    const losses = capture?.losses ?? [];
    Object.assign(choice, { run: run?.name, capture: capture?.id, loss: losses.includes(choice.loss) ? choice.loss : losses[0] });
    if (comparing) Object.assign(choice, { base_run: base?.name, base_capture: baseCapture?.id });
    const names = comparing ? runs.map(({ name }) => [name, name]) : [];
    const steps = (of) => of?.captures.map(({ id, step, error }) => [id, error ? "damaged" : String(step)]) ?? [];
    pickers.base_run.set(names, choice.base_run);
    pickers.base_capture.set(comparing ? steps(base) : [], choice.base_capture);
    pickers.run.set(names, choice.run);
    pickers.capture.set(steps(run), choice.capture);
    pickers.loss.set(comparing ? [] : losses.map((loss) => [loss, loss]), choice.loss);
    pickers.color.set(comparing ? [] : COLORS, choice.color);
    this.modes.forEach((mode, index) => mode.setAttribute("aria-pressed", comparing === (index === 1)));
    this.bar.hidden = this.panel.node.hidden = !run;
    this.list.show(runs, choice.run);
    return comparing ? [capture, baseCapture] : [capture];
  }

  async choose(changes, reveal) {
    Object.assign(this.choice, changes);
    const captures = this.settle();
    this.#request++;
    this.view = null;
    this.canvas.clear();
    this.panel.showList(null);
    this.select(null);
    const damaged = captures.find((capture) => capture?.error);
    if (!captures[0]) return this.tell(NO_RUNS);
    if (damaged) return this.tell(new Error(`This run cannot be shown: ${damaged.error}`));
    if (!(await this.load({ reveal }))) return;
    this.panel.showList(this.view, (entry) => this.go(entry));
    this.canvas.fit({ readable: true });
    this.focus();
  }

  /** Ask for a picture, and show it unless a later request has overtaken it. */
  async load(params, anchor) {
    const request = ++this.#request;
    this.tell("Laying out…", "loading");
    try {
      const view = await get("view", { ...this.query, ...params });
      if (request !== this.#request) return false;
      // What was open inside a part that is now closed is remembered for when it opens again.
      this.view = { ...view, open: [...new Set([...view.open, ...(params.open ?? [])])] };
      this.canvas.show(view.svg, view.parts, anchor);
      this.select(anchor ?? null);
      this.tell(null);
      return true;
    } catch (error) {
      if (request === this.#request) this.tell(error);
      return false;
    }
  }

  setComparing(comparing) {
    this.comparing = comparing;
    this.choose({});
  }

  /** By gradient, equal blocks stand apart, so what is open can't be kept. */
  setColor(color) {
    if (!this.view || [color, this.choice.color].includes("gradient")) return this.choose({ color });
    this.choice.color = color;
    this.load({ open: this.view.open }, this.selected);
  }

  async go({ loss, target }) {
    if (loss && loss !== this.choice.loss) return this.choose({ loss }, target);
    if (this.view && (await this.load({ open: this.view.open, reveal: target }))) this.focus();
  }

  focus() {
    if (!this.view.focus) return;
    this.select(this.view.focus);
    this.canvas.bringIntoView(this.view.focus, { centre: true });
  }

  /** A plain layer opens at the second click, and a frame closes by its title. */
  activate(id, onTitle) {
    const part = this.view?.parts[id];
    const toggles = part?.opens && (this.view.open.includes(id) ? onTitle : !part.atom || id === this.selected);
    this.select(id);
    if (toggles) this.toggle(id);
  }

  toggle(id) {
    const { open } = this.view;
    this.load({ open: open.includes(id) ? open.filter((other) => other !== id) : [...open, id] }, id);
  }

  around(id) {
    const parent = id?.slice(0, id.lastIndexOf("-"));
    return this.view?.parts[parent] ? parent : null;
  }

  closeAround(id) {
    if (this.around(id)) this.toggle(this.around(id));
  }

  select(id) {
    const part = this.view?.parts[id];
    this.selected = part ? id : null;
    this.canvas.select(this.selected);
    const actions = [];
    if (part?.opens) actions.push([this.view.open.includes(id) ? "Close" : "Open", () => this.toggle(id)]);
    if (this.around(id)) actions.push(["Close parent", () => this.closeAround(id)]);
    this.panel.showPart(part, actions);
  }
}

/** Follow TensorBoard's theme and its reload button, or the system's theme when alone. */
function joinHost(page) {
  const host = window.parent === window ? null : window.parent.document;
  const system = matchMedia("(prefers-color-scheme: dark)");
  const theme = () =>
    document.documentElement.classList.toggle("dark", host ? host.body.classList.contains("dark-mode") : system.matches);
  theme();
  system.addEventListener("change", theme);
  if (!host) return;
  new MutationObserver(theme).observe(host.body, { attributeFilter: ["class"] });
  host.addEventListener("click", (event) => event.target.closest?.(".reload-button") && page.refresh());
}

export async function render() {
  const style = el("link", { rel: "stylesheet", href: url("style.css") });
  await new Promise((done) => document.head.append(Object.assign(style, { onload: done, onerror: done })));
  const page = new Page();
  document.body.append(page.node);
  joinHost(page);
  page.settle();
  page.tell("Looking for runs…", "loading");
  await page.refresh();
}
