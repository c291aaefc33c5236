// The page: goes from place to place, and asks the server for the picture of each.
import { download, get } from "./api.js";
import { Canvas } from "./canvas.js";
import { resolve } from "./resolve.js";
import { Details } from "./details.js";
import { button, el, fill, oneTabStop } from "./dom.js";
import { HistoryChart } from "./history.js";
import { Panel } from "./panel.js";
import { FRESH, onAddressChange, readPlace, sceneOf, START, writePlace } from "./place.js";
import { RunList } from "./runs.js";
import { SearchBox } from "./search.js";
import { SidePanels } from "./side_panels.js";
import { Toolbar } from "./toolbar.js";

const same = (one, other) => JSON.stringify(one) === JSON.stringify(other);
const turnsText = (turns) => Object.entries(turns).map((turn) => turn.join(":")).join(",") || null;
const sightOf = (place) => JSON.stringify([sceneOf(place), place.open, place.turns, place.selected]);

/** The ids of the parts that have this one's title and module. */
function alike(view, part) {
  const name = ({ title, details }) => [title, details.find(([row]) => row === "module")];
  return Object.keys(view.parts).filter((id) => same(name(view.parts[id]), name(part)));
}

export class Page {
  #runs = [];
  #place = START;
  #view = null;
  #request = 0; // an answer to an earlier one is dropped
  #isLoading = false;
  #positions = new Map(); // the pan and zoom at which each place was left, for Back and Forward

  #choose = (changes, options) => this.#visit({ ...this.#place, ...FRESH, ...changes }, options);
  #list = new RunList({ onChoose: (run) => this.#chooseRun(run), onRefresh: () => this.refresh() });
  #panel = new Panel({ onGo: (entry) => this.#go(entry), onChoose: this.#choose });
  #history = new HistoryChart((mark) => this.#go(mark));
  #details = new Details({ onToggle: (id) => this.#toggle(id), onTurn: (id, turn) => this.#chooseTurn(id, turn) });
  #canvas = new Canvas({ onSelect: (id) => this.#select(id), onToggle: (id) => this.#toggle(id) });
  #search = new SearchBox({
    find: (q) => get("search", { ...sceneOf(this.#place), q }).catch((error) => this.#tell(error)),
    onChoose: (target) => this.#go({ target }).then(() => this.#canvas.focus()),
  });
  #toolbar = new Toolbar({
    onChoose: this.#choose,
    onColor: (color) => this.#chooseColor(color),
    onSwap: (sides) => this.#swap(sides),
  });
  #status = el("div", { class: "status", role: "status" });
  #tools = this.#makeTools();
  #sides = new SidePanels(this.#list.node, el("aside", { "aria-label": "Details" }, this.#panel.node, this.#details.node));

  constructor() {
    const { left, right } = this.#sides;
    const bar = el("div", { class: "bar" }, left.button, el("div", {}, this.#toolbar.node, this.#search.node), right.button);
    const stage = el("div", { class: "stage" }, this.#canvas.node, this.#tools, this.#status);
    this.node = el("div", { class: "page" }, left.node, el("main", {}, bar, stage, this.#history.node), right.node);
    addEventListener("keydown", (event) => this.#shortcut(event));
    onAddressChange((place) => same(place, this.#place) || this.#visit(place, { push: false, isReturn: true }));
  }

  #makeTools() {
    const save = (format) => () => download({ ...this.#query(), format }).catch((error) => this.#tell(error));
    const zoom = [
      button("−", () => this.#canvas.zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => this.#canvas.zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => this.#canvas.fit()),
      button("Reset", () => this.#reset(), { title: "Fold and zoom as at first ( R )" }),
    ];
    const saves = ["svg", "png", "dot"].map((f) => button(f.toUpperCase(), save(f), { title: `Download this view as ${f}` }));
    return oneTabStop(el("div", { class: "tools" }, el("div", { class: "row" }, zoom), el("div", { class: "row" }, saves)));
  }

  #shortcut(event) {
    if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    if (event.key === "/") this.#search.focus();
    else if (event.key.toLowerCase() === "r") this.#reset();
    else return;
    event.preventDefault();
  }

  #query(place = this.#place) {
    return { ...sceneOf(place), open: place.open, turns: place.turns };
  }

  #tell(message, kind = message instanceof Error ? "error" : "info") {
    this.#status.className = `status ${kind}${this.#view ? " over" : ""}`;
    fill(this.#status, message?.message ?? message);
    this.#tools.hidden = !this.#view;
  }

  async start() {
    this.#place = readPlace();
    this.#tell("Looking for runs…", "loading");
    await this.refresh();
  }

  /** Bring everything up to date, and leave the selection and the zoom as they are. */
  async refresh() {
    const before = this.#runs;
    try {
      this.#runs = await get("runs");
    } catch (error) {
      return this.#tell(error);
    }
    if (this.#isLoading) this.#list.show(this.#runs, this.#place);
    else await this.#visit(this.#place, { push: false, isRefresh: true, hasNews: !same(before, this.#runs) });
    this.#list.loadSettings();
  }

  /** `reveal` is a target to select, and `anchor` a part that is to stay where it is on the screen. */
  async #visit(wanted, { reveal, anchor, push = true, isRefresh = false, hasNews = false, isReturn = false } = {}) {
    if (this.#view) this.#positions.set(sightOf(this.#place), this.#canvas.position);
    const choice = resolve(wanted, this.#runs);
    const { place, problem, hint } = choice;
    const isNewScene = !this.#view || !same(sceneOf(place), sceneOf(this.#place));
    const request = ++this.#request;
    this.#toolbar.show(choice, this.#runs);
    this.#list.show(this.#runs, place);
    if (isNewScene || problem || hint) this.#clear(place, push);
    if (isNewScene || isRefresh) this.#history.load(problem || hint ? null : place);
    if (problem || hint) return this.#tell(problem ? new Error(problem) : hint);
    if (!isRefresh) this.#tell("Laying out…", "loading");
    this.#isLoading = true;
    const view = await get("view", { ...this.#query(place), reveal }).catch((error) => error);
    if (request !== this.#request) return;
    this.#isLoading = false;
    if (view instanceof Error) return this.#tell(view);
    const arrived = { ...place, selected: isRefresh ? this.#place.selected : place.selected };
    if (!isRefresh || !same(view, this.#view)) this.#show(view, arrived, choice, { reveal, anchor, isNewScene });
    else if (hasNews) this.#panel.show(view, choice, this.#place.card); // it tells of the run's other steps too
    if (isReturn) this.#lookAsBefore();
    this.#tell(null);
    writePlace(this.#place, { push: push && !isNewScene });
  }

  #clear(place, push) {
    [this.#place, this.#view, this.#isLoading] = [place, null, false];
    if (place.run != null) writePlace(place, { push });
    this.#canvas.clear();
    this.#panel.clear();
    this.#details.show(null);
    this.#history.markParting(null);
    this.#search.forget();
  }

  #show(view, place, choice, { reveal, anchor, isNewScene }) {
    // What was open inside a part that is now closed is remembered for when it opens again.
    const open = place.open == null && !reveal ? null : [...new Set([...view.open, ...(place.open?.split(",") ?? [])])].join(",");
    [this.#view, this.#place] = [view, { ...place, open, turns: turnsText(view.turns) }];
    this.#canvas.show(view, anchor);
    this.#panel.show(view, choice, place.card);
    this.#history.markParting(view.parted);
    this.#mark(reveal ? view.focus : place.selected);
    if (isNewScene) this.#canvas.fit({ readable: true });
    if (reveal || isNewScene) this.#canvas.bringIntoView(this.#place.selected ?? view.start, { centre: true });
  }

  #lookAsBefore() {
    const position = this.#positions.get(sightOf(this.#place));
    if (position) return void (this.#canvas.position = position);
    this.#canvas.fit({ readable: true });
    this.#canvas.bringIntoView(this.#place.selected, { centre: true });
  }

  #mark(id) {
    const selected = this.#view?.parts[id] ? id : null;
    this.#place = { ...this.#place, selected };
    this.#canvas.select(selected);
    this.#details.show(selected && this.#view, selected);
  }

  #select(id) {
    if (!this.#view) return;
    this.#place = { ...this.#place, card: null };
    this.#panel.mark(null);
    this.#mark(id);
    writePlace(this.#place);
  }

  #toggle(id) {
    const open = this.#place.open?.split(",") ?? this.#view.open;
    const toggled = this.#view.open.includes(id) ? open.filter((other) => other !== id) : [...open, id];
    this.#visit({ ...this.#place, open: toggled.join(","), selected: id }, { anchor: id });
  }

  /** Null for all turns. */
  #chooseTurn(id, turn) {
    const others = Object.entries(this.#view.turns).filter(([other]) => other !== id);
    const turns = turnsText(Object.fromEntries(turn == null ? others : [...others, [id, turn]]));
    this.#visit({ ...this.#place, turns }, { anchor: this.#place.selected });
  }

  #chooseRun(run) {
    this.#sides.makeRoom();
    this.#choose({ run, capture: null });
  }

  /** By gradient, equal blocks stand apart, so what is open can't be kept; the selection is sought anew. */
  #chooseColor(color) {
    if (![color, this.#place.color].includes("gradient")) return this.#visit({ ...this.#place, color });
    this.#choose({ color }, { reveal: this.#view?.parts[this.#place.selected]?.target || undefined });
  }

  /** The ids of parts differ the other way round, so a module is sought by its path, and an op by its name. */
  async #swap(sides) {
    const part = this.#view?.parts[this.#place.selected];
    const nth = part && alike(this.#view, part).indexOf(this.#place.selected);
    await this.#choose(sides, { reveal: part?.target || undefined });
    if (!part || part.target || !this.#view) return;
    this.#select(alike(this.#view, part)[nth]);
    this.#canvas.bringIntoView(this.#place.selected);
  }

  async #reset() {
    await this.#choose({});
    this.#canvas.fit({ readable: true });
  }

  /** To a finding, a change, a term, a match or a mark of the history. */
  async #go({ capture = this.#place.capture, base_capture = this.#place.base_capture, loss, target, card, code, text }) {
    this.#sides.makeRoom();
    const there = { ...this.#place, capture, base_capture, loss: loss || this.#place.loss };
    const isHere = same(sceneOf(there), sceneOf(this.#place));
    const visit = this.#visit({ ...there, ...(isHere ? {} : FRESH), card: card ?? null }, { reveal: target || undefined });
    const request = this.#request;
    await visit;
    if (request !== this.#request) return;
    const finding = code && this.#panel.findingWith(code, text); // its place is known only once its capture is shown
    if (finding) await this.#go(finding);
  }
}
