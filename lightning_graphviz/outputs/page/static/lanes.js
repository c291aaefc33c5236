// The lanes of the history's chart, which share the axis of steps. `runs` has one history, or From's and then To's.
import { el, svg } from "./dom.js";
import { isNumber, numberText, shadeScale, spanText, stepText, valueScale } from "./scales.js";

const CURVES = { loss: ["loss", 76], rate: ["rate", 38], weight: ["weight of term", 46], share: ["share of term", 46] }; // with heights
const TONES = 6; // as in style.css
const MOST_DOTS = 40; // a curve of more points shows none
const ROOM_FOR_MODULES = 130; // pixels, in which their rows shrink to fit
const LINE = 13; // pixels for a name
const LETTER = 5.2;
const MOST_KEYS = 4; // for which a lane grows
const MOST_SKIPPED = 10; // steps between two batches; a longer gap is a part of the run that was not seen
const NO_VALUE = "#b9bec4";

export const lane = (key, plot) => el("div", { class: "lane" }, el("div", { class: "key" }, key), plot);
export const spanAt = (spans, step) => spans.findIndex(({ first }, at) => first <= step && step <= endOf(spans, at));

/** Lightning counts a step for each optimizer, so a GAN's batch lasts beyond the step at which it is noted. */
function endOf(spans, at) {
  const [{ last }, next] = [spans[at], spans[at + 1]];
  return next && next.first - last <= MOST_SKIPPED ? next.first - 1 : last;
}

const unique = (names) => [...new Set(names)];
const ofKind = (run, kind) => run.series.filter((series) => series.kind === kind);
const label = (text, x, y, anchor = "end") => svg("text", { x, y, "text-anchor": anchor, "dominant-baseline": "central" }, text);

/** At least a pixel wide, so that one bad step in a million is seen. */
function cell(x, spans, at, top, height) {
  const [first, last] = [spans[at].first, endOf(spans, at)];
  const width = Math.max(1, x.edge(last + 1) - x.edge(first));
  return `M${x.edge(first)},${top}h${width}v${height}h${-width}z`;
}

/** It goes on past spans without a value, as terms are sampled only now and then, and breaks at what is not finite. */
function curve(spans, values, x, y, kind) {
  let [line, dots, count, isJoined] = ["", "", 0, false];
  values.forEach((value, at) => {
    if (isNumber(value)) {
      const point = `${x.middle(spans[at].first, spans[at].last)},${y(value)}`;
      line += isJoined ? `L${point}` : `M${point}h0`;
      dots += `M${point}h0`;
      count++;
    }
    if (value != null) isJoined = isNumber(value);
  });
  return [svg("path", { class: `curve ${kind}`, d: line }), kind !== "peak" && count <= MOST_DOTS && svg("path", { class: "curve dots", d: dots })];
}

/** One kind of series. A loss is drawn by its mean, with its peak as a faint line. */
class Curves {
  constructor(runs, kind, x) {
    const [title, leastHeight] = CURVES[kind];
    const all = runs.flatMap((run) => ofKind(run, kind));
    Object.assign(this, { runs, kind, title, names: unique(all.map(({ name }) => name)) });
    const height = Math.max(leastHeight, (1 + Math.min(this.names.length, MOST_KEYS)) * (LINE + 1));
    const { y, ticks, isLog } = valueScale(all.flatMap(({ values, means }) => [...values, ...means]).filter(isNumber), 8, height - 7);
    const plot = svg("svg", { height, "data-kind": kind });
    for (const tick of ticks) plot.append(svg("path", { class: "grid", d: `M${x.left},${tick.y}H${x.right}` }), label(tick.text, x.left - 4, tick.y));
    runs.forEach((run, side) => {
      for (const { name, values, means } of ofKind(run, kind)) {
        const hasPeaks = means.some((mean, at) => mean !== values[at]);
        const main = curve(run.spans, means.length ? means : values, x, y, "main");
        const bad = values.flatMap((value, at) => (value === "non-finite" ? cell(x, run.spans, at, 1 + 4 * side, 3) : []));
        const band = bad.length > 0 && svg("path", { class: "not-finite", d: bad.join(""), fill: run.not_finite, stroke: run.not_finite });
        plot.append(svg("g", { class: `${run.side} ${this.#tone(name)}` }, hasPeaks && curve(run.spans, values, x, y, "peak"), main, band));
      }
    });
    const keys = this.names.map((name) => el("span", { class: this.#tone(name), title: name }, el("i", { class: "line" }), name));
    this.node = lane([el("b", {}, isLog ? `${title} (log)` : title), ...(this.names.join() === title ? [] : keys)], plot);
  }

  #tone(name) {
    return `tone-${this.names.indexOf(name) % TONES}`;
  }

  /** For each series, its name and its value in each run: at the step, or else the latest before. */
  read(step) {
    const rows = this.names.map((name) => {
      const texts = this.runs.map((run) => {
        const [series, now] = [ofKind(run, this.kind).find((one) => one.name === name), spanAt(run.spans, step)];
        const at = series?.values.findLastIndex((value, at) => at <= now && value != null) ?? -1;
        if (at < 0) return "";
        const [peak, mean = peak] = [series.values[at], series.means[at]];
        const text = mean === peak ? numberText(peak) : `mean ${numberText(mean)}, peak ${numberText(peak)}`;
        return at < now ? `${text} (${spanText(run.spans[at])})` : text;
      });
      return [name === this.title ? name : `${this.title} ${name}`, ...texts];
    });
    return rows.filter((row) => row.slice(1).some(Boolean));
  }
}

/** Weights that never differ are on the terms' cards, and their lane would push the modules out of sight. */
function hasLane(runs, kind) {
  const all = runs.flatMap((run) => ofKind(run, kind));
  if (kind !== "weight") return all.length > 0;
  const valuesOf = (name) => all.filter((series) => series.name === name).flatMap(({ values }) => values);
  return all.some(({ name }) => unique(valuesOf(name).filter((value) => value != null)).length > 1);
}

export const curveLanes = (runs, x) => Object.keys(CURVES).filter((kind) => hasLane(runs, kind)).map((kind) => new Curves(runs, kind, x));

/** With the colour halfway between each two. */
const finer = (shades) => shades.flatMap((shade, at) => (at ? [`color-mix(in srgb, ${shades[at - 1]}, ${shade})`, shade] : [shade]));

const gradientsOf = ({ modules, spans }) => ({ modules, spans });

/** Updates are sampled only now and then. Each stands until the next is due; where that is missing, so is its size. */
function updatesOf(run) {
  const series = ofKind(run, "update");
  const spans = run.spans.map((span, now) => {
    const latest = series.map(({ values }) => values.findLastIndex((value, at) => at <= now && value != null));
    const sizes = latest.map((at, row) => (span.first < run.due[at] ? series[row].values[at] : undefined));
    return { ...span, sizes, samples: latest.map((at) => run.spans[at]) };
  });
  return { modules: series.map(({ name }) => name), spans };
}

/** A row of shades for each module. Of two runs, From has each row's upper half. */
export class ModuleLane {
  constructor(runs, measure, x, keyWidth) {
    this.measure = measure;
    this.tables = runs.map(measure === "update" ? updatesOf : gradientsOf);
    this.modules = unique(this.tables.toReversed().flatMap(({ modules }) => modules));
    const fitting = Math.floor(ROOM_FOR_MODULES / this.modules.length / runs.length) * runs.length;
    this.rowHeight = Math.min(LINE + 1, Math.max(runs.length > 1 ? 4 : 2, fitting));
    const plot = svg("svg", { height: this.modules.length * this.rowHeight, "data-kind": measure, "shape-rendering": "crispEdges" });
    const [shades, not_finite] = [finer(runs[0].shades), runs[0].not_finite];
    const { shade, low, high } = shadeScale(this.tables.flatMap(({ spans }) => spans.flatMap(({ sizes }) => sizes)), shades.length);
    const colourOf = (size) => (size === "non-finite" ? not_finite : size ? shades[shade(size)] : NO_VALUE);
    const cells = this.#cells(x, colourOf);
    const filled = (colour) => svg("path", { d: cells.get(colour), style: { fill: colour }, class: colour === not_finite ? "not-finite" : "shade" });
    plot.append(...[NO_VALUE, ...shades, not_finite].filter((colour) => cells.has(colour)).map(filled), ...this.#names(x, keyWidth));
    this.node = lane(null, plot);
    const swatch = (background) => el("i", { class: background !== not_finite && "shade", style: { background } });
    const keys = [[`${numberText(low, 1)} `, ...shades.map(swatch), ` ${numberText(high, 1)}`], [swatch(NO_VALUE), " none or zero"], [swatch(not_finite), " not finite"]];
    if (runs.length > 1) keys.push(["From above To"]);
    this.legend = keys.map((key) => el("span", {}, key));
  }

  /** One path for each colour, as there may be 30,000 cells. */
  #cells(x, colourOf) {
    const paths = new Map();
    const height = (this.rowHeight - (this.rowHeight > 5 ? 2 : 0)) / this.tables.length;
    this.tables.forEach(({ modules, spans }, side) => {
      modules.forEach((module, at) => {
        const top = this.modules.indexOf(module) * this.rowHeight + side * height;
        spans.forEach(({ sizes }, column) => {
          if (sizes[at] === undefined) return;
          const colour = colourOf(sizes[at]);
          paths.set(colour, (paths.get(colour) ?? "") + cell(x, spans, column, top, height));
        });
      });
    });
    return paths;
  }

  /** As many as have room. A long one keeps its end. */
  #names(x, keyWidth) {
    const [every, most] = [Math.ceil(LINE / this.rowHeight), Math.floor((keyWidth + x.left - 4) / LETTER)];
    const clipped = (name) => (name.length > most ? `…${name.slice(1 - most)}` : name || "model");
    const names = this.modules.map((module, row) => label(clipped(module), x.left - 4, Math.max(6, (row + 0.5) * this.rowHeight)));
    return names.filter((_, row) => row % every === 0);
  }

  read(step, row) {
    const module = this.modules[row];
    if (module == null) return [];
    const texts = this.tables.map(({ modules, spans }) => {
      const span = spans[spanAt(spans, step)];
      if (!span || !modules.includes(module)) return "";
      const [size, sample] = [span.sizes, span.samples].map((some) => some?.[modules.indexOf(module)]);
      if (size === undefined) return "not measured";
      return numberText(size) + (sample?.last < step ? ` (${spanText(sample)})` : "");
    });
    return [[`${this.measure} of ${module || "model"}`, ...texts]];
  }
}

export function axisLane(x) {
  const anchor = (step) => (x.middle(step) > x.right - 25 ? "end" : "middle");
  const ticks = x.ticks.flatMap((step) => [svg("path", { class: "tick", d: `M${x.middle(step)},0v4` }), label(stepText(step), x.middle(step), 11, anchor(step))]);
  return lane(null, svg("svg", { height: 17 }, svg("path", { class: "tick", d: `M${x.left},0.5H${x.right}` }), label("step", x.left - 14, 11), ticks));
}
