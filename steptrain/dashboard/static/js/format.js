// Formats values for display. Metrics and durations read as the command line prints them.

export const ABSENT = "–";

const COUNTS = new Intl.NumberFormat("en-US");
const COMPACT = new Intl.NumberFormat("en-US", { notation: "compact", maximumSignificantDigits: 4 });
const CLOCK = new Intl.DateTimeFormat(undefined, { timeStyle: "medium", hourCycle: "h23" });
const CALENDAR = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium", hourCycle: "h23" });

export const count = (value) => (value == null ? ABSENT : COUNTS.format(value));
export const compact = (value) => COMPACT.format(value);
export const plural = (value, one, many = `${one}s`) => `${count(value)} ${value === 1 ? one : many}`;
export const percent = (share, digits = 2) => (share == null ? ABSENT : `${fixed(100 * share, digits)}%`);
/** Rounded down, so that 100% means done. */
export const shareDone = (share) => `${Math.floor(100 * share + 1e-9)}%`;
export const clockTime = (iso) => CLOCK.format(new Date(iso));
export const fullTime = (iso) => CALENDAR.format(new Date(iso));
export const capitalized = (text) => text.charAt(0).toUpperCase() + text.slice(1);

/** Python rounds an exact half, such as 29/32 as a percentage, to the even digit. `toFixed` rounds it up. */
function fixed(value, digits) {
  const isHalf = Math.abs(value * 2 ** (digits + 1)) % 2 === 1;
  return (isHalf ? (2 * Math.round((value * 10 ** digits) / 2)) / 10 ** digits : value).toFixed(digits);
}

/** A loss or a score. */
export function measured(value) {
  if (value == null) return ABSENT;
  if (Math.abs(value) >= 1e-3 && Math.abs(value) < 1e4) return fixed(value, 4);
  const rounded = Number(value.toPrecision(3));
  const isPlain = rounded === 0 || (Math.abs(rounded) >= 1e-4 && Math.abs(rounded) < 1);
  return isPlain ? String(rounded) : rounded.toExponential().replace(/(?<=e[+-])\d$/, "0$&");
}

/** A rate, a logged number, a hyperparameter or an axis's tick, to four significant digits. */
export function decimal(value) {
  if (value == null) return ABSENT;
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(4));
  return size !== 0 && (size < 1e-4 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

export const isAccuracy = (name) => name.endsWith("accuracy");

export function metricValue(name, value) {
  if (isAccuracy(name) && value >= 0 && value <= 1) return percent(value);
  return /^lr$|^(epoch_)?logged\./.test(name) ? decimal(value) : measured(value);
}

// biome-ignore lint/suspicious/noControlCharactersInRegex: these are what it is to find
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(?:\x07|\x1b\\)|[\x00-\x08\x0b-\x1f\x7f]/g;

/** What a program printed, without the codes for a terminal's colours and cursor. */
export const plainText = (printed) => printed.replace(TERMINAL_CODES, "");

/** A value of a spec or a hyperparameter. */
export function setting(value) {
  if (value === undefined) return ABSENT;
  return typeof value === "string" ? value : JSON.stringify(value);
}

export function duration(seconds) {
  if (seconds == null) return ABSENT;
  if (seconds < 1) return "<1s";
  const whole = Number(fixed(seconds, 0));
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor((whole % 3600) / 60)];
  const padded = (part) => String(part).padStart(2, "0");
  if (hours) return `${hours}h ${padded(minutes)}m`;
  return minutes ? `${minutes}m ${padded(whole % 60)}s` : `${whole}s`;
}

export function ago(iso) {
  const minutes = Math.floor((Date.now() - new Date(iso)) / 60_000);
  if (minutes < 1) return "just now";
  if (minutes < 60) return `${minutes} min ago`;
  return minutes < 1440 ? `${Math.floor(minutes / 60)} h ago` : `${plural(Math.floor(minutes / 1440), "day")} ago`;
}

export function byteSize(bytes) {
  const power = Math.min(3, Math.floor(Math.log10(Math.max(bytes, 1)) / 3));
  return `${(bytes / 1000 ** power).toFixed(power ? 1 : 0)} ${["B", "kB", "MB", "GB"][power]}`;
}

export const isMapping = (value) => value !== null && typeof value === "object" && !Array.isArray(value);

/** A spec without the defaults that its run ignores: a recipe's model, and epochs beside a length in batches. */
export function shownSpec(spec) {
  const { name, ...rest } = spec.model;
  const model = spec.recipe && name === "cnn" && !Object.keys(rest.args).length ? rest : spec.model;
  return { ...spec, model, epochs: spec.batches ? undefined : spec.epochs };
}

/** The status to show. A trial that its search has stopped is `completed` in the API. */
export const shownStatus = ({ status, trial }) => (trial?.stopped && status === "completed" ? "stopped" : status);

/** A result's splits, with the main one first. */
export function splitsOf(result) {
  const splits = Object.keys(result?.metrics ?? {}).sort();
  return [...new Set([...["test", "validation"].filter((split) => splits.includes(split)), ...splits])];
}

/** A split of a result, by default the main one, and its [name, number] pairs with the best known first. */
export function mainScores(result, split = splitsOf(result)[0]) {
  const scores = result?.metrics[split] ?? {};
  const names = [...new Set(["accuracy", "loss", "f1", ...Object.keys(scores)])];
  return [split, names.map((name) => [name, scores[name]]).filter(([, value]) => typeof value === "number")];
}

/** A spec's leaves that are set, by their dotted keys. */
export function flattened(value, prefix = "", leaves = new Map()) {
  for (const [key, inner] of Object.entries(value)) {
    if (isMapping(inner)) flattened(inner, `${prefix}${key}.`, leaves);
    else if (inner != null && !(Array.isArray(inner) && !inner.length)) leaves.set(prefix + key, inner);
  }
  return leaves;
}
