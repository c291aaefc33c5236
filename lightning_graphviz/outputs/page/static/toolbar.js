// The mode, and the pickers for runs, steps, loss and colour.
import { button, el, oneTabStop, picker } from "./dom.js";
import { shortNames } from "./short_names.js";

const COLORS = [["kind", "kind"], ["gradient", "gradient size"], ["memory", "saved memory"]];
const MODES = { explore: "Explore", compare: "Compare" };

const stepsOf = (side) => side?.run?.captures.map(({ id, label }) => [id, label]) ?? [];

export class Toolbar {
  #place;

  constructor({ onChoose, onColor, onSwap }) {
    this.modes = Object.entries(MODES).map(([mode, text]) => button(text, () => onChoose({ mode }), { value: mode }));
    this.pickers = {
      base_run: picker("From", (base_run) => onChoose({ base_run, base_capture: null })),
      base_capture: picker("From step", (base_capture) => onChoose({ base_capture })),
      run: picker("To", (run) => onChoose({ run, capture: null })),
      capture: picker("Step", (capture) => onChoose({ capture })),
      loss: picker("Loss", (loss) => onChoose({ loss })),
      color: picker("Colour", onColor),
    };
    for (const step of [this.pickers.base_capture, this.pickers.capture]) step.classList.add("step");
    this.swap = button("Swap", () => onSwap(this.#swapped()), { title: "Swap From and To" });
    const { base_run, base_capture, ...others } = this.pickers;
    const modes = oneTabStop(el("div", { class: "row" }, this.modes));
    this.from = el("div", {}, base_run, base_capture);
    const pickers = el("div", { class: "pickers" }, this.from, el("div", {}, this.swap, Object.values(others)));
    this.node = el("div", { class: "choices", hidden: true }, modes, pickers);
  }

  #swapped() {
    const { run, capture, base_run, base_capture } = this.#place;
    return { run: base_run, capture: base_capture, base_run: run, base_capture: capture };
  }

  show({ place, from, to }, runs) {
    this.#place = place;
    const comparing = place.mode === "compare";
    const names = [...shortNames(runs.map(({ name }) => name))].map(([name, { text, folder }]) => [name, folder ? `${text} (${folder})` : text]);
    const options = {
      base_run: comparing ? names : [],
      base_capture: stepsOf(from),
      run: comparing ? names : [],
      capture: stepsOf(to),
      loss: comparing ? [] : (to?.capture?.losses ?? []).map((loss) => [loss, loss]),
      color: comparing ? [] : COLORS,
    };
    for (const [key, picker] of Object.entries(this.pickers)) picker.set(options[key], place[key]);
    for (const mode of this.modes) mode.setAttribute("aria-pressed", mode.value === place.mode);
    this.from.hidden = this.swap.hidden = !comparing;
    this.node.hidden = !to;
  }
}
