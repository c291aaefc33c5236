// The side panel: findings or changes, then the selected box.
import { button, el, fill } from "./dom.js";

const hint = (text) => el("p", { class: "hint" }, text);

function card(kind, label, message, go) {
  const parts = [el("b", {}, label), el("span", {}, message)];
  return go ? button(parts, go, { class: `card ${kind}` }) : el("div", { class: `card ${kind}` }, parts);
}

export class Panel {
  #list = el("section", { class: "list" });
  #details = el("section", { class: "details", "aria-live": "polite" });
  node = el("aside", {}, this.#list, this.#details);

  showList(view, onGo) {
    const go = (entry) => entry.target && (() => onGo(entry));
    if (!view) {
      fill(this.#list);
    } else if (view.changes) {
      const cards = view.changes.map((change) => card(change.kind, change.kind, change.message, go(change)));
      fill(this.#list, el("h2", {}, "Changes"), hint(view.headline), cards);
    } else {
      const cards = view.findings.map((f) => card(f.severity, `${f.severity} · ${f.code}`, f.message, go(f)));
      fill(this.#list, el("h2", {}, "Findings"), cards.length ? cards : hint("None."), view.limits.map(hint));
    }
  }

  /** `actions` are [text, function] pairs. */
  showPart(part, actions = []) {
    if (!part) {
      const help = "Click a box to open or select it, and a frame's title to close it. Drag or scroll to pan; Ctrl-scroll zooms.";
      fill(this.#details, el("h2", {}, "Selection"), hint(help));
      return;
    }
    const rows = part.details.flatMap(([name, value]) => [el("dt", {}, name), el("dd", {}, value)]);
    const buttons = el("div", { class: "actions" }, actions.map(([text, run]) => button(text, run)));
    fill(this.#details, el("h2", {}, "Selection"), el("h3", {}, part.title), buttons, el("dl", {}, rows));
  }
}
