// The side panel's lists: findings, terms and what trains what; or changes and settings.
import { button, el, hint, oneTabStop, refill } from "./dom.js";

const section = (title, ...content) => el("section", {}, el("h2", {}, title), ...content);

export class Panel {
  #findings = [];
  node = oneTabStop(el("div", { class: "list" }));

  constructor({ onGo, onChoose }) {
    Object.assign(this, { onGo, onChoose });
  }

  clear() {
    this.#findings = [];
    refill(this.node);
  }

  show(view, choice, marked) {
    this.#findings = (view.findings ?? []).map((finding, at) => ({ ...finding, card: `${finding.code}:${finding.subjects[0] ?? at}` }));
    refill(this.node, view.changes ? this.#comparison(view, choice) : this.#exploration(view, choice));
    this.mark(marked);
  }

  mark(card) {
    for (const one of this.node.querySelectorAll("button.card")) one.setAttribute("aria-current", one.value === card);
    this.node.querySelector('[aria-current="true"]')?.scrollIntoView({ block: "nearest" });
  }

  /** What `onGo` takes for a finding that the history has marked. */
  findingWith(code, message) {
    const finding = this.#findings.find((one) => one.code === code && one.message === message);
    return finding && { loss: finding.loss, target: finding.target, card: finding.card };
  }

  /** It can be clicked if it leads somewhere. */
  #card(kind, label, lines, { loss, target, card }) {
    const content = [el("b", {}, label), ...lines];
    if (!target && !loss) return el("div", { class: `card ${kind}` }, content);
    return button(content, () => this.onGo({ loss, target, card }), { class: `card ${kind}`, value: card });
  }

  /** The run's warnings that the step on show does not have. */
  #elsewhere({ run, capture: shown }) {
    const others = run.warnings.filter(({ key }) => !shown.warned.includes(key));
    return others.map(({ key, code, message, capture }) => {
      const { label } = run.captures.find(({ id }) => id === capture);
      const content = [el("b", {}, `warning · ${code} · at step ${label}`), el("span", {}, message)];
      return button(content, () => this.onGo({ capture, code, text: message }), { class: "card elsewhere", value: key });
    });
  }

  #exploration(view, { to }) {
    const findings = this.#findings.map((finding) => {
      const step = finding.step != null && finding.step !== to.capture.step ? ` · from step ${finding.step}` : "";
      const lines = [el("span", {}, finding.message), finding.source && el("code", {}, finding.source)];
      return this.#card(finding.severity, `${finding.severity} · ${finding.code}${step}`, lines, finding);
    });
    const terms = view.terms.map(({ name, text, trains, only_reaches, source, target }, at) => {
      const trained = trains.length > 0 && `trains ${trains.join(", ")}`;
      const reached = only_reaches.length > 0 && `${only_reaches.join(", ")}: reached, not updated by this loss`;
      const lines = [text, trained, reached].map((line) => line && el("span", {}, line));
      return this.#card("term", name, [...lines, source && el("code", {}, source)], { target, card: `term-${at}` });
    });
    const losses = view.trains.map(({ loss, text }, at) => this.#card("loss", loss, [text], { loss, card: `loss-${at}` }));
    const elsewhere = this.#elsewhere(to);
    const none = !findings.length && hint(!view.judged ? "Not judged." : elsewhere.length ? "None at this step." : "None.");
    return [
      section("Findings", none, findings, elsewhere, view.limits.map(hint)),
      terms.length > 1 && section("Terms of the loss", terms),
      losses.length > 0 && section("What trains what", losses),
    ];
  }

  #comparison(view, { from, to }) {
    if (from.run === to.run && from.id === to.id) return [this.#withItself(to)];
    const changes = view.changes.map(({ kind, message, target }, at) => this.#card(kind, kind, [message], { target, card: `change-${at}` }));
    const row = (cell, texts) => el("tr", {}, texts.map((text) => el(cell, {}, text)));
    const rows = view.settings.map(({ subject, before, after }) => row("td", [subject, before, after]));
    const { parted, shades } = view;
    const parting = parted && this.#card("parted", "where the runs part", [parted.details], { target: parted.target, card: "parted" });
    const swatch = ({ fill, line, text, legend }) => el("span", { class: "shade", style: { background: fill, borderColor: line, color: text } }, legend);
    const legend = shades && el("div", { class: "shades" }, hint(`Colours: the ${shades.title}`), shades.paints.map(swatch));
    return [
      el("section", {}, el("p", { class: "headline" }, view.headline), parting, legend),
      rows.length > 0 && section("Settings", el("table", { class: "settings" }, row("th", ["setting", "From", "To"]), rows)),
      changes.length > 0 && section("Changes", changes),
    ];
  }

  #withItself({ run, id }) {
    const others = run.captures.filter((capture) => capture.id !== id && !capture.error);
    const ends = [...new Set([others[0], others.at(-1)])].filter(Boolean); // the toolbar has them all
    const steps = ends.map(({ id, label }) => button(`Step ${label}`, () => this.onChoose({ capture: id }), { value: id }));
    const advice = others.length ? "Choose another step above, or one of these:" : "It has no other step. Choose another From run.";
    return section("Changes", hint(`This run is compared with itself. ${advice}`), el("div", { class: "actions" }, steps));
  }
}
