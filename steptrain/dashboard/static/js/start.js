// The form that starts a run, and the JSON field that it shares with the forms that change one.

import { isRunId, post } from "./api.js";
import { flattened, isMapping } from "./format.js";
import { ask, FieldError } from "./forms.js";
import { runLink } from "./place.js";

const OWNER_ITEM = "steptrain.owner";
// An emptied field means this too, and not the default of a spec, which downloads all of MNIST.
const DEFAULT_DATA = "mnist-sample";
// "model": "mlp" is short for {"name": "mlp"}.
const SHORT_FOR = { data: "source", monitor: "metric" };
const YAML_WORDS = new Map([
  ...["True", "TRUE", "False", "FALSE", "Null", "NULL"].map((word) => [word, word.toLowerCase()]),
  ["~", "null"],
]);

const SPEC_FIELDS = [
  { name: "name", label: "Name", placeholder: "from model and data", wide: true },
  {
    name: "model.name",
    label: "Model",
    placeholder: "cnn",
    suggestions: ["cnn", "mlp", "lenet5", "cifar_net", "resnet18"],
  },
  {
    name: "data.source",
    label: "Data",
    value: DEFAULT_DATA,
    placeholder: DEFAULT_DATA,
    suggestions: ["mnist-sample", "mnist", "fashion-mnist", "cifar10"],
  },
  { name: "epochs", label: "Epochs", placeholder: "5", numeric: true },
  { name: "batch_size", label: "Batch size", placeholder: "64", numeric: true },
  { name: "optimizer.lr", label: "Learning rate", placeholder: "0.001", numeric: true },
  { name: "data.validation", label: "Validation share", placeholder: "such as 0.1", numeric: true },
];

/** Anything but a number stays text, so that the server reports the error. */
export const numberOrText = (text) => (text !== "" && Number.isFinite(Number(text)) ? Number(text) : text);

/** Part of a spec, from JSON or from lines of KEY=VALUE. Dotted keys are written out, as `--set` does. */
export function parsedChanges(text) {
  const changes = {};
  for (const [key, value] of /^[\w.-]+\s*=/.test(text) ? assignments(text) : Object.entries(parsedJson(text))) {
    const [section, ...rest] = key.split(".");
    // A tag's name may have dots of its own.
    setKey(changes, section === "tags" && rest.length ? [section, rest.join(".")] : [section, ...rest], value);
  }
  return changes;
}

function parsedJson(text) {
  let value;
  try {
    value = JSON.parse(text || "{}");
  } catch (error) {
    throw new FieldError("json", `This is not JSON. ${error.message}`);
  }
  if (!isMapping(value)) throw new FieldError("json", 'must be an object, such as {"seed": 1}');
  return value;
}

function assignments(text) {
  return text.split(/\s*\n\s*/).map((line) => {
    const [, key, written] = line.match(/^([^\s=]+)\s*=\s*(.*)$/) ?? [];
    if (!key) throw new FieldError("json", `expected KEY=VALUE on each line, not ${line}`);
    if (key === "name" || key.startsWith("tags.")) return [key, written];
    try {
      return [key, JSON.parse(YAML_WORDS.get(written) ?? written)];
    } catch {
      // `--set` reads these as YAML, so taking them for text would give the run another value.
      if (/^[[{"']/.test(written)) throw new FieldError("json", `write the value of ${key} as JSON, not ${written}`);
      return [key, numberOrText(written)];
    }
  });
}

/** Merge `value` into `tree` at `path`. A section's short form is written out once it gets another key. */
function setKey(tree, [key, ...rest], value, isSection = true) {
  // Defined and not assigned, so that a key such as __proto__ is a key like any other.
  const put = (item) => Object.defineProperty(tree, key, { value: item, enumerable: true, configurable: true })[key];
  const old = Object.hasOwn(tree, key) ? tree[key] : undefined;
  if (!rest.length && !(isMapping(value) && old !== undefined)) return void put(value);
  const short = isSection && typeof old === "string" ? { [SHORT_FOR[key] ?? "name"]: old } : {};
  const branch = isMapping(old) ? old : put(short);
  if (rest.length) setKey(branch, rest, value, false);
  else for (const [name, inner] of Object.entries(value)) setKey(branch, [name], inner, false);
}

/** Send a request that makes a run, and open that run. `typedId` is empty if the user has chosen none. */
export async function postNewRun(path, body, { typedId, spareId, owner }) {
  let answer;
  try {
    answer = await post(path, body, { query: { id: typedId || spareId }, headers: ownerHeader(owner) });
  } catch (error) {
    // The host looks at the id only once the rest is right.
    if (typedId && !isRunId(typedId) && error.field !== "id")
      error.message += "\nid: Use 1 to 100 letters, digits, '_' or '-', starting with a letter or digit";
    throw error;
  }
  if (answer.existed && typedId)
    throw new FieldError("id", `run ${typedId} exists already, with these settings. Choose another id`);
  location.hash = runLink(answer.id);
}

/** An id that is chosen when a form opens, so that sending it again after a lost answer cannot make a second run. */
export function newSpareId() {
  return [...crypto.getRandomValues(new Uint8Array(6))].map((n) => n.toString(16).padStart(2, "0")).join("");
}

function ownerHeader(owner = localStorage.getItem(OWNER_ITEM)) {
  return owner ? { "x-steptrain-owner": encodeURIComponent(owner.toWellFormed()) } : {};
}

export function askToStart() {
  const spareId = newSpareId();
  return ask({
    title: "New run",
    text: "Empty fields take their defaults. For your own code or data, use the command line, which uploads them.",
    fields: [
      ...SPEC_FIELDS,
      { name: "id", label: "Id", placeholder: spareId },
      { name: "owner", label: "Owner", value: localStorage.getItem(OWNER_ITEM) ?? "" },
      {
        name: "json",
        label: "More spec keys",
        rows: 3,
        placeholder: "schedule=cosine\ntags.team=vision",
        hint: "JSON, or KEY=VALUE on each line. These win over the fields above.",
      },
    ],
    action: "Start",
    fieldFor: startFieldFor,
    async submit(values) {
      await postNewRun("runs", specOf(values), { typedId: values.id, spareId, owner: values.owner });
      localStorage.setItem(OWNER_ITEM, values.owner);
    },
  });
}

function specOf(values) {
  const spec = { data: { source: DEFAULT_DATA } };
  for (const { name, numeric } of SPEC_FIELDS.filter((field) => values[field.name] !== ""))
    setKey(spec, name.split("."), numeric ? numberOrText(values[name]) : values[name]);
  for (const [key, value] of Object.entries(parsedChanges(values.json))) {
    const isShort = typeof value === "string" && isMapping(spec[key]);
    setKey(spec, isShort ? [key, SHORT_FOR[key] ?? "name"] : [key], value);
  }
  return spec;
}

function startFieldFor(key, values) {
  if (key === undefined || key === "id" || key === "json") return key;
  const covers = (outer, inner) => `${inner}.`.startsWith(`${outer}.`);
  const inJson = [...flattened(parsedChanges(values.json)).keys()].some((given) => covers(given, key) || given === key);
  const field = SPEC_FIELDS.find(({ name }) => covers(key, name));
  return field && !inJson ? field.name : values.json ? "json" : undefined;
}
