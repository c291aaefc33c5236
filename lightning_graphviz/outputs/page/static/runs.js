// The list of runs, grouped by the fingerprint of each run's first capture.
import { button, el, fill, plural } from "./dom.js";

/** The largest group first, and the damaged runs last. */
export function groupRuns(runs) {
  const groups = new Map();
  for (const run of runs) {
    const key = run.captures[0].fingerprint ?? "";
    groups.set(key, [...(groups.get(key) ?? []), run]);
  }
  return [...groups].sort(([a, x], [b, y]) => !a - !b || y.length - x.length);
}

export class RunList {
  #runs = [];
  #chosen;
  #filter = el("input", { type: "search", placeholder: "Filter runs", "aria-label": "Filter runs" });
  #list = el("div", { class: "groups" });

  constructor(onChoose, onRefresh) {
    this.onChoose = onChoose;
    this.#filter.addEventListener("input", () => this.#draw());
    const head = el("header", {}, el("h2", {}, "Runs"), button("Refresh", onRefresh));
    this.node = el("nav", { "aria-label": "Runs" }, head, this.#filter, this.#list);
  }

  show(runs, chosen) {
    const focused = this.#list.contains(document.activeElement);
    [this.#runs, this.#chosen] = [runs, chosen];
    this.#draw();
    if (focused) this.#list.querySelector("[aria-current]")?.focus();
  }

  #draw() {
    const text = this.#filter.value.toLowerCase();
    const groups = groupRuns(this.#runs);
    const sections = groups.map(([fingerprint, runs]) => {
      const shown = runs.filter((run) => `${run.name} ${fingerprint}`.toLowerCase().includes(text));
      const odd = fingerprint && runs.length < groups[0][1].length;
      const title = [el("code", {}, fingerprint.slice(0, 8) || "damaged"), plural(runs.length, "run")];
      const head = el("h3", {}, title, odd && el("span", { class: "badge odd" }, "differs"));
      // The few that differ come first, or a long sweep would push them out of sight.
      const props = { class: odd ? "first" : null };
      return shown.length > 0 && el("section", props, head, shown.map((run) => this.#row(run)));
    });
    sections.sort((a, b) => (b?.className === "first") - (a?.className === "first"));
    const none = this.#runs.length > 0 && el("p", { class: "hint" }, "No run matches the filter.");
    fill(this.#list, sections.some(Boolean) ? sections : none);
  }

  #row(run) {
    const warnings = Math.max(...run.captures.map((capture) => capture.warnings ?? 0));
    const badge = warnings > 0 && el("span", { class: "badge warning" }, plural(warnings, "warning"));
    const props = { class: "run", title: run.name, "aria-current": run.name === this.#chosen && "true" };
    return button([el("span", {}, run.name), badge], () => this.onChoose(run.name), props);
  }
}
