// The list of runs, grouped by the graph of each run's first capture.
import { get } from "./api.js";
import { button, el, fill, hint, oneTabStop, plural, refill } from "./dom.js";
import { shortNames } from "./short_names.js";

const GROUP = "A group's runs have the same graph at their first step. Compare tells whether their numbers agree.";

const badge = (kind, text) => el("span", { class: `badge ${kind}` }, text);

/** The largest group first, and the damaged runs last. A group `differs` unless it alone is the largest. */
export function groupRuns(runs) {
  const known = runs.map((run) => run.captures[0]).filter((first) => first.regions);
  const regionsOf = new Map(known.map((first) => [first.fingerprint, first.regions]));
  const byGraph = new Map();
  for (const run of runs) {
    const { fingerprint = "", regions } = run.captures[0];
    const key = `${fingerprint} ${regions || regionsOf.get(fingerprint)}`; // an older record does not tell its regions
    byGraph.set(key, [...(byGraph.get(key) ?? []), run]);
  }
  const groups = [...byGraph.values()].map((runs) => ({ fingerprint: runs[0].captures[0].fingerprint ?? "", runs }));
  const sound = groups.filter((group) => group.fingerprint);
  for (const group of sound) group.differs = sound.some((other) => other !== group && other.runs.length >= group.runs.length);
  return groups.sort((a, b) => !a.fingerprint - !b.fingerprint || b.runs.length - a.runs.length);
}

export class RunList {
  #runs = [];
  #marked = {}; // the names of the chosen run and the From run
  #settings = {}; // by run, those that vary
  #request = 0;
  #filter = el("input", { type: "search", placeholder: "Filter runs", "aria-label": "Filter runs" });
  #list = oneTabStop(el("div", { class: "groups" }));

  constructor({ onChoose, onRefresh }) {
    this.onChoose = onChoose;
    this.#filter.addEventListener("input", () => this.#draw());
    const head = el("header", {}, el("h2", {}, "Runs"), button("Refresh", onRefresh));
    this.node = el("nav", { "aria-label": "Runs" }, head, this.#filter, this.#list);
  }

  show(runs, { mode, run, base_run }) {
    const marked = { run, from: mode === "compare" ? base_run : null };
    if (JSON.stringify([runs, marked]) === JSON.stringify([this.#runs, this.#marked])) return;
    [this.#runs, this.#marked] = [runs, marked];
    this.#draw();
  }

  /** It reads every run's record, so the list does not wait for it. */
  async loadSettings() {
    const request = ++this.#request;
    const table = this.#runs.length < 2 ? { runs: {} } : await get("sweep").catch(() => null);
    if (!table || request !== this.#request || JSON.stringify(table.runs) === JSON.stringify(this.#settings)) return;
    this.#settings = table.runs;
    this.#draw();
  }

  #settingsOf(run) {
    const settings = Object.entries(this.#settings[run.name] ?? {});
    return settings.map(([name, value]) => `${name.replace(/^hparams\./, "")} ${value}`).join(" · ");
  }

  #draw() {
    const text = this.#filter.value.toLowerCase();
    const names = shortNames(this.#runs.map(({ name }) => name));
    // The few that differ come first, or a long sweep would push them out of sight.
    const groups = groupRuns(this.#runs).sort((a, b) => !a.differs - !b.differs);
    const sections = groups.map(({ fingerprint, runs, differs }) => {
      const shown = runs.filter((run) => `${run.name} ${fingerprint} ${this.#settingsOf(run)}`.toLowerCase().includes(text));
      const title = [el("code", {}, fingerprint.slice(0, 8) || "not read"), plural(runs.length, "run")];
      const warned = runs.length > 1 && runs.filter((run) => run.warnings.length > 0).length;
      const head = el("h3", {}, title, differs && badge("odd", "differs"), warned > 0 && badge("warning", `${warned} warned`));
      return shown.length > 0 && el("section", {}, head, shown.map((run) => this.#row(run, names.get(run.name))));
    });
    if (!this.#runs.length) fill(this.#list);
    else refill(this.#list, sections.some(Boolean) ? [hint(GROUP), ...sections] : hint("No run matches the filter."));
  }

  #row(run, { text, folder }) {
    const codes = [...new Set(run.warnings.map(({ code }) => code))].join(", ");
    const badges = [
      run.name === this.#marked.from && badge("from", "From"),
      run.fits > 1 && badge("odd", `${run.fits} fits`),
      run.changes_at != null && badge("odd", `changes at step ${run.changes_at}`),
      codes && badge("warning", plural(run.warnings.length, "warning")),
    ];
    const below = [folder, this.#settingsOf(run)].filter(Boolean).map((line) => el("small", { title: line }, line));
    if (codes) below.unshift(el("small", { class: "codes" }, codes));
    const props = { class: "run", title: run.name, value: run.name, "aria-current": run.name === this.#marked.run && "true" };
    return button([el("span", { class: "name" }, text), ...badges, ...below], () => this.onChoose(run.name), props);
  }
}
