// The scales of the history's chart: from steps and values to pixels and shades, with their ticks.

const WIDE = 50; // values that span a larger factor get a logarithmic scale
const LEAST_DECADES = 4; // of the shades, so that an even model looks even
const STEP_GAP = 70; // pixels between two ticks
const VALUE_GAP = 12;

export const isNumber = (value) => typeof value === "number";
export const stepText = (step) => step.toLocaleString("en");
export const spanText = ({ first, last }) => (first === last ? `step ${stepText(first)}` : `steps ${stepText(first)}–${stepText(last)}`);

export function numberText(value, digits = 4) {
  if (!isNumber(value)) return value ? "not finite" : "none";
  const rounded = Number(value.toPrecision(digits));
  return rounded && (Math.abs(rounded) < 1e-3 || Math.abs(rounded) >= 1e5) ? rounded.toExponential() : `${rounded}`;
}

/** Each candidate is taken if it is far enough from those before it. */
function spaced(candidates, position, gap) {
  const taken = [];
  for (const one of candidates) if (taken.every((other) => Math.abs(position(one) - position(other)) >= gap)) taken.push(one);
  return taken;
}

function decades(low, high) {
  const first = Math.ceil(Math.log10(low));
  return Array.from({ length: Math.floor(Math.log10(high)) - first + 1 }, (_, at) => 10 ** (first + at));
}

/** A step takes up the room from `edge(step)` to `edge(step + 1)`. */
export function stepScale(first, last, left, right, isLog) {
  const [warp, unwarp] = isLog ? [Math.log1p, Math.expm1] : [Number, Number];
  const unit = (right - left) / warp(last + 1 - first);
  const edge = (step) => left + unit * warp(Math.min(Math.max(step, first), last + 1) - first);
  const middle = (from, to = from) => (edge(from) + edge(to + 1)) / 2;
  const stepAt = (x) => Math.min(last, first + Math.floor(unwarp(Math.max(0, x - left) / unit)));
  const stride = decades(1, 10 * (last + 1)).flatMap((one) => [one, 2 * one, 5 * one]).find((one) => one * unit >= STEP_GAP) ?? last + 1;
  const multiples = () => Array.from({ length: (last - first) / stride + 1 }, (_, at) => (Math.ceil(first / stride) + at) * stride);
  const round = isLog ? decades(1, last || 1) : multiples();
  const ticks = spaced([...round.filter((step) => step >= first && step <= last), first, last], middle, STEP_GAP - 10);
  return { left, right, edge, middle, stepAt, ticks };
}

/** Logarithmic if the values call for it. If they also reach zero, it is linear up to their usual size. */
export function valueScale(values, top, bottom) {
  const [low, high] = [Math.min(...values), Math.max(...values)];
  const sizes = values.filter(Boolean).map(Math.abs).sort((a, b) => a - b);
  const usual = sizes[sizes.length >> 1];
  const isLog = low > 0 ? high > WIDE * low : sizes.at(-1) > WIDE * usual;
  const warp = !isLog ? Number : low > 0 ? Math.log : (value) => Math.asinh(value / usual);
  const y = (value) => (high > low ? bottom + ((top - bottom) * (warp(value) - warp(low))) / (warp(high) - warp(low)) : (top + bottom) / 2);
  const between = isLog ? decades(low > 0 ? low : usual, high > 0 ? high : usual) : [(low + high) / 2];
  const ticks = spaced([high, low, 0, ...between].filter((value) => value >= low && value <= high), y, VALUE_GAP);
  const digits = [2, 3, 4, 5, 6].find((count) => new Set(ticks.map((tick) => numberText(tick, count))).size === ticks.length);
  return { y, isLog, ticks: ticks.map((tick) => ({ y: y(tick), text: numberText(tick, digits) })) };
}

/** From a size above zero to one of `count` shades, on a logarithmic scale; and the scale's ends. */
export function shadeScale(sizes, count) {
  const logs = sizes.filter((size) => isNumber(size) && size > 0).map(Math.log10);
  const high = logs.reduce((a, b) => Math.max(a, b), logs[0] ?? 0);
  const low = logs.reduce((a, b) => Math.min(a, b), high - LEAST_DECADES);
  return { shade: (size) => Math.round(((Math.log10(size) - low) / (high - low)) * (count - 1)), low: 10 ** low, high: 10 ** high };
}
