// Formats values for display.

export const ABSENT = "–";

const COUNTS = new Intl.NumberFormat("en-US");
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const CALENDAR = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const count = (value) => (value == null ? ABSENT : COUNTS.format(value));
export const compact = (value) => COMPACT.format(value);
export const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
export const percent = (share, digits = 2) => (share == null ? ABSENT : `${(100 * share).toFixed(digits)}%`);
/** Rounded down, so that 100% means done. */
export const shareDone = (share) => `${Math.floor(100 * share + 1e-9)}%`;
export const clockTime = (iso) => CLOCK.format(new Date(iso));
export const fullTime = (iso) => CALENDAR.format(new Date(iso));
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function decimal(value) {
  if (value == null) return ABSENT;
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(4));
  return size !== 0 && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

export function metricValue(name, value) {
  return /accuracy$/.test(name) && value >= 0 && value <= 1 ? percent(value) : decimal(value);
}

/** A value of a spec or a hyperparameter. */
export function setting(value) {
  if (value === undefined) return ABSENT;
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function duration(seconds) {
  if (seconds == null) return ABSENT;
  if (seconds < 9.95) return `${seconds.toFixed(1)} s`;
  const whole = Math.round(seconds);
  if (whole < 60) return `${whole} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${count(Math.floor(whole / 3600))} h ${Math.floor((whole % 3600) / 60)} min`;
}

export function ago(iso) {
  const minutes = Math.floor((Date.now() - new Date(iso)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : `${plural(Math.floor(minutes / 1440), "day")} ago`;
}

export function byteSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB"][power]}`;
}

export const isMapping = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** A spec without the default model's name, if it has a recipe, which builds its own. */
export function shownSpec(spec) {
  const { name, ...rest } = spec.model;
  return spec.recipe && name === "cnn" && !Object.keys(rest.args).length ? { ...spec, model: rest } : spec;
}

/** A result's main split, and its [name, number] pairs with the best known first. */
export function mainScores(result) {
  const [split] = Object.keys(result?.metrics ?? {}).sort();
  const scores = result?.metrics[split] ?? {};
  const names = [...new Set(["accuracy", "loss", "f1", ...Object.keys(scores)])];
  return [split, names.map((name) => [name, scores[name]]).filter(([, value]) => typeof value === "number")];
}

/** A spec's leaves that are set, by their dotted keys. */
export function flattened(value, prefix = "", leaves = new Map()) {
  for (const [key, inner] of Object.entries(value)) {
    if (isMapping(inner)) flattened(inner, `${prefix}${key}.`, leaves);
    else if (inner !== null && !(Array.isArray(inner) && !inner.length)) leaves.set(prefix + key, inner);
  }
  return leaves;
}
